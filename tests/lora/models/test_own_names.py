"""Image models whose loaders take only diffusers' names, perhaps after another prefix."""

import pytest
from torch import nn

from tests.support import image_models as kit

OLDER_DIFFUSERS = ("transformer.", ("lora.down.weight", "lora.up.weight"), None)


@pytest.mark.parametrize(
    ("loader", "denoiser", "style"),
    [
        ("AuraFlow", "AuraFlowTransformer2DModel", kit.DIFFUSERS),
        ("BriaFibo2", "BriaFibo2Transformer2DModel", kit.DIFFUSERS),
        ("CogView4", "CogView4Transformer2DModel", kit.DIFFUSERS),
        ("CogView4", "CogView4Transformer2DModel", OLDER_DIFFUSERS),
        ("ErnieImage", "ErnieImageTransformer2DModel", kit.DIFFUSERS),
        ("ErnieImage", "ErnieImageTransformer2DModel", kit.AI_TOOLKIT),
        ("HiDreamImage", "HiDreamImageTransformer2DModel", kit.DIFFUSERS),
        ("HiDreamImage", "HiDreamImageTransformer2DModel", kit.AI_TOOLKIT),
        ("Sana", "SanaTransformer2DModel", kit.DIFFUSERS),
        ("Sana", "SanaVideoTransformer3DModel", kit.DIFFUSERS),
    ],
)
def test_every_linear_layer_and_convolution(loader, denoiser, style):
    model = kit.tiny(denoiser)
    names = kit.linears(model)
    for path, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d) and module.groups == 1:
            names[path] = path
    kit.assert_as_loader(loader, model, kit.file_of(model, names, style)[0])
