"""What each rank changes in a stock vLLM-Omni pipeline for our requests, so that it samples as diffusers does."""

import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rollout.backends.diffusers.denoise import GroupInputs, Position, Trajectory
from rollout.backends.outputs import GroupLabel
from rollout.families import Denoisers, family_named
from rollout.result import storage
from rollout.result.indexing import Ticket
from rollout.sampling import noise
from rollout.sampling.precision import Precision

ORDER = "lorasync"  # the key, in a request's `extra_args`, of what `calls.py` asks for
EMBEDDINGS = tuple(
    side + name
    for side in ("", "negative_")
    for name in ("prompt_embeds", "prompt_embeds_mask", "pooled_prompt_embeds")
)


class Recording:
    """One request's samples, all of one prompt. Their latents stay here, in float32; the pipeline gets copies."""

    def __init__(self, order: Mapping[str, Any], pipeline: Any, given: Mapping[str, Any]) -> None:
        """Start the trajectory. `given` has the very tensors that the pipeline is about to give its denoiser."""
        spec = storage.decode_spec(json.loads(order["spec"]))
        # Our timesteps, rounded as the pipeline would, replace its own: its scheduler need not be the checkpoint's.
        timesteps = torch.cat([spec.schedule.at_step(step, 1) for step in range(len(spec.schedule.timesteps))])
        timesteps = timesteps.to(given["latents"].dtype).to(timesteps.dtype)
        self.timesteps = timesteps.to(given["timesteps"].device)
        schedule = dataclasses.replace(spec.schedule, timesteps=tuple(timesteps.tolist()))
        self._spec = dataclasses.replace(spec, schedule=schedule, precision=Precision.current(), wide_outputs=False)
        conditioning = {name: given[name][0] for name in EMBEDDINGS if given.get(name) is not None}
        self._conditioning = conditioning
        self._denoisers = Denoisers(pipeline, family_named(spec.family).denoisers, pipeline.device)
        self._index = 0
        group, members = order["group"], order["members"]
        shape = tuple(order["shape"])
        label = GroupLabel(Ticket("", ""), order["seed"], None, group, group + 1)
        starts = order["latents"]
        if starts is None:
            drawn = [0] if spec.shared_noise else members
            starts = noise.normal([label.noise(member) for member in drawn], noise.START, shape)
        inputs = GroupInputs(
            label,
            self._spec,
            shape,
            kind=None,
            conditioning=conditioning,
            given=dict(zip(members, starts, strict=False)),
            shared=Position(starts[0]) if spec.shared_noise else None,
            keep_predictions=order["keep_predictions"],
        )
        self._trajectory = Trajectory([inputs] * len(members), members, 0)
        self._trajectory.upload(self._denoisers)
        self._trajectory.keep_window()

    def like(self, theirs: Tensor) -> Tensor:
        """Return a copy of our latents, with the dtype and shape of the pipeline's."""
        return self._trajectory.latents.to(theirs.dtype, copy=True).view_as(theirs)

    def step(self, prediction: Tensor) -> None:
        """Take one step of our sampler, in the place of the scheduler's."""
        if self._spec.shared_noise and self._index <= self._spec.window[0]:
            prediction = prediction[:1].expand_as(prediction)  # equal rows can round differently
        self._trajectory.advance(self._index, prediction, self._denoisers)
        self._index += 1

    def attach(self, output: Any) -> None:
        """Put the results in the output's trajectory fields, which alone reach the caller whatever the pipeline."""
        if self._index < len(self._spec.schedule.timesteps):
            raise RuntimeError(f"the pipeline took {self._index} of its {len(self._spec.schedule.timesteps)} steps")
        results = _for_autograd(self._trajectory.results())
        output.trajectory_latents, output.trajectory_log_probs = results.pop("latents"), results.pop("log_probs")
        output.trajectory_timesteps = {
            "spec": json.dumps(storage.encode_spec(self._spec)),
            "tensors": results,
            "conditioning": _for_autograd(self._conditioning),
        }


