"""From final latents to bytes on the host. Decoding is where memory peaks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.families import Family
from rollout.families.family import Settings
from rollout.finite import finite_rows
from rollout.runners import pixels

_PIXELS = 1024 * 1024  # in one call, so that a batch of small pictures needs no more than one large one


class Decoded(NamedTuple):
    tensors: dict[str, Tensor]  # the bytes, and any sound
    finite: list[bool]  # of what each sample's bytes were made from
    audio_rate: int | None


def at_once(family: Family, settings: Settings) -> int:
    """How many samples fit one call."""
    if not family.decodes_batches or not settings.keys() >= {"height", "width"}:
        return 1
    return max(_PIXELS // (settings["height"] * settings["width"] * settings.get("num_frames", 1)), 1)


def decode(family: Family, pipeline: Any, latents: Tensor, settings: Settings) -> Decoded:
    decoded = family.decode(pipeline, latents, settings)
    finite = finite_rows(decoded)
    made, rate = {"media": pixels.quantised(decoded).cpu()}, None
    del decoded
    if sound := family.decode_audio(pipeline, latents, settings):
        made["audio"], rate = sound[0].to("cpu", torch.float32), sound[1]
    return Decoded(made, finite.tolist(), rate)
