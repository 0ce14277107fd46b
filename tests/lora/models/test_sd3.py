"""What SD3LoraLoaderMixin takes, and the original names, which it does not."""

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from torch import nn

from tests.support import tiny
from tests.support.foreign import KOHYA, PEFT, assert_same_layers, by_diffusers, by_us, merged, written

ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")


@pytest.fixture(scope="module")
def parts():
    pipeline = tiny.sd35()
    return nn.ModuleDict({name: getattr(pipeline, name) for name in ("transformer", *ENCODERS)})


def linears(model):
    return [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]


def original_shapes(width=16):
    """The weights of Stability AI's model at the sizes of ours, whose first block has a second attention."""
    shapes = {
        "x_embedder.proj": (width, 4, 2, 2), "context_embedder": (width, 32),
        "t_embedder.mlp.0": (width, 256), "t_embedder.mlp.2": (width, width),
        "y_embedder.mlp.0": (width, 32), "y_embedder.mlp.2": (width, width),
        "final_layer.linear": (16, width), "final_layer.adaLN_modulation.1": (2 * width, width),
    }  # fmt: skip
    for block, modulations in {"0.x": 9, "0.context": 6, "1.x": 6, "1.context": 2}.items():
        stem = f"joint_blocks.{block}_block"
        shapes[f"{stem}.adaLN_modulation.1"] = (modulations * width, width)
        for attention in ("attn", "attn2") if modulations == 9 else ("attn",):
            shapes |= {f"{stem}.{attention}.qkv": (3 * width, width)}
            shapes |= {f"{stem}.{attention}.ln_q": (8,), f"{stem}.{attention}.ln_k": (8,)}
            if modulations > 2:
                shapes[f"{stem}.{attention}.proj"] = (width, width)
        if modulations > 2:
            shapes |= {f"{stem}.mlp.fc1": (4 * width, width), f"{stem}.mlp.fc2": (width, 4 * width)}
    return shapes


@pytest.mark.parametrize("flattened", [True, False], ids=["kohya", "comfyui"])
def test_original_names_go_where_a_checkpoints_weights_do(parts, flattened):
    tensors, original = {}, {"pos_embed": None}
    for name, shape in original_shapes().items():
        key = f"lora_unet_{name.replace('.', '_')}" if flattened else f"diffusion_model.{name}"
        if len(shape) == 1:
            tensors[f"{key}.diff"] = original[f"{name}.weight"] = torch.randn(shape)
            continue
        down, up = torch.randn(4, *shape[1:]) / 4, torch.randn(shape[0], 4, *[1] * (len(shape) - 2)) / 4
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(2.0)}
        original[f"{name}.weight"] = (up.flatten(1) @ down.flatten(1)).reshape(shape) / 2
        tensors[f"{key}.diff_b"] = original[f"{name}.bias"] = torch.randn(shape[0])
    changes = convert_sd3_transformer_checkpoint_to_diffusers(original)
    del changes["pos_embed.pos_embed"]
    model = parts.transformer
    assert changes.keys() == dict(model.named_parameters()).keys()
    assert_same_layers(model, by_us(model, tensors), merged(model, changes))


@pytest.mark.parametrize("flattened", [True, False], ids=["kohya", "comfyui"])
def test_the_three_text_encoders(parts, flattened):
    names = {}
    for number, (encoder, theirs) in enumerate(zip(ENCODERS, ("clip_l", "clip_g", "t5xxl"), strict=True), start=1):
        for path in linears(parts[encoder]):
            flat, dotted = f"lora_te{number}_{path.replace('.', '_')}", f"text_encoders.{theirs}.transformer.{path}"
            names[flat if flattened else dotted] = f"{encoder}.{path}"
    tensors, changes = written(parts, names, KOHYA, alpha=2)
    assert_same_layers(parts, by_us(parts, tensors), merged(parts, changes))


@pytest.mark.parametrize("suffixes", [PEFT, ("lora.down.weight", "lora.up.weight")], ids=["peft", "older"])
def test_diffusers_names(parts, suffixes):
    paths = linears(parts)
    tensors, _ = written(parts, {path: path for path in paths if path.startswith("transformer")}, suffixes)
    clips = [path for path in paths if "self_attn" in path]
    tensors |= written(parts, {path: path for path in clips})[0]
    assert_same_layers(parts, by_us(parts, tensors), by_diffusers("StableDiffusion3Pipeline", parts, tensors))
