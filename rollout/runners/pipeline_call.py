"""Any other diffusers pipeline, through its own `__call__`."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lora.names import components_of, denoisers_of
from rollout.families.family import Cached
from rollout.policy import Policy
from rollout.request import Request
from rollout.result import Rollout
from rollout.runners import call_checks, pixels, sound, step_caches
from rollout.runners.call_inputs import Prompt
from rollout.runners.labels import GroupLabel
from rollout.runtime.batch import Control, Plan, Rows, Share, Work
from rollout.runtime.executor import Inputs, Prepared
from rollout.sampling.precision import Precision
from rollout.travel import map_nested

_COUNTS = ("num_images_per_prompt", "num_videos_per_prompt", "batch_size")
_OURS = (*_COUNTS, "generator", "output_type", "return_dict")
_OTHER_NOISE = ("audio_latents", "prior_latents")


class _GroupCall(NamedTuple):
    label: GroupLabel
    arguments: dict[str, Any]
    by_sample: dict[str, Any]  # arguments with a row for each of the request's samples
    size: tuple[int | None, int | None]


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
        given = self._given(request)
        with_defaults = call_checks.defaults(self.pipeline) | given
        by_sample = _noise(given, request.size)
        if request.groups == 1 and request.size > 1:  # a batch of images is then one for each sample, as in stock
            lone = Prompt(self.pipeline, with_defaults, 0, 1)
            by_sample |= {
                key: one for key, one in given.items() if lone.is_batch(key, one) and len(one) == request.size
            }
        inputs = {}
        for group in share.members(request.group_size):
            prompt = Prompt(self.pipeline, with_defaults, group, request.groups)
            arguments = {key: prompt.part(key, value) for key, value in given.items() if key not in by_sample}
            arguments = {key: value for key, value in arguments.items() if value is not None}
            call_checks.before(self.pipeline, request, arguments, adapted=bool(share.stack.entries))
            label = GroupLabel.of(request, share.ticket, group)
            inputs[share.ticket.call, group] = _GroupCall(label, arguments, by_sample, (request.height, request.width))
        kinds = {group: group for _, group in inputs}
        return Prepared(Plan(kinds, self.max_batch_size if self._count() else 1), inputs)

    def run(self, work: Work, inputs: Inputs, control: Control, policy: Policy) -> list[Rollout | None]:
        with contextlib.ExitStack() as stack:
            for denoiser in denoisers_of(self.pipeline).values():
                stack.enter_context(denoiser.register_forward_pre_hook(lambda *_: control.check(), prepend=True))
            stack.enter_context(Precision.current(self.autocast).autocasting(self.device))
            return [self._call(rows, inputs[rows.call, rows.identities()[0][0]], policy) for rows in work.rows]

    def _given(self, request: Request) -> dict[str, Any]:
        """The request, by the pipeline's argument names."""
        fields = {field: getattr(request, field) for field in ("guidance_scale", "height", "width")}
        fields |= {"prompt": request.prompts, "num_inference_steps": request.steps}
        given = {key: value for key, value in fields.items() if value is not None}
        for key, value in (request.inputs or {}).items():
            if key in given and not _same(value, given[key]):
                raise ValueError(f"{key} in inputs would override the request's own; give it once, as a field")
            given[key] = value
        accepted = call_checks.defaults(self.pipeline)
        if unknown := [key for key in given if key not in accepted or key in _OURS]:
            name = type(self.pipeline).__name__
            raise ValueError(f"{unknown[0]} would be ignored: {name} does not take it from a request")
        return given

    def _call(self, rows: Rows, group: _GroupCall, policy: Policy) -> Rollout:
        own = {key: _picked(value, list(rows.samples)) for key, value in group.by_sample.items()}
        arguments = map_nested(self._on_device, group.arguments | own)
        if count := self._count():
            arguments[count] = len(rows.samples)
        output = self._seeded(arguments, pixels.generators(group.label, rows))
        audio = sound.of_output(output, len(rows.samples))
        rate = None if audio is None else sound.rate(self.pipeline)
        for scale in call_checks.attention_scales(arguments).values():
            policy = replace(policy, loaded=tuple(one._replace(scale=one.scale * scale) for one in policy.loaded))
        made = pixels.rollout_of(_pictures(output), group.label, rows, policy, audio=audio, audio_rate=rate)
        call_checks.after(self.pipeline, arguments, group.size, made.media.shape)
        return made

    def _seeded(self, arguments: dict[str, Any], generators: list[torch.Generator]) -> Any:
        """The pipeline's output. One that takes `generator` only through `**kwargs` has to show that it used it."""
        unused = generators[0].get_state()
        generator = generators if len(generators) > 1 else generators[0]
        with step_caches.emptied(components_of(self.pipeline)):
            output = self.pipeline(**arguments, generator=generator, output_type="np")
        in_doubt = "generator" not in call_checks.defaults(self.pipeline) and "latents" not in arguments
        if in_doubt and generators[0].get_state().equal(unused):
            name = type(self.pipeline).__name__
            raise ValueError(f"seed would be ignored: {name} has to take a `generator`, and draw its noise from it")
        return output

    def _on_device(self, value: Any) -> Any:
        """A request's tensors travel on the host. Lists of numbers, such as sigmas, stay there."""
        return value.to(self.device) if isinstance(value, torch.Tensor) and value.dim() > 1 else value

    def _count(self) -> str | None:
        """The argument that says how many to make."""
        accepted = call_checks.defaults(self.pipeline)
        return next((key for key in _COUNTS if key in accepted), None)


def _picked(value: Any, rows: list[int]) -> Any:
    return [value[row] for row in rows] if isinstance(value, list | tuple) else value[rows]


def _pictures(output: Any) -> Any:
    if hasattr(output, "audios"):  # sound alone
        return np.zeros((len(output.audios), 0, 0, 3), np.uint8)
    return output.frames if hasattr(output, "frames") else output.images


def _noise(given: dict[str, Any], samples: int) -> dict[str, Any]:
    """The arguments that have a row for each sample. `latents` must; the others may go by prompt instead."""
    noise = {}
    for key in ("latents", *_OTHER_NOISE):
        shape = tuple(getattr(given.get(key), "shape", ()))
        if shape[:1] == (samples,):
            noise[key] = given[key]
        elif key == "latents" and key in given:
            raise ValueError(f"latents must be a tensor with a row for each of the {samples} samples, not {shape}")
    return noise


def _same(value: Any, field: Any) -> bool:
    return isinstance(value, int | float) and value == field
