"""The interface between the one sampling loop and a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.inputs import FIELDS, NOISE, UNUSED, check
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

Settings = dict[str, Any]
Cached = Callable[..., Conditioning]
Draw = Callable[[Sequence[int]], Tensor]  # from one sample's shape to noise for all the samples


class Family(ABC):
    """`predict` and `collate` also run on the trainer, which has only the denoisers."""

    name: ClassVar[str]  # stored in rollouts
    pipelines: ClassVar[tuple[str, ...]]  # class names
    denoisers: ClassVar[tuple[str, ...]] = ("transformer",)
    inputs: ClassVar[
        tuple[str, ...]
    ] = ()  # the names that `Request.inputs` may have, besides "latents" and "generator"
    unused: ClassVar[tuple[str, ...]] = ()  # stock arguments that change none of its samples
    refused: ClassVar[dict[str, str]] = {}  # stock arguments that it cannot follow unless they are off, and why
    # Settings that `predict` never reads. Samples that differ only in these can be replayed as one batch.
    request_settings: ClassVar[tuple[str, ...]] = ()
    # Whether `decode` takes several samples. Their size is read from the settings `height`, `width` and `num_frames`.
    decodes_batches: ClassVar[bool] = False
    noise_dtype: ClassVar[torch.dtype | None] = None  # in which the stock pipeline draws; by default the denoiser's

    def prepare(self, pipeline: Any) -> None:  # noqa: B027
        """Adjust the pipeline once, before its weights are frozen."""

    def inputs_of(self, pipeline: Any) -> tuple[str, ...]:
        """The `inputs` that it follows on this pipeline."""
        return self.inputs

    def check_inputs(self, pipeline: Any, request: Request) -> None:
        """Refuse an input that is unknown, or that would change the stock pipeline's result and not the family's."""
        taken = (*self.inputs_of(pipeline), *NOISE, *self.unused)
        check(request, self.name, taken, self.refused)

    @abstractmethod
    def settings(self, pipeline: Any, request: Request) -> Settings:
        """Check the request, and return what holds for all its samples, as JSON values."""

    @abstractmethod
    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        """Of one sample."""

    @abstractmethod
    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        """The noise levels and timesteps of that many steps."""

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        """One prompt's tensors, without a batch dimension. Those whose names start with "host_" stay on the host.

        `cached(function, **arguments)` is `function(pipeline, **arguments)`, remembered and moved to the host.
        """
        return {}

    @abstractmethod
    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        """The guided prediction. `latents` is float32 on the device; `timesteps`, one a sample, is on the host."""

    def final_latents(self, latents: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        """What is kept and decoded of one sample, from its latents after the last step. On the host, with no batch."""
        return latents

    @abstractmethod
    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        """Pixels from −1 to 1, as [B, C, H, W] or [B, C, T, H, W]."""

    def decode_audio(self, pipeline: Any, latents: Tensor, settings: Settings) -> tuple[Tensor, int] | None:
        """For a model with sound: waveforms, as [B, channels, samples], and their samples a second."""
        return None

    def given_latents(self, pipeline: Any, request: Request, settings: Settings) -> Tensor | None:
        """The request's own starting latents, if it has any, with rows of `latent_shape`."""
        return (request.inputs or {}).get("latents")

    def stock_noise(self, pipeline: Any, settings: Settings, draw: Draw) -> Tensor:
        """Draw the starting latents from a request's generator, in the layout and order of the stock pipeline."""
        return draw(self.latent_shape(pipeline, settings))

    def stock_arguments(self, pipeline: Any, request: Request, group: int, latents: Tensor) -> dict[str, Any]:
        """For `check_family`: the stock pipeline's call for one sample of that prompt, from `latents`, [1, ...]."""
        fields = {
            "prompt": request.prompts and request.prompts[group],
            "num_inference_steps": request.steps,
            "guidance_scale": request.guidance_scale,
            "height": request.height,
            "width": request.width,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        others = (*FIELDS, *NOISE, *UNUSED)
        inputs = {name: value for name, value in (request.inputs or {}).items() if name not in others}
        return {**given, **inputs, "latents": latents}

    def takes_tail(self, settings: Settings) -> bool:
        """False for a model that is told where each step ends, so that none can be skipped."""
        return True

    def with_guidance(self, settings: Settings, guidance: str) -> Settings:
        """Settings with which `predict` has the unconditional branch "detached" from the gradient, or "off"."""
        raise ValueError(f"the family {self.name!r} cannot do guidance={guidance!r}; it needs a `with_guidance` method")

    def batch_key(self, conditioning: Conditioning) -> object:
        """Samples share a batch only where this is equal."""
        return [tensor.tolist() if name.startswith("host_") else tensor.shape for name, tensor in conditioning.items()]

    def collate(self, conditionings: Sequence[Conditioning]) -> Conditioning:
        """Several samples' conditioning as one batch. They have the same `batch_key`."""
        return {name: torch.stack([one[name] for one in conditionings]) for name in conditionings[0]}
