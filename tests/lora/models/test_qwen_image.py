"""Qwen-Image's files, which have diffusers' names in many dialects."""

import pytest

from tests.support import image_models as kit
from tests.support.foreign import KOHYA, PEFT

STYLES = {
    "diffusers": kit.DIFFUSERS,
    "ai-toolkit": kit.AI_TOOLKIT,
    "comfyui": kit.COMFYUI,
    "diffsynth": kit.DIFFSYNTH,
    "musubi": kit.MUSUBI,
    "lightning": ("", KOHYA, 2),
}


@pytest.mark.filterwarnings("ignore:these PEFT tensors")
@pytest.mark.parametrize("style", STYLES)
def test_every_linear_layer(style):
    model = kit.tiny("QwenImageTransformer2DModel", num_layers=1)
    kit.assert_as_loader("QwenImage", model, kit.file_of(model, kit.linears(model), STYLES[style])[0])


def test_alphas_beside_pefts_suffixes():
    model = kit.tiny("QwenImageTransformer2DModel", num_layers=1)
    tensors, changes = kit.file_of(model, kit.linears(model), ("", PEFT, 2))
    kit.assert_as_dense(model, tensors, changes)
    kit.needs_converter("_convert_non_diffusers_lokr_to_diffusers")  # diffusers 0.40, which lacks it, ignores them
    kit.assert_as_loader("QwenImage", model, tensors)


def test_version_21():
    model = kit.tiny("QwenImage21Transformer2DModel")
    kit.assert_as_loader("QwenImage", model, kit.file_of(model, kit.linears(model), kit.COMFYUI)[0])
    kit.assert_as_dense(model, *kit.file_of(model, kit.linears(model), kit.MUSUBI))


def test_version_21_with_its_gate_and_up_projection_fused():
    model = kit.tiny("QwenImage21Transformer2DModel")
    names = kit.blocks(
        "transformer_blocks", "transformer_blocks", {"img_mlp.gate_up": ["img_mlp.gate_layer", "img_mlp.proj"]}
    )
    kit.assert_as_dense(model, *kit.file_of(model, names, kit.COMFYUI))
    kit.assert_as_checkpoint(
        "convert_qwen_image21_transformer_checkpoint_to_diffusers", model, kit.shapes_of(model, names)
    )
