"""Combining a prediction with its negative twin."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.families.family import Settings
from rollout.sampling.spec import Conditioning

NEGATIVE = "negative_"


def guide(run: Callable[[str], Tensor], settings: Settings, scale: float) -> Tensor:
    """Apply classifier-free guidance at `scale`, if `settings` ask for it.

    `run(side)` returns one side's prediction. A side is the prefix of its conditioning's names: "" or "negative_".
    """
    positive = run("")
    if not settings["guided"]:
        return positive
    if settings.get("detached"):
        with torch.no_grad():
            negative = run(NEGATIVE).detach()
    else:
        negative = run(NEGATIVE)
    return negative + scale * (positive - negative)


def both_sides(conditioning: Conditioning, name: str, guided: bool) -> Tensor:
    """Return `conditioning[name]`, after its negative twin if `guided`, for guidance in one pass."""
    if not guided:
        return conditioning[name]
    negative, positive = conditioning[NEGATIVE + name], conditioning[name]
    if negative.shape != positive.shape:
        raise ValueError(
            f"{NEGATIVE}{name} and {name} go through this model together, so they need one shape, "
            f"not {list(negative.shape[1:])} and {list(positive.shape[1:])}"
        )
    return torch.cat([negative, positive])
