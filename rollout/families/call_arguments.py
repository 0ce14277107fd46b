"""The arguments of a stock `__call__` that are no family's own: a request's fields, and those that change nothing."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from lora.errors import quoted
from rollout.errors import NoTrajectory
from rollout.request import Request
from rollout.sampling.schedulers import MEDIA_ALONE

logger = logging.getLogger(__name__)

# The request's field for each. One may be in `inputs` as well, where it says the same.
FIELDS = {
    "prompt": "prompts",
    "num_inference_steps": "steps",
    "guidance_scale": "guidance_scale",
    "height": "height",
    "width": "width",
    "eta": "eta",
    **dict.fromkeys(("num_images_per_prompt", "num_videos_per_prompt", "batch_size"), "group_size"),
}
ATTENTION = ("attention_kwargs", "cross_attention_kwargs", "joint_attention_kwargs")
# A rollout has one form, with both the pixels and the final latents.
UNUSED = ("output_type", "return_dict", "callback_on_step_end_tensor_inputs", "callback_steps")
NOISE = ("latents", "generator")
CALLBACKS = ("callback", "callback_on_step_end")


def check(request: Request, family: str, taken: tuple[str, ...], refused: Mapping[str, str]) -> None:
    """Raise a `ValueError` for an input that would change the stock pipeline's result and not ours, or is unknown."""
    for name, value in (request.inputs or {}).items():
        if name in refused:
            if not (isinstance(value, int | float | str) and not value):  # False, 0 and "" turn a feature off
                raise ValueError(f"{name} is not supported: {refused[name]}")
        elif name in taken or name in UNUSED:
            continue
        elif name in FIELDS:
            _check_field(request, name, value)
        elif name in CALLBACKS:
            raise NoTrajectory(
                f"{name} may change the latents or the pipeline between steps, which no trainer could replay. "
                f"Read each step's latents from the rollout instead. {MEDIA_ALONE}"
            )
        elif name in ATTENTION:
            _check_attention(name, value)
        else:
            raise ValueError(f"{name} would be ignored: {family} takes the inputs {list(taken)}")


@functools.lru_cache(maxsize=256)
def note(message: str) -> None:
    """Log, once, that an argument does not do what it seems to. The stock pipeline goes on too."""
    logger.warning(message)


def _check_field(request: Request, name: str, value: Any) -> None:
    field = FIELDS[name]
    agreeing = [getattr(request, field)]
    if field == "group_size":
        agreeing.append(1)  # the stock default
    if field == "prompts" and isinstance(value, str | list):
        value = (value,) if isinstance(value, str) else tuple(value)
    if not isinstance(value, int | float | tuple) or value not in agreeing:
        raise ValueError(f"{name} in inputs differs from the request's {field}; give it as Request({field}=...)")


def _check_attention(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, not {quoted(value)}")
    others = [key for key, entry in value.items() if key != "scale" and entry is not None]
    if others:  # the scale is in the request's `scales`
        raise NoTrajectory(f"a rollout cannot keep {others[0]!r} in {name} for the trainer. {MEDIA_ALONE}")