class Overrides:
    """Wrappers around one pipeline object's methods. A request with no order goes through them untouched."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._order: Mapping[str, Any] | None = None  # of the request that is running
        self._recording: Recording | None = None
        wrappers: dict[str, Callable[..., Any]] = {
            "forward": self._forward,
            "diffuse": self._diffuse,
            "scheduler_step": self._scheduler_step,
            "prepare_encode": self._prepare_encode,
            "post_decode": self._post_decode,
            "_get_qwen_prompt_embeds": self._encode_qwen_prompt,
            "encode_image": self._encode_image,
        }
        for name, wrapper in wrappers.items():
            if hasattr(pipeline, name):
                setattr(pipeline, name, functools.partial(wrapper, getattr(pipeline, name)))

    @contextlib.contextmanager
    def _following(self, order: Mapping[str, Any] | None) -> Iterator[None]:
        self._order = order
        try:
            yield
        finally:
            self._order = self._recording = None

    def _forward(self, forward: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        orders = [order_in(parameters) for parameters in batch.sampling_params_list]
        if any(orders) and len(orders) > 1:  # its Qwen-Image then gives some samples another prompt's mask
            raise RuntimeError("vLLM-Omni merged a request of lorasync's with another; make them one at a time")
        with self._following(orders[0]):
            outputs = forward(batch, *args, **kwargs)
            if self._order and "spec" in self._order:
                assert self._recording, "the pipeline did not call its diffuse method"
                self._recording.attach(outputs[0])
            return outputs

    def _diffuse(self, diffuse: Any, *args: Any, **kwargs: Any) -> Any:
        order = self._order or {}
        if "spec" not in order and "scheduler" not in order:
            return diffuse(*args, **kwargs)
        given = inspect.signature(type(self._pipeline).diffuse).bind(None, *args, **kwargs).arguments
        del given["self"]
        if "scheduler" in order:
            return self._diffuse_with_unipc(diffuse, given, json.loads(order["scheduler"]))
        self._recording = recording = Recording(order, self._pipeline, given)
        return diffuse(**given | {"latents": recording.like(given["latents"]), "timesteps": recording.timesteps})

    def _diffuse_with_unipc(self, diffuse: Any, given: dict[str, Any], config: dict[str, Any]) -> Any:
        """Denoise with diffusers' UniPC. vLLM-Omni's has other noise levels, and none of the checkpoint's options."""
        from diffusers import UniPCMultistepScheduler

        theirs = self._pipeline.scheduler
        stock = UniPCMultistepScheduler.from_config(config)
        stock.set_timesteps(len(given["timesteps"]), device=given["timesteps"].device)
        stock.set_begin_index(0)
        self._pipeline.scheduler = stock
        try:
            return diffuse(**given | {"timesteps": stock.timesteps})
        finally:
            self._pipeline.scheduler = theirs

    def _encode_qwen_prompt(self, encode: Any, *args: Any, **kwargs: Any) -> Any:
        """Encode with no limit, so that a long prompt is cut later, as in diffusers, instead of being refused."""
        if self._order:
            kwargs["max_sequence_length"] = None
        return encode(*args, **kwargs)

    def _encode_image(self, encode: Any, resized: Any, *args: Any, **kwargs: Any) -> Any:
        """Give Wan's CLIP the original images, as diffusers does, and not those at the video's size."""
        return encode(self._order["images"] if self._order else resized, *args, **kwargs)

    def _prepare_encode(self, prepare_encode: Any, state: Any, **kwargs: Any) -> Any:
        """Start a recording in step mode. It is kept on the request's own scheduler, which lives as long as that."""
        order = order_in(state.sampling)
        with self._following(order):
            result = prepare_encode(state, **kwargs)
        if order and "spec" in order:
            state.scheduler.recording = recording = Recording(order, self._pipeline, vars(state))
            state.latents, state.timesteps = recording.like(state.latents), recording.timesteps
        elif order and state.sampling.latents is not None:  # which step mode would not read
            state.latents = state.sampling.latents.to(state.latents, copy=True)
        return result

    def _post_decode(self, post_decode: Any, state: Any, **kwargs: Any) -> Any:
        output = post_decode(state, **kwargs)
        recording = vars(state.scheduler).pop("recording", None)
        if recording:
            recording.attach(output)
        return output

    def _scheduler_step(
        self, step: Any, prediction: Tensor, timestep: Tensor, latents: Tensor, **kwargs: Any
    ) -> Tensor:
        recording = getattr(kwargs.get("per_request_scheduler"), "recording", self._recording)
        if recording is None:
            return step(prediction, timestep, latents, **kwargs)
        recording.step(prediction)
        return recording.like(latents)


@torch.inference_mode(False)
def _for_autograd(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return host copies that a loss can use. A user's lone rank runs in their process, in inference mode."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def order_in(parameters: Any) -> Mapping[str, Any] | None:
    """Return the order in a request's sampling parameters: what `calls.py` asks of the ranks, if anything."""
    return (parameters.extra_args or {}).get(ORDER)
