"""Krea 2's files."""

import pytest
import torch

from tests.support import image_models as kit
from tests.support.foreign import by_us, merged

BLOCK = {
    **{f"attn.w{part}": f"attn.to_{part}" for part in "qkv"},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    **{f"mlp.{part}": f"ff.{part}" for part in ("gate", "up", "down")},
}
NORMS = {
    "attn.qknorm.qnorm": "attn.norm_q",
    "attn.qknorm.knorm": "attn.norm_k",
    "prenorm": "norm1",
    "postnorm": "norm2",
}


def in_blocks(layers):
    names = kit.blocks("blocks", "transformer_blocks", layers)
    for stack in ("layerwise_blocks", "refiner_blocks"):
        names |= kit.blocks(f"txtfusion.{stack}", f"text_fusion.{stack}", layers, count=1)
    return names


LAYERS = {
    **in_blocks(BLOCK),
    "first": "img_in",
    "last.linear": "final_layer.linear",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
}


@pytest.fixture(scope="module")
def model():
    return kit.tiny("Krea2Transformer2DModel")


def test_diffusers_names(model):
    kit.assert_as_loader("Krea2", model, kit.file_of(model, kit.linears(model), kit.DIFFUSERS)[0])


@pytest.mark.filterwarnings("ignore:these PEFT tensors")
@pytest.mark.parametrize("style", [kit.AI_TOOLKIT, kit.FAL], ids=["comfyui's prefix", "peft's prefix"])
def test_original_names(model, style):
    kit.assert_as_loader("Krea2", model, kit.file_of(model, LAYERS, style)[0])


def test_flattened_names(model):
    kit.assert_as_dense(model, *kit.file_of(model, LAYERS, kit.MUSUBI))


def test_every_layer_is_where_a_checkpoint_has_it(model):
    norms = in_blocks(NORMS) | {"txtmlp.0": "txt_in.norm", "last.norm": "final_layer.norm"}
    shapes = kit.shapes_of(model, LAYERS) | kit.shapes_of(model, norms, "scale")
    kit.assert_as_checkpoint("convert_krea2_transformer_checkpoint_to_diffusers", model, shapes)


def test_the_final_modulation_table(model):
    change = torch.randn(2, 32)
    ours = by_us(model, {"diffusion_model.last.modulation.lin.diff": change})
    wanted = merged(model, {"final_layer.scale_shift_table": change})
    inputs = torch.randn(1, 4, 32), torch.randn(1, 1, 32)
    torch.testing.assert_close(ours.final_layer(*inputs), wanted.final_layer(*inputs))
