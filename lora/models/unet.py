"""The UNet of Stable Diffusion and SDXL, in Stability AI's names.

The original numbers the stages of each half in one run. A stage is a resnet (0), then perhaps attention (1), then
perhaps an upsampler. On the way down, the first convolution and each downsampler are stages of their own.
"""

import functools
from collections.abc import Callable
from typing import Any

from lora.models.model import Model, Table, within

_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}

Stages = dict[int, tuple[str, int]]  # by the original's number: diffusers' block, and the place in it


def _down_stages(unet: Any) -> Stages:
    places = []
    for number, block in enumerate(unet.down_blocks):
        places += [(f"down_blocks.{number}", place) for place in range(len(block.resnets) + 1)]
    return dict(enumerate(places, start=1))


def _up_stages(unet: Any) -> Stages:
    places = []
    for number, block in enumerate(unet.up_blocks):
        places += [(f"up_blocks.{number}", place) for place in range(len(block.resnets))]
    return dict(enumerate(places))


def _in_stage(stages: Callable[[Any], Stages], name: str, unet: Any, stage: int, rest: str = "") -> str | None:
    if found := stages(unet).get(stage):
        block, place = found
        return f"{block}.{name.format(place=place, rest=rest)}"
    return None


def _half(theirs: str, stages: Callable[[Any], Stages], samplers: dict[str, str]) -> Table:
    stage = {f"0.{key}": f"resnets.{{place}}.{name}" for key, name in _RESNET.items()}
    stage |= {**samplers, "1.*": "attentions.{place}.{rest}"}
    return {f"{theirs}.{{}}.{key}": functools.partial(_in_stage, stages, name) for key, name in stage.items()}


def _label_embedding(layer: str, unet: Any) -> str:
    return f"add_embedding.{layer}" if hasattr(unet, "add_embedding") else f"class_embedding.{layer}"


UNET = Model(
    r"\w*UNet2DCondition\w*",  # AnimateDiff's and the other video UNets have UNet2DConditionLoadersMixin as a base
    names={
        "time_embed.0": "time_embedding.linear_1",
        "time_embed.2": "time_embedding.linear_2",
        "label_emb.0.0": functools.partial(_label_embedding, "linear_1"),
        "label_emb.0.2": functools.partial(_label_embedding, "linear_2"),
        "input_blocks.0.0": "conv_in",
        **_half("input_blocks", _down_stages, {"0.op": "downsamplers.0.conv"}),
        **within("middle_block.0", "mid_block.resnets.0", _RESNET),
        "middle_block.1.*": "mid_block.attentions.0.*",
        **within("middle_block.2", "mid_block.resnets.1", _RESNET),
        **_half("output_blocks", _up_stages, {"1.conv": "upsamplers.0.conv", "2.conv": "upsamplers.0.conv"}),
        "out.0": "conv_norm_out",
        "out.2": "conv_out",
        # diffusers also takes the original's layers inside its own blocks.
        **within("*.resnets.{}", "*.resnets.{}", _RESNET),
        "down_blocks.{}.downsamplers.0.op": "down_blocks.{}.downsamplers.0.conv",
    },
)
