"""Refusals of what a pipeline with no family would take, and then ignore."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from lora.errors import quoted
from lora.names import components_of
from rollout.request import Request
from rollout.runners import notices


def defaults(pipeline: Any) -> dict[str, Any]:
    """The arguments that it names, with `None` for those that it requires. What `**kwargs` takes, it may drop."""
    return {
        name: None if parameter.default is parameter.empty else parameter.default
        for name, parameter in inspect.signature(pipeline.__call__).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _attention_scales(arguments: Mapping[str, Any]) -> dict[str, float]:
    """The arguments by which diffusers would scale the pipeline's own PEFT adapters."""
    return {
        key: value["scale"]
        for key, value in arguments.items()
        if key.endswith("attention_kwargs") and isinstance(value, Mapping) and value.get("scale", 1) != 1
    }


def loaded_scales(pipeline: Any, arguments: Mapping[str, Any]) -> list[float]:
    """The factors by which those arguments scale the pipeline's own adapters. Fused ones are past scaling."""
    return [scale for scale in _attention_scales(arguments).values() if _has_peft_layers(pipeline)]


def before(request: Request, arguments: Mapping[str, Any], adapted: bool) -> None:
    """`arguments` are one prompt's. `adapted` says whether one of our adapters applies."""
    if adapted and (keys := list(_attention_scales(arguments))):
        raise ValueError(f"the scale in {keys[0]} would be ignored by the adapter; use the request's lora_scale")
    for key, value in arguments.items():
        # Some schedulers are given the level at which the last step ends, too.
        if key in ("sigmas", "timesteps") and len(value) not in (request.steps, request.steps + 1):
            raise ValueError(f"steps={request.steps} would be ignored, as {key} has {len(value)}; make them agree")


def after(
    pipeline: Any, arguments: Mapping[str, Any], size: tuple[int | None, int | None], shape: Sequence[int]
) -> None:
    """What only the call shows. `size` is the request's height and width, and `shape` is the media's."""
    name = type(pipeline).__name__
    for edge, asked, made in zip(("height", "width"), size, shape[-3:-1], strict=True):
        if asked not in (None, made):
            raise ValueError(
                f"{edge}={asked} would be ignored: {name} made {made} of it. Ask for a size that it keeps, "
                f"or put {edge} in inputs to take whatever it makes"
            )
    frames = arguments.get("num_frames")
    if len(shape) == 5 and frames not in (None, shape[1]):
        notices.warn(f"{name} made {shape[1]} frames for num_frames={quoted(frames)}")


def _has_peft_layers(pipeline: Any) -> bool:
    """Of a LoRA that was loaded into it and not fused. diffusers scales those."""
    modules = (module for component in components_of(pipeline).values() for module in component.modules())
    return any(hasattr(module, "scale_layer") and not module.merged for module in modules)
