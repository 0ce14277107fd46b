"""A request's sizes, and the parts of a schedule that follow from them."""

import itertools
from collections.abc import Sequence
from typing import Any

from lora.errors import quoted
from lora.validation import check_float, check_int
from rollout.families.family import Settings
from rollout.families.inputs import warn_once
from rollout.request import Request


def image_size(
    request: Request, default: int | Sequence[int], multiple: int | Sequence[int], *, rounded: bool = False
) -> Settings:
    """Return the request's "height" and "width". `default` and `multiple` are each one number, or (height, width).

    A size that is no multiple is refused, or `rounded` down where the stock pipeline does that.
    """
    height, width = pair(default)
    asked = {"height": request.height or height, "width": request.width or width}
    size = {}
    for (name, value), unit in zip(asked.items(), pair(multiple), strict=True):
        size[name] = value // unit * unit
        if size[name] == value:
            continue
        if not rounded or not size[name]:
            raise ValueError(f"{name} must be a multiple of {unit} for this model, not {value}")
        warn_once(f"{name}={value} becomes {size[name]}, as this model needs a multiple of {unit}")
    return size


def frame_count(request: Request, default: int, multiple: int, *, lead: int = 1) -> int:
    """Return the request's `num_frames`, or `default`, as a count that a causal VAE can make.

    That is a first frame, and then `multiple` for each further latent frame. Another count is rounded as in the stock
    pipeline, which takes `lead` frames off it before it divides.
    """
    asked = check_int("num_frames", (request.inputs or {}).get("num_frames", default), 1)
    if (asked - 1) % multiple == 0:
        return asked
    frames = (asked - lead) // multiple * multiple + 1
    warn_once(f"num_frames={asked} becomes {frames}, as this model needs 1 more than a multiple of {multiple}")
    return frames


def pair(value: int | Sequence[int]) -> tuple[int, int]:
    """Return (height, width), from one number or two."""
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def numbers(request: Request, name: str) -> list[Any] | None:
    """Return the input `name` as a list of Python's numbers, from a list, an array or a tensor; None if absent."""
    given = (request.inputs or {}).get(name)
    if given is None:
        return None
    if not isinstance(given, list | tuple) and getattr(given, "ndim", None) != 1:
        raise ValueError(f"{name} must be a list of numbers, not {quoted(given)}")
    plain = [value.item() if getattr(value, "ndim", None) == 0 else value for value in given]
    for value in plain:
        check_float(f"each of {name}", value)
    return plain


def explicit_sigmas(request: Request) -> list[float] | None:
    """Return the request's `sigmas`, checked, or None if it has none."""
    given = numbers(request, "sigmas")
    if given is None:
        return None
    sigmas = [float(sigma) for sigma in given]
    if len(sigmas) != request.steps or not all(1 >= high > low for high, low in itertools.pairwise([*sigmas, 0])):
        raise ValueError(f"sigmas must be {request.steps} falling numbers in (0, 1], one for each step, not {sigmas}")
    return sigmas


def explicit_timesteps(request: Request) -> Settings:
    """Return the request's checked "timesteps" as settings, which are empty if it has none."""
    timesteps = numbers(request, "timesteps")
    if timesteps is None:
        return {}
    if "sigmas" in (request.inputs or {}):
        raise ValueError("pass either timesteps or sigmas, not both")
    if len(timesteps) != request.steps or not all(high > low for high, low in itertools.pairwise([*timesteps, -1])):
        raise ValueError(f"timesteps must be {request.steps} falling numbers, one for each step, not {timesteps}")
    return {"timesteps": timesteps}


def resolution_shift(scheduler: Any, tokens: int, **defaults: float) -> float:
    """Return the `mu` by which larger images spend longer at high noise. It is linear in the number of `tokens`.

    `defaults` are the stock pipeline's for what the scheduler's config lacks, where they are not Flux's.
    """
    config = {**defaults, **scheduler.config}
    base_shift, max_shift = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
    base_tokens, max_tokens = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    slope = (max_shift - base_shift) / (max_tokens - base_tokens)
    return tokens * slope + (base_shift - slope * base_tokens)
