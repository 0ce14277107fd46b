"""Wan image to video. The image joins the latents as further channels, or in 2.2 5B stands in for their first frame."""

from typing import Any

import torch
from torch import Tensor

from rollout.families import wan_images
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.wan import Wan
from rollout.request import Request
from rollout.sampling.spec import Conditioning


class WanImageToVideo(Wan):
    """`image` and `last_image` are each one for all the prompts, or a list with one for each."""

    name = "wan-image-to-video"
    pipelines = ("WanImageToVideoPipeline",)
    options = ("num_frames", "guidance_scale_2", "image", "last_image", "image_embeds")

    def settings(self, pipeline: Any, request: Request) -> Settings:
        settings = super().settings(pipeline, request)
        wan_images.check(pipeline, request, settings)
        return settings

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        return pipeline.vae.config.z_dim, *super().latent_shape(pipeline, settings)[1:]

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        try:
            return super().encode(pipeline, **arguments)
        except NameError as error:  # diffusers imports it only if it is there, and then uses it regardless
            if error.name != "ftfy":
                raise
            raise ImportError("Wan image to video cleans its prompts with ftfy; run `pip install ftfy`") from None

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        texts = super().condition(pipeline, request, group, settings, cached)
        return texts | wan_images.condition(pipeline, request, group, settings, cached)

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        image = conditioning["image_latents"]
        if not settings["timestep_patch"]:
            return super().predict(denoisers, torch.cat([latents, image], dim=1), timesteps, conditioning, settings)
        velocity = super().predict(denoisers, _with_first_frame(image, latents), timesteps, conditioning, settings)
        # Nothing reads the latents' own first frame, so its steps must give the policy no ratio and no gradient.
        return _with_first_frame(torch.zeros_like(image), velocity)

    def token_timesteps(self, timesteps: Tensor, latents: Tensor, settings: Settings) -> Tensor:
        by_frame = super().token_timesteps(timesteps, latents, settings).unflatten(1, (latents.shape[2], -1)).clone()
        by_frame[:, 0] = 0  # the image has no noise
        return by_frame.flatten(1)

    def final_latents(self, latents: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        return _with_first_frame(conditioning["image_latents"], latents) if settings["timestep_patch"] else latents


def _with_first_frame(frame: Tensor, video: Tensor) -> Tensor:
    return torch.cat([frame, video[..., 1:, :, :]], dim=-3)
