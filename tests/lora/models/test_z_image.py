"""Z-Image's files, with diffusers' names or the single-file checkpoint's."""

import pytest

import lora
from tests.support import image_models as kit
from tests.support.foreign import KOHYA, PEFT, by_us

STYLES = {
    "diffusers": kit.DIFFUSERS,
    "ai-toolkit": kit.AI_TOOLKIT,
    "comfyui": kit.COMFYUI,
    "diffsynth": kit.DIFFSYNTH,
    "musubi": kit.MUSUBI,
    "no prefix": ("", KOHYA, 2),
    "peft with alphas": ("diffusion_model.", PEFT, 2),
    "dotted suffixes": ("diffusion_model.", ("lora.down.weight", "lora.up.weight"), 2),
}
ATTENTION = {
    "attention.qkv": ["attention.to_q", "attention.to_k", "attention.to_v"],
    "attention.out": "attention.to_out.0",
}
BY_PATCH_SIZE = {
    "x_embedder": "all_x_embedder.2-1",
    "final_layer.linear": "all_final_layer.2-1.linear",
    "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
}


def in_blocks(layers):
    names = kit.blocks("layers", "layers", layers)
    for refiner in ("noise_refiner", "context_refiner"):
        names |= kit.blocks(refiner, refiner, layers, count=1)
    return names


@pytest.fixture(scope="module")
def model():
    return kit.tiny("ZImageTransformer2DModel")


@pytest.mark.filterwarnings("ignore:these PEFT tensors")
@pytest.mark.parametrize("style", STYLES)
def test_every_linear_layer(model, style):
    kit.assert_as_loader("ZImage", model, kit.file_of(model, kit.linears(model), STYLES[style])[0])


def test_fused_attention_from_musubi(model):
    tensors, changes = kit.file_of(model, in_blocks(ATTENTION), kit.MUSUBI)
    kit.assert_as_dense(model, tensors, changes)
    kit.needs_converter("_convert_non_diffusers_lokr_to_diffusers")  # releases without it drop the fused layer
    kit.assert_as_loader("ZImage", model, tensors)


@pytest.mark.parametrize("style", ["ai-toolkit", "comfyui"])
def test_original_names_that_diffusers_drops(model, style):
    kit.assert_as_dense(model, *kit.file_of(model, in_blocks(ATTENTION) | BY_PATCH_SIZE, STYLES[style]))


def test_every_renamed_parameter_is_where_a_checkpoint_has_it(model):
    norms = {"attention.q_norm": "attention.norm_q", "attention.k_norm": "attention.norm_k"}
    shapes = kit.shapes_of(model, in_blocks(ATTENTION | norms) | BY_PATCH_SIZE)
    kit.assert_as_checkpoint("convert_z_image_transformer_checkpoint_to_diffusers", model, shapes)


def test_attention_both_fused_and_apart_is_refused_by_name(model):
    tensors, _ = kit.file_of(model, kit.linears(model) | in_blocks(ATTENTION), kit.MUSUBI)
    with pytest.raises(lora.AdapterError, match=r"attention_(qkv|out)"):
        by_us(model, tensors)


@pytest.mark.parametrize("low_rank", [False, True])
@pytest.mark.parametrize("prefix", ["diffusion_model.", ""])
def test_lokr(model, prefix, low_rank):
    names = {path: path for path in kit.linears(model) if "attention" in path or "adaLN" in path}
    tensors, changes = kit.lokr_of(model, names, prefix, low_rank)
    kit.assert_as_dense(model, tensors, changes)
    kit.needs_converter("_convert_non_diffusers_lokr_to_diffusers")
    kit.assert_as_loader("ZImage", model, tensors)


def test_projections_spelt_with_a_dot_beside_alphas_that_are_not(model):
    names = {path: path for path in kit.linears(model) if "attention" in path}
    tensors, _ = kit.file_of(model, names, STYLES["dotted suffixes"])
    for part in "qkv":
        tensors = {key.replace(f"to_{part}.lora", f"to.{part}.lora"): tensor for key, tensor in tensors.items()}
    kit.assert_as_loader("ZImage", model, tensors)
