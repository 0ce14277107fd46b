"""The interface between the one sampling loop and a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.inputs import FIELDS, NOISE, UNUSED, check_inputs
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

Settings = dict[str, Any]
Cached = Callable[..., Conditioning]
Draw = Callable[[Sequence[int]], Tensor]  # from one sample's shape to noise for all the samples


class Family(ABC):
    """How the sampling loop calls one kind of model. Subclass it, and give an instance to `register_family`.

    `predict` and `collate` also run on the trainer, which has only the denoisers. The methods share these arguments:

    - `pipeline` is the diffusers pipeline, and `request` the `Request` that is being served.
    - `group` is the index of one of the request's prompts.
    - `settings` is what the method `settings` returned for the request.
    - `conditioning` is what `condition` returned for a prompt. In `predict` it is a batch, from `collate`.
    """

    name: ClassVar[str]  # stored in rollouts
    pipelines: ClassVar[tuple[str, ...]]  # class names
    denoisers: ClassVar[tuple[str, ...]] = ("transformer",)
    inputs: ClassVar[tuple[str, ...]] = ()  # the names that `Request.inputs` may have, besides latents and generator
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
        """Return the `inputs` that the family follows on this pipeline."""
        return self.inputs

    def check_inputs(self, pipeline: Any, request: Request) -> None:
        """Refuse an input that is unknown, or that would change the stock pipeline's result and not the family's."""
        taken = (*self.inputs_of(pipeline), *NOISE, *self.unused)
        check_inputs(request, self.name, taken, self.refused)

    @abstractmethod
    def settings(self, pipeline: Any, request: Request) -> Settings:
        """Check the request, and return what holds for all its samples, as JSON values."""

    @abstractmethod
    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        """Return the shape of one sample's latents."""

    @abstractmethod
    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        """Return the noise levels and timesteps for that many `steps`."""

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        """Return one prompt's tensors, without a batch dimension. Names that start with "host_" stay on the host.

        `cached(function, **arguments)` is `function(pipeline, **arguments)`, remembered and moved to the host.
        """
        return {}

    @abstractmethod
    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        """Return the guided prediction of `denoisers` for a batch.

        `latents` is float32 on the device. `timesteps` has one entry for each sample, and is on the host.
        """

    def final_latents(self, latents: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        """Return what is kept and decoded of one sample's last `latents`, which are on the host with no batch."""
        return latents

    @abstractmethod
    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        """Decode a batch of `latents` to pixels from −1 to 1, as [B, C, H, W] or [B, C, T, H, W]."""

    def decode_audio(self, pipeline: Any, latents: Tensor, settings: Settings) -> tuple[Tensor, int] | None:
        """Decode `latents` to waveforms, [B, channels, samples], and their sample rate. A silent model gives None."""
        return None

    def given_latents(self, pipeline: Any, request: Request, settings: Settings) -> Tensor | None:
        """Return the request's own starting latents, if it has any, with rows of `latent_shape`."""
        return (request.inputs or {}).get("latents")

    def stock_noise(self, pipeline: Any, settings: Settings, draw: Draw) -> Tensor:
        """Draw the starting latents from a request's generator, in the layout and order of the stock pipeline.

        `draw(shape)` takes one sample's shape, and returns noise for all the samples.
        """
        return draw(self.latent_shape(pipeline, settings))

    def stock_arguments(self, pipeline: Any, request: Request, group: int, latents: Tensor) -> dict[str, Any]:
        """Return the stock call's arguments for one sample, from `latents`, [1, ...]. `check_family` uses them."""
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
        """Return whether `tail_steps` may skip steps. It may not for a model that is told where each step ends."""
        return True

    def with_guidance(self, settings: Settings, guidance: str) -> Settings:
        """Return settings for `guidance`, which has the unconditional branch "detached" from the gradient, or "off"."""
        raise ValueError(f"the family {self.name!r} cannot do guidance={guidance!r}; it needs a `with_guidance` method")

    def batch_key(self, conditioning: Conditioning) -> object:
        """Return a value that must be equal for samples to share a batch."""
        return [tensor.tolist() if name.startswith("host_") else tensor.shape for name, tensor in conditioning.items()]

    def collate(self, conditionings: Sequence[Conditioning]) -> Conditioning:
        """Join the `conditionings` of several samples, which have the same `batch_key`, into one batch."""
        return {name: torch.stack([one[name] for one in conditionings]) for name in conditionings[0]}
