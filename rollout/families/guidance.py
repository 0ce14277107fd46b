"""Combining a prediction with its negative twin."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.families.family import Settings
from rollout.sampling.spec import Conditioning

NEGATIVE = "negative_"


def guide(run: Callable[[str], Tensor], settings: Settings, scale: float) -> Tensor:
    """Return the prediction with classifier-free guidance applied, if the settings turn guidance on.

    The result is `negative + scale * (positive - negative)`. If `settings["guided"]` is false, only the positive side
    runs. This function also follows the `guidance` option of `replay`.

    If guidance stops partway through sampling, decide for each row from its own timestep, as the Z-Image family does.

    Args:
        run: A function that takes a side, `""` or `"negative_"`, and returns that side's prediction. The side is the
            prefix of its tensors' names in the conditioning.
        settings: The settings that `predict` received.
        scale: The guidance scale.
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
    """Return a conditioning tensor for both sides of guidance as one batch, with the negative rows first.

    Use this to run guidance in a single denoiser call, as the Sana family does. Split the output in two, and pass
    `guide` a function that returns the matching half. The two sides' tensors must have the same shape.

    Args:
        conditioning: The batch that `predict` received.
        name: The name of the positive side's tensor, such as `"prompt_embeds"`.
        guided: Whether guidance is on, usually `settings["guided"]`. If it is off, only the positive rows are returned.
    """
    if not guided:
        return conditioning[name]
    negative, positive = conditioning[NEGATIVE + name], conditioning[name]
    if negative.shape != positive.shape:
        raise ValueError(
            f"{NEGATIVE}{name} and {name} go through this model together, so they need one shape, "
            f"not {list(negative.shape[1:])} and {list(positive.shape[1:])}"
        )
    return torch.cat([negative, positive])
