"""The files of Ideogram 4 and 4.6."""

import copy

import pytest
import torch
from torch import nn

from tests.support import image_models as kit
from tests.support.foreign import KOHYA, PEFT, assert_same_layers, by_us, merged

BLOCK = {
    "attention.qkv": ["attention.to_q", "attention.to_k", "attention.to_v"],
    "attention.o": "attention.to_out.0",
    **{name: name for name in ("feed_forward.w1", "feed_forward.w2", "feed_forward.w3", "adaln_modulation")},
}
LAYERS = kit.blocks("layers", "layers", BLOCK)
STYLES = {
    "ai-toolkit": kit.AI_TOOLKIT,
    "comfyui": kit.COMFYUI,
    "conditional": ("conditional_transformer.", PEFT, 2),
    "no prefix": ("", KOHYA, 2),
}


@pytest.fixture(scope="module", params=["Ideogram4", "Ideogram46"])
def loader(request):
    return request.param


@pytest.fixture(scope="module")
def model(loader):
    return kit.tiny(f"{loader}Transformer2DModel")


def test_diffusers_names(loader, model):
    kit.assert_as_loader(loader, model, kit.file_of(model, kit.linears(model), kit.DIFFUSERS)[0])


@pytest.mark.parametrize("style", STYLES)
def test_original_names(loader, model, style):
    kit.assert_as_loader(loader, model, kit.file_of(model, LAYERS, STYLES[style])[0])


@pytest.mark.parametrize("style", STYLES)
def test_the_unconditional_twin_is_left_alone(model, style):
    tensors, changes = kit.file_of(model, LAYERS, STYLES[style])
    ours = by_us(nn.ModuleDict({"unconditional_transformer": copy.deepcopy(model), "transformer": model}), tensors)
    assert_same_layers(model, ours["transformer"], merged(model, changes))
    path, x = "layers.0.attention.to_q", torch.randn(2, 32)
    assert torch.equal(ours["unconditional_transformer"].get_submodule(path)(x), model.get_submodule(path)(x))
