"""Checking what is particular to a request for Z-Image: its guidance, its lists of embeddings and its lengths."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from rollout.families.family import Settings
from rollout.request import Request, check_float

_EMBEDDINGS = ("prompt_embeds", "negative_prompt_embeds")
_RESERVED = 96  # positions after a text's: for the image, the model's own padding and `listed_text`'s spare text


def guidance(request: Request) -> Settings:
    """Its `guidance_scale`, which is off at 0, and the inputs that limit it."""
    settings = {"guidance_scale": 5.0 if request.guidance_scale is None else request.guidance_scale}
    inputs = request.inputs or {}
    for name, default in (("cfg_normalization", 0.0), ("cfg_truncation", 1.0)):
        value = inputs.get(name, default)
        settings[name] = float(value) if isinstance(value, bool) else check_float(name, value)
    return settings


def without_lists(pipeline: Any, request: Request) -> Request:
    """For `text_settings`: each list of embeddings is checked, and stood in for by an empty tensor as long."""
    inputs, width = dict(request.inputs or {}), pipeline.transformer.config.cap_feat_dim
    for name in _EMBEDDINGS:
        if name not in inputs:
            continue
        given = inputs[name]
        stacked = isinstance(given, Tensor) and given.dim() == 3
        listed = list(given) if stacked or isinstance(given, list | tuple) else []
        if not listed or not all(isinstance(one, Tensor) and one.shape[1:] == (width,) and len(one) for one in listed):
            raise ValueError(f"{name} must be a list of tensors of shape (tokens, {width}), one for each prompt")
        inputs[name] = torch.empty(len(listed), 0, 0, device="cpu")
    return dataclasses.replace(request, inputs=inputs)


def check_lengths(pipeline: Any, request: Request, settings: Settings) -> None:
    """That all fits the rotary tables. On a GPU, an index beyond them would leave the process unusable."""
    inputs, (texts, *edges) = request.inputs or {}, pipeline.transformer.config.axes_lens
    needed = _EMBEDDINGS[: 1 + settings["guided"]]
    lengths = {name: max(map(len, inputs[name])) for name in needed if name in inputs}
    if len(lengths) < len(needed):
        lengths["max_sequence_length"] = settings["max_sequence_length"]
    for name, length in lengths.items():
        if length > texts - _RESERVED:
            raise ValueError(f"{name} can be at most {texts - _RESERVED} tokens for this model, not {length}")
    for name, tokens in zip(("height", "width"), edges, strict=True):
        if settings[name] > (most := tokens * 2 * pipeline.vae_scale_factor):
            raise ValueError(f"{name} can be at most {most} for this model, not {settings[name]}")
