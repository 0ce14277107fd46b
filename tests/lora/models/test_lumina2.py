"""Lumina-Image 2.0's files."""

import pytest

from tests.support import image_models as kit

BLOCK = {
    "attention.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "attention.out": "attn.to_out.0",
    **{f"feed_forward.w{number}": f"feed_forward.linear_{number}" for number in (1, 2, 3)},
}
OUTSIDE_BLOCKS = {
    "x_embedder": "x_embedder",
    "cap_embedder.1": "time_caption_embed.caption_embedder.1",
    "t_embedder.mlp.0": "time_caption_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_caption_embed.timestep_embedder.linear_2",
    "final_layer.adaLN_modulation.1": "norm_out.linear_1",
    "final_layer.linear": "norm_out.linear_2",
}


def in_blocks(plain, modulated):
    names = kit.blocks("context_refiner", "context_refiner", plain, count=1)
    for stack in ("noise_refiner", "layers"):
        names |= kit.blocks(stack, stack, plain | modulated, count=1)
    return names


LAYERS = in_blocks(BLOCK, {"adaLN_modulation.1": "norm1.linear"})


@pytest.fixture(scope="module")
def model():
    return kit.tiny("Lumina2Transformer2DModel")


def test_diffusers_names(model):
    kit.assert_as_loader("Lumina2", model, kit.file_of(model, kit.linears(model), kit.DIFFUSERS)[0])


def test_original_names():
    """diffusers' converter takes only the real model's width, at which one block is enough."""
    wide = {"hidden_size": 2304, "num_attention_heads": 24, "num_kv_heads": 8, "axes_dim_rope": (32, 32, 32)}
    model = kit.tiny("Lumina2Transformer2DModel", **wide, num_layers=1, num_refiner_layers=0, ffn_dim_multiplier=0.01)
    names = {name: paths for name, paths in LAYERS.items() if name.startswith("layers")}
    kit.assert_as_loader("Lumina2", model, kit.file_of(model, names, kit.AI_TOOLKIT)[0])


@pytest.mark.parametrize("style", [kit.AI_TOOLKIT, kit.MUSUBI], ids=["ai-toolkit", "kohya"])
def test_every_linear_layer_at_any_width(model, style):
    kit.assert_as_dense(model, *kit.file_of(model, LAYERS | OUTSIDE_BLOCKS, style))


def test_norms_and_outer_layers_are_where_a_checkpoint_has_them(model):
    norms = {
        "attention.q_norm": "attn.norm_q",
        "attention.k_norm": "attn.norm_k",
        "attention_norm1": "norm1",
        "attention_norm2": "norm2",
        "ffn_norm1": "ffn_norm1",
    }
    names = in_blocks(norms, {"attention_norm1": "norm1.norm"}) | OUTSIDE_BLOCKS
    names["cap_embedder.0"] = "time_caption_embed.caption_embedder.0"
    kit.assert_as_checkpoint("convert_lumina2_to_diffusers", model, kit.shapes_of(model, names))
