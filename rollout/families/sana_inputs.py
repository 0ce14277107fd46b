"""Checking what is particular to a request for Sana: its binned size, its instruction and its lengths."""

import inspect
import math
from typing import Any

import torch

from rollout.families.family import Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.sizes import image_size
from rollout.request import Request, check_bool

_INSTRUCTION = "complex_human_instruction"


def sizes(pipeline: Any, request: Request) -> Settings:
    """The "height" and "width" that are sampled, and the "output_size" to which the picture is then brought."""
    from diffusers.pipelines.sana import pipeline_sana

    config, processor = pipeline.transformer.config, pipeline.image_processor
    if not _flag(request, "use_resolution_binning", True):
        size = image_size(request, 1024, math.lcm(32, pipeline.vae_scale_factor * config.patch_size))
        return size | {"output_size": list(size.values())}
    bins = getattr(pipeline_sana, f"ASPECT_RATIO_{32 * config.sample_size}_BIN", None)
    if bins is None:
        raise ValueError(f"a sample_size of {config.sample_size} has no bins; pass use_resolution_binning=False")
    height, width = image_size(request, 1024, 1).values()
    binned = processor.classify_height_width_bin(height, width, ratios=bins)
    cropped = processor.resize_and_crop_tensor(torch.empty(1, 1, *binned, device="meta"), width, height)
    if cropped.shape[2:] != (height, width):  # its resizing can fall a pixel short, and it then crops nearly all
        raise ValueError(f"diffusers cannot resize the bin {binned} to {(height, width)}; ask for a size nearby")
    return {"height": binned[0], "width": binned[1], "output_size": [height, width]}


def instruction(request: Request) -> list[str]:
    """The lines that go before each prompt: the request's own, or else the stock pipeline's."""
    from diffusers import SanaPipeline

    stock = inspect.signature(SanaPipeline.__call__).parameters[_INSTRUCTION].default
    lines = (request.inputs or {}).get(_INSTRUCTION, stock)
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise ValueError(f"{_INSTRUCTION} must be a list of strings, or [] for none, not {lines!r:.200}")
    return list(lines)


def check_text(request: Request, settings: Settings) -> None:
    """Check `clean_caption`, and that both sides are of one length."""
    _flag(request, "clean_caption", False)
    inputs, lengths = request.inputs or {}, {}
    for name in ("prompt_embeds", f"{NEGATIVE}prompt_embeds")[: 1 + settings["guided"]]:
        if name in inputs:
            lengths[name] = inputs[name].shape[1]
        else:
            lengths["max_sequence_length"] = settings["max_sequence_length"]
    if len(set(lengths.values())) > 1:
        raise ValueError(f"these must have the same number of tokens: {lengths}")


def _flag(request: Request, name: str, default: bool) -> bool:
    return check_bool(name, (request.inputs or {}).get(name, default))
