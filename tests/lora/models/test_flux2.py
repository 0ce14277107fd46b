"""FLUX.2's files, from ai-toolkit, fal, musubi-tuner and LyCORIS."""

import pytest
import torch

from tests.support import image_models as kit
from tests.support.foreign import PEFT, assert_same_layers, by_loader, by_us, merged, written

DOUBLE = {
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
SINGLE = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
KOHYA_LAYERS = {
    **kit.blocks("double_blocks", "transformer_blocks", DOUBLE),
    **kit.blocks("single_blocks", "single_transformer_blocks", SINGLE),
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "final_layer.linear": "proj_out",
}
LAYERS = {
    **KOHYA_LAYERS,
    "guidance_in.in_layer": "time_guidance_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_guidance_embed.guidance_embedder.linear_2",
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
}
FINAL_MODULATION = {"final_layer.adaLN_modulation.1": "norm_out.linear"}
DOUBLE_NORMS = {
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
}
SINGLE_NORMS = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}


@pytest.fixture(scope="module")
def model():
    return kit.tiny("Flux2Transformer2DModel")


@pytest.mark.filterwarnings("ignore:these PEFT tensors")
@pytest.mark.parametrize(
    ("style", "names"),
    [(kit.AI_TOOLKIT, LAYERS), (kit.FAL, LAYERS), (kit.MUSUBI, KOHYA_LAYERS)],
    ids=["ai-toolkit", "fal", "musubi"],
)
def test_original_names(model, style, names):
    kit.assert_as_loader("Flux2", model, kit.file_of(model, names, style)[0])


def test_diffusers_names_after_comfyuis_prefix_whole_or_cut_short(model):
    names = {
        path.replace("transformer_blocks.1", "sformer_blocks.1") if path.startswith("transformer") else path: path
        for path in kit.linears(model)
        if "blocks" in path
    }
    kit.assert_as_loader("Flux2", model, kit.file_of(model, names, kit.AI_TOOLKIT)[0])


@pytest.mark.parametrize("style", [kit.MUSUBI, kit.COMFYUI], ids=["musubi", "comfyui"])
def test_layers_that_diffusers_drops_from_files_with_an_alpha(model, style):
    kit.assert_as_dense(model, *kit.file_of(model, LAYERS, style))


def test_the_final_modulation_has_shift_then_scale(model):
    tensors, changes = written(model, {"diffusion_model.final_layer.adaLN_modulation.1": "norm_out.linear"}, PEFT)
    shift, scale = changes["norm_out.linear.weight"].chunk(2)
    kit.assert_as_dense(model, tensors, {"norm_out.linear.weight": torch.cat([scale, shift])})


def test_every_parameter_is_where_a_checkpoint_has_it(model):
    norms = kit.blocks("double_blocks", "transformer_blocks", DOUBLE_NORMS)
    norms |= kit.blocks("single_blocks", "single_transformer_blocks", SINGLE_NORMS)
    shapes = kit.shapes_of(model, LAYERS | FINAL_MODULATION) | kit.shapes_of(model, norms, "scale")
    kit.assert_as_checkpoint("convert_flux2_transformer_checkpoint_to_diffusers", model, shapes)


@pytest.mark.parametrize("low_rank", [False, True])
@pytest.mark.parametrize("prefix", ["lycoris_", ""])
def test_lokr_on_diffusers_names(model, prefix, low_rank):
    names = {path: path for path in kit.linears(model) if "blocks" in path}
    tensors, changes = kit.lokr_of(model, names, prefix, low_rank)
    kit.assert_as_dense(model, tensors, changes)
    kit.needs_converter("_convert_lycoris_flux2_lokr_to_diffusers")
    kit.assert_as_loader("Flux2", model, tensors)


@pytest.mark.parametrize("low_rank", [False, True])
@torch.no_grad()
def test_lokr_on_original_names(model, low_rank):
    tensors, changes = kit.lokr_of(model, LAYERS, "diffusion_model.", low_rank)
    ours = by_us(model, tensors)
    assert_same_layers(model, ours, merged(model, changes))
    kit.needs_converter("_convert_non_diffusers_flux2_lokr_to_diffusers")
    # diffusers fuses q, k and v for this file, so only the whole model compares.
    inputs = {
        "hidden_states": torch.randn(1, 4, 8),
        "encoder_hidden_states": torch.randn(1, 3, 12),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([0.5]),
        "img_ids": torch.rand(4, 4),
        "txt_ids": torch.rand(3, 4),
    }
    wanted = by_loader("Flux2", model, tensors)(**inputs).sample
    torch.testing.assert_close(ours(**inputs).sample, wanted, atol=1e-4, rtol=1e-4)


def test_lokr_on_the_final_modulation(model):
    tensors, changes = kit.lokr_of(model, FINAL_MODULATION, "diffusion_model.", low_rank=False)
    shift, scale = changes["norm_out.linear.weight"].chunk(2)
    kit.assert_as_dense(model, tensors, {"norm_out.linear.weight": torch.cat([scale, shift])})
