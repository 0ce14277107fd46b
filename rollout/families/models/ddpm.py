"""Unconditional pixel-space models."""

import dataclasses
from typing import Any, ClassVar

from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.family import Family, Settings
from rollout.families.sizes import image_size, pair
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class Ddpm(Family):
    """An unconditional UNet that denoises pixels."""

    name = "ddpm"
    pipelines = ("DDPMPipeline", "DDIMPipeline")
    denoisers = ("unet",)
    refused: ClassVar = {"use_clipped_model_output": "a step's direction comes from the model's own prediction"}

    def settings(self, pipeline: Any, request: Request) -> Settings:
        for name in ("prompts", "guidance_scale"):
            if getattr(request, name) is not None:
                raise ValueError(
                    f"{name} would be ignored: this model is unconditional. group_size sets how many samples"
                )
        config = pipeline.unet.config
        return image_size(request, config.sample_size, 2 ** (len(config.block_out_channels) - 1))

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        return pipeline.unet.config.in_channels, settings["height"], settings["width"]

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        # Its stock pipelines do not apply `init_noise_sigma`.
        return dataclasses.replace(Schedule.ddim(pipeline.scheduler, steps), start_scale=1.0)

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        prediction = denoisers("unet", latents.to(denoisers.dtype("unet")), denoisers.upload(timesteps))
        return prediction[:, : latents.shape[1]]  # without any learned variance

    def stock_arguments(self, pipeline: Any, request: Request, group: int, latents: Tensor) -> dict[str, Any]:
        size = pair(pipeline.unet.config.sample_size)
        if latents.shape[2:] != size:
            raise ValueError(f"{type(pipeline).__name__} makes only {size}; check it with no height or width")
        return {"num_inference_steps": request.steps}

    def with_guidance(self, settings: Settings, guidance: str) -> Settings:
        return settings  # there is only the one branch

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return latents
