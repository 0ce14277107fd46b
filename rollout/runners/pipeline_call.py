"""Any other diffusers pipeline, through its own `__call__`."""

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lora.names import denoisers_of
from rollout.families.family import Cached
from rollout.families.text import of_group
from rollout.policy import Policy
from rollout.request import Request
from rollout.result import Rollout
from rollout.runners import pixels
from rollout.runners.labels import GroupLabel
from rollout.runtime.batch import Control, Plan, Rows, Share, Work
from rollout.runtime.executor import Inputs, Prepared
from rollout.sampling.precision import Precision
from rollout.travel import map_nested

_COUNTS = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")
_OURS = (*_COUNTS, "generator", "output_type", "return_dict")


class _GroupCall(NamedTuple):
    label: GroupLabel
    arguments: dict[str, Any]


@dataclass(frozen=True)
class PipelineCall:
    """It encodes, denoises and decodes in one call, so a batch has one prompt."""

    pipeline: Any
    device: torch.device
    max_batch_size: int | None
    autocast: torch.dtype | None

    def prepare(self, request: Request, share: Share, control: Control, cached: Cached) -> Prepared:
        name = type(self.pipeline).__name__
        pixels.refuse_trajectory(request, f"{name} has no model family (see rollout.register_family), and")
        fields = {field: getattr(request, field) for field in ("guidance_scale", "height", "width")}
        given = {"prompt": request.prompts, "num_inference_steps": request.steps, **fields, **(request.inputs or {})}
        given = {key: value for key, value in given.items() if value is not None}
        if unknown := [key for key in given if key not in self._accepted() or key in _OURS]:
            raise ValueError(f"{unknown[0]} would be ignored: {name} does not take it from a request")
        inputs = {}
        for group in share.members(request.group_size):
            arguments = {key: _for_group(key, value, group) for key, value in given.items()}
            inputs[share.ticket.call, group] = _GroupCall(GroupLabel.of(request, share.ticket, group), arguments)
        kinds = {group: group for _, group in inputs}
        return Prepared(Plan(kinds, self.max_batch_size if self._count() else 1), inputs)

    def run(self, work: Work, inputs: Inputs, control: Control, policy: Policy) -> list[Rollout | None]:
        with contextlib.ExitStack() as stack:
            for denoiser in denoisers_of(self.pipeline).values():
                stack.enter_context(denoiser.register_forward_pre_hook(lambda *_: control.check(), prepend=True))
            stack.enter_context(Precision.current(self.autocast).autocasting(self.device))
            return [self._call(rows, inputs[rows.call, rows.identities()[0][0]], policy) for rows in work.rows]

    def _call(self, rows: Rows, group: _GroupCall, policy: Policy) -> Rollout:
        arguments = map_nested(self._on_device, dict(group.arguments))
        if "latents" in arguments:
            arguments["latents"] = arguments["latents"][list(rows.samples)]
        if count := self._count():
            arguments[count] = len(rows.samples)
        generators = pixels.generators(group.label, rows)
        generator = generators if len(generators) > 1 else generators[0]
        output = self.pipeline(**arguments, generator=generator, output_type="np")
        return pixels.rollout_of(
            output.frames if hasattr(output, "frames") else output.images, group.label, rows, policy
        )

    def _on_device(self, value: Any) -> Any:
        """A request's tensors travel on the host. Lists of numbers, such as sigmas, stay there."""
        return value.to(self.device) if isinstance(value, torch.Tensor) and value.dim() > 1 else value

    def _accepted(self) -> Any:
        return inspect.signature(self.pipeline.__call__).parameters

    def _count(self) -> str | None:
        """The argument that says how many to make."""
        return next((key for key in _COUNTS if key in self._accepted()), None)


def _for_group(key: str, value: Any, group: int) -> Any:
    if "prompt" not in key or not isinstance(value, torch.Tensor | list | tuple):
        return value
    return of_group(value, group)[None] if isinstance(value, torch.Tensor) else of_group(value, group)
