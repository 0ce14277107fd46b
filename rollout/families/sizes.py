"""A request's sizes, and the parts of a schedule that follow from them."""

import itertools
from collections.abc import Sequence
from typing import Any

from rollout.families.family import Settings
from rollout.request import Request, check_int


def image_size(request: Request, default: int | Sequence[int], multiple: int | Sequence[int]) -> Settings:
    """Its "height" and "width". `default` and `multiple` are each one number, or (height, width)."""
    height, width = pair(default)
    size = {"height": request.height or height, "width": request.width or width}
    for (name, value), unit in zip(size.items(), pair(multiple), strict=True):
        if value % unit:
            raise ValueError(f"{name} must be a multiple of {unit} for this model, not {value}")
    return size


def frame_count(request: Request, default: int, multiple: int) -> int:
    """Its `num_frames`, for a causal VAE: a first frame, and then `multiple` for each further latent frame."""
    frames = check_int("num_frames", (request.inputs or {}).get("num_frames", default), 1)
    if (frames - 1) % multiple:
        raise ValueError(f"num_frames must be 1 more than a multiple of {multiple}, not {frames}")
    return frames


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def explicit_sigmas(request: Request) -> list[float] | None:
    """Its `sigmas`, checked; None if it has none."""
    given = (request.inputs or {}).get("sigmas")
    if given is None:
        return None
    sigmas = [float(sigma) for sigma in given]
    if len(sigmas) != request.steps or not all(1 >= one > then for one, then in itertools.pairwise([*sigmas, 0])):
        raise ValueError(f"sigmas must be {request.steps} falling numbers in (0, 1], one for each step, not {sigmas}")
    return sigmas


def resolution_shift(scheduler: Any, tokens: int) -> float:
    """The `mu` by which larger images spend longer at high noise: linear in the number of tokens."""
    get = scheduler.config.get
    slope = (get("max_shift", 1.15) - get("base_shift", 0.5)) / (
        get("max_image_seq_len", 4096) - get("base_image_seq_len", 256)
    )
    return tokens * slope + (get("base_shift", 0.5) - slope * get("base_image_seq_len", 256))
