"""Guidance for pipelines that take it from a `guider` component, and not from their call."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rollout.families import guidance
from rollout.families.family import Settings
from rollout.request import Request, check_float

NEEDS = "a pipeline.guider that is enabled, and a guidance_scale at which it guides"
_FOLLOWED = ("guidance_scale", "guidance_rescale", "use_original_formulation", "enabled")


def settings(guider: Any, request: Request) -> Settings:
    """With "guided". The request's `guidance_scale` stands in for the guider's, and means what that does."""
    _check(guider)
    scale = guider.guidance_scale if request.guidance_scale is None else request.guidance_scale
    if guider.use_original_formulation:  # which starts from the positive prediction, and not from the negative
        scale += 1
    guided = not math.isclose(scale, 1)
    if not guider.get_state()["enabled"]:
        if guided and request.guidance_scale is not None:
            raise ValueError("guidance_scale would be ignored: pipeline.guider is disabled")
        guided = False
    rescale = check_float("the guider's guidance_rescale", guider.guidance_rescale)
    return {"guided": guided, "guidance_scale": float(scale), "guidance_rescale": rescale}


def guide(run: Callable[[str], Tensor], settings: Settings) -> Tensor:
    """`guidance.guide`, with the guider's scale and rescaling."""
    from diffusers.guiders.guider_utils import rescale_noise_cfg

    positive = run("")
    guided = guidance.guide(lambda side: run(side) if side else positive, settings, settings["guidance_scale"])
    if settings["guided"] and settings["guidance_rescale"] > 0:
        return rescale_noise_cfg(guided, positive, settings["guidance_rescale"])
    return guided


def _check(guider: Any) -> None:
    from diffusers import ClassifierFreeGuidance

    if type(guider) is not ClassifierFreeGuidance:
        raise ValueError(f"the guider {type(guider).__name__} is not supported; use a plain ClassifierFreeGuidance")
    for name, parameter in inspect.signature(ClassifierFreeGuidance).parameters.items():
        if name not in _FOLLOWED and guider.config[name] != parameter.default:
            raise ValueError(
                f"the guider's {name}={guider.config[name]!r} is not supported; "
                f"set pipeline.guider = pipeline.guider.new({name}={parameter.default!r})"
            )
