"""Loaders that take only diffusers' own names."""

import pytest
import torch

import lora
from tests.support.foreign import assert_same_layers, by_loader, by_us, real, written
from tests.support.respelling import layers

SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "text_embed_dim": 8}
COG = SIZES | {"time_embed_dim": 8, "sample_width": 4, "sample_height": 4, "sample_frames": 5}
KANDINSKY = {
    "in_text_dim": 8, "in_text_dim2": 8, "time_dim": 8, "model_dim": 16, "ff_dim": 24, "num_text_blocks": 1,
    "num_visual_blocks": 1, "axes_dims": (2, 2, 4),
}  # fmt: skip
PROTEINA = {"nlayers": 2, "token_dim": 16, "nheads": 2, "dim_cond": 8, "pair_repr_dim": 8, "tri_mult_c": 8}


@pytest.mark.parametrize(
    ("loader", "denoiser", "options"),
    [
        ("CogVideoX", "CogVideoXTransformer3DModel", COG),
        ("CogVideoX", "ConsisIDTransformer3DModel", COG),
        ("Mochi1", "MochiTransformer3DModel", SIZES | {"pooled_projection_dim": 16, "time_embed_dim": 8}),
        ("Cosmos", "CosmosTransformer3DModel", SIZES | {"adaln_lora_dim": 8, "max_size": (4, 8, 8)}),
        ("Kandinsky", "Kandinsky5Transformer3DModel", KANDINSKY),
        ("RFD4Proteina", "RFD4ProteinaTransformer", PROTEINA),
    ],
)
def test_what_the_loader_saves(tmp_path, loader, denoiser, options):
    torch.manual_seed(0)
    model = real(denoiser)(**options)
    names = layers(model, {})
    tensors, _ = written(model, names)
    config = {"r": 4, "lora_alpha": 3, "target_modules": list(names)}
    real(f"{loader}LoraLoaderMixin").save_lora_weights(tmp_path, tensors, transformer_lora_adapter_metadata=config)
    wanted = by_loader(loader, model, str(tmp_path), weight_name="pytorch_lora_weights.safetensors")
    got = by_us(model, lora.Adapter.load(tmp_path))
    for path in names:  # Proteina's embeddings take no tensor
        assert_same_layers(*(one.get_submodule(path) for one in (model, got, wanted)))
