"""Any other diffusers pipeline, through its own `__call__`."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from rollout.families.text import of_group
from rollout.request import Request
from rollout.runners import pixels as media
from rollout.sampling.batches import batches

_COUNTS = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")


def run(pipeline: Any, request: Request, samples: range, most: int | None) -> Iterator[tuple[list[int], torch.Tensor]]:
    name = type(pipeline).__name__
    media.refuse_trajectory(request, f"{name} has no model family (see rollout.register_family), and")
    accepted = inspect.signature(pipeline.__call__).parameters
    fields = {field: getattr(request, field) for field in ("guidance_scale", "height", "width")}
    given = {"prompt": request.prompts, "num_inference_steps": request.steps, **fields, **(request.inputs or {})}
    given = {key: value for key, value in given.items() if value is not None}
    if unknown := [
        key for key in given if key not in accepted or key in (*_COUNTS, "generator", "output_type", "return_dict")
    ]:
        raise ValueError(f"{unknown[0]} would be ignored: {name} does not take it from a request")
    count = next((key for key in _COUNTS if key in accepted), None)
    for batch in batches(samples, most if count else 1, lambda sample: sample // request.group_size):
        arguments = {key: _for_group(key, value, batch[0] // request.group_size) for key, value in given.items()}
        if "latents" in arguments:
            arguments["latents"] = arguments["latents"][batch]
        if count:
            arguments[count] = len(batch)
        generators = [torch.Generator().manual_seed(media.torch_seed(request, sample)) for sample in batch]
        output = pipeline(**arguments, generator=generators if len(batch) > 1 else generators[0], output_type="np")
        yield batch, media.as_bytes(output.frames if hasattr(output, "frames") else output.images)


def _for_group(key: str, value: Any, group: int) -> Any:
    if "prompt" not in key or not isinstance(value, torch.Tensor | list | tuple):
        return value
    return of_group(value, group)[None] if isinstance(value, torch.Tensor) else of_group(value, group)
