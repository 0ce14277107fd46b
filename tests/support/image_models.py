"""Image models' real classes at a tiny size, and checks of one file against diffusers' loader or dense arithmetic."""

import pytest
import torch
from diffusers.loaders import lora_conversion_utils, single_file_utils
from torch import nn

from tests.support.foreign import (
    KOHYA,
    PEFT,
    assert_same_layers,
    by_loader,
    by_us,
    dealt,
    fused_shape,
    merged,
    real,
    written,
)

# How trainers write a layer: its prefix, its suffixes and its alpha. After a final "_" the name is flattened.
AI_TOOLKIT = ("diffusion_model.", PEFT, None)
COMFYUI = ("diffusion_model.", KOHYA, 2)
DIFFUSERS = ("transformer.", PEFT, None)
DIFFSYNTH = ("", ("lora_A.default.weight", "lora_B.default.weight"), None)
FAL = ("base_model.model.", PEFT, None)
MUSUBI = ("lora_unet_", KOHYA, 2)

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_FLUX = {**_HEADS, "in_channels": 8, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 12}
_NEXT_DIT = {"in_channels": 4, "dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "cap_feat_dim": 12}
_SANA = {
    **_HEADS,
    "in_channels": 4,
    "out_channels": 4,
    "num_layers": 2,
    "num_cross_attention_heads": 2,
    "cross_attention_head_dim": 16,
    "cross_attention_dim": 32,
    "caption_channels": 12,
}
_CONFIGS = {
    "AnimaTextConditioner": {
        "source_dim": 12,
        "target_dim": 16,
        "model_dim": 32,
        "num_layers": 2,
        "num_attention_heads": 2,
        "target_vocab_size": 20,
    },
    "AuraFlowTransformer2DModel": dict(
        _HEADS,
        sample_size=8,
        num_mmdit_layers=2,
        num_single_dit_layers=2,
        joint_attention_dim=12,
        caption_projection_dim=32,
        pos_embed_max_size=16,
    ),
    "BriaFibo2Transformer2DModel": dict(
        _NEXT_DIT, injection_layer_ids=(1,), perceiver_num_layers=1, axes_dims=(8, 4, 4)
    ),
    "CogView4Transformer2DModel": dict(_HEADS, num_layers=2, text_embed_dim=12, time_embed_dim=8, condition_dim=4),
    "CosmosTransformer3DModel": dict(
        _HEADS, num_layers=2, text_embed_dim=16, adaln_lora_dim=8, max_size=(4, 8, 8), extra_pos_embed_type=None
    ),
    "ErnieImageTransformer2DModel": {
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_layers": 2,
        "ffn_hidden_size": 48,
        "text_in_dim": 12,
        "rope_axes_dim": (8, 4, 4),
    },
    "Flux2Transformer2DModel": dict(_FLUX, axes_dims_rope=(4, 4, 4, 4)),
    "Flux3Transformer2DModel": dict(_FLUX, cond_in_channels=8, axes_dims_rope=(4, 4, 4, 4), flow_map=True),
    "HiDreamImageTransformer2DModel": dict(
        _HEADS,
        patch_size=2,
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        caption_channels=[12, 8],
        text_emb_dim=8,
        num_routed_experts=2,
        axes_dims_rope=(8, 4, 4),
        llama_layers=[0, 1],
    ),
    **{
        f"Ideogram{version}Transformer2DModel": dict(
            _HEADS, num_layers=2, intermediate_size=48, adaln_dim=8, llm_features_dim=12, mrope_section=(4, 2, 2)
        )
        for version in (4, 46)
    },
    "Krea2Transformer2DModel": dict(
        _HEADS,
        num_layers=2,
        num_key_value_heads=1,
        intermediate_size=48,
        text_hidden_dim=16,
        num_text_layers=3,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=24,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(8, 4, 4),
    ),
    "Lumina2Transformer2DModel": {
        "hidden_size": 48,
        "num_layers": 2,
        "num_refiner_layers": 1,
        "num_attention_heads": 3,
        "num_kv_heads": 1,
        "multiple_of": 16,
        "axes_dim_rope": (8, 4, 4),
        "cap_feat_dim": 12,
    },
    "QwenImage21Transformer2DModel": dict(_HEADS, num_layers=2, context_in_dim=12, axes_dims_rope=(8, 4, 4)),
    "QwenImageTransformer2DModel": dict(_HEADS, num_layers=2, joint_attention_dim=12, axes_dims_rope=(8, 4, 4)),
    "SanaTransformer2DModel": _SANA,
    "SanaVideoTransformer3DModel": _SANA,
    "ZImageTransformer2DModel": dict(_NEXT_DIT, n_kv_heads=2, axes_dims=[8, 4, 4]),
}


def tiny(name, **config):
    torch.manual_seed(0)
    return real(name)(**_CONFIGS[name] | config).eval()


def linears(model):
    """Every linear layer under its own name."""
    return {path: path for path, module in model.named_modules() if isinstance(module, nn.Linear)}


def blocks(theirs, ours, layers, count=2):
    """The names of `layers` in each of `count` blocks. A value is a path, or a list of them."""
    names = {}
    for number in range(count):
        for name, covered in layers.items():
            paths = [covered] if isinstance(covered, str) else covered
            names[f"{theirs}.{number}.{name}"] = [f"{ours}.{number}.{path}" for path in paths]
    return names


def spelt(prefix, name):
    return prefix + (name.replace(".", "_") if prefix.endswith("_") else name)


def file_of(model, names, style):
    prefix, suffixes, alpha = style
    return written(model, {spelt(prefix, name): paths for name, paths in names.items()}, suffixes, alpha)


def lokr_of(model, names, prefix, low_rank):
    """A LoKr file and what it means. Its alpha counts only where a factor is of low rank."""
    generator = torch.Generator().manual_seed(len(names))
    tensors, changes = {}, {}
    for name, covered in names.items():
        outputs, inputs = (size // 2 for size in fused_shape(model, covered))
        sizes = {"w2_a": (outputs, 2), "w2_b": (2, inputs)} if low_rank else {"w2": (outputs, inputs)}
        parts = {part: torch.randn(size, generator=generator) / 4 for part, size in {"w1": (2, 2), **sizes}.items()}
        tensors |= {f"{spelt(prefix, name)}.lokr_{part}": tensor for part, tensor in parts.items()}
        tensors[f"{spelt(prefix, name)}.alpha"] = torch.tensor(3.0)
        whole = torch.kron(parts["w1"], parts["w2_a"] @ parts["w2_b"] * 3 / 2 if low_rank else parts["w2"])
        changes |= dealt(model, covered, whole)
    return tensors, changes


def assert_as_loader(loader, model, tensors):
    assert_same_layers(model, by_us(model, tensors), by_loader(loader, model, tensors))


def assert_as_dense(model, tensors, changes):
    assert_same_layers(model, by_us(model, tensors), merged(model, changes))


def assert_as_checkpoint(converter, model, shapes):
    """A dense change to each of the original's parameters goes where diffusers puts that parameter of a checkpoint."""
    convert = getattr(single_file_utils, converter, None) or pytest.skip(f"this diffusers has no {converter}")
    generator = torch.Generator().manual_seed(0)
    changes = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    tensors = {f"diffusion_model.{name.removesuffix('.weight')}.diff": change for name, change in changes.items()}
    assert_as_dense(model, tensors, convert(changes))


def shapes_of(model, names, parameter="weight"):
    """The shapes of the original's parameters."""
    return {f"{name}.{parameter}": fused_shape(model, covered) for name, covered in names.items()}


def needs_converter(name):
    if not hasattr(lora_conversion_utils, name):
        pytest.skip(f"this diffusers has no {name}")
