"""FLUX.2. Reference images join the latents as extra tokens, and the schedule's shift depends on the steps too."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollout.families import flux2_images
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Draw, Settings
from rollout.families.packed import PackedFamily
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_IMAGE_SPACING = 10  # between one image and the next, on the first axis of positions


class Flux2Family(PackedFamily):
    """`image` is optional: one image or a list of them, for all the prompts; or a list of lists, one for each."""

    options = ("sigmas", "image")
    request_settings = (*PackedFamily.request_settings, "text_encoder_out_layers")
    several_images = True
    solvers_choose_sigmas = True

    @abstractmethod
    def prompt_settings(self, pipeline: Any, request: Request) -> Settings:
        """`text_settings`, with the "guidance_scale" that the model takes as an input, and the "true_cfg_scale"."""

    def settings(self, pipeline: Any, request: Request) -> Settings:
        for group in range(request.groups if "image" in (request.inputs or {}) else 0):
            for image in self.prompt_images(request, group):
                pipeline.image_processor.check_image_input(image)
        return self.grid_settings(pipeline, request) | self.prompt_settings(pipeline, request)

    def default_size(self, pipeline: Any, request: Request) -> tuple[int, int]:
        if "image" in (request.inputs or {}) and not (request.height and request.width):
            return flux2_images.output_size(pipeline, request, self.images(request))
        return super().default_size(pipeline, request)

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        return pipeline.transformer.config.in_channels, *settings["grid"]

    def stock_noise(self, pipeline: Any, settings: Settings, draw: Draw) -> Tensor:
        return draw(self.latent_shape(pipeline, settings))

    def shift(self, pipeline: Any, tokens: int, steps: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        return compute_empirical_mu(tokens, steps)

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        return {"prompt_embeds": pipeline.encode_prompt(**arguments)[0]}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        if "image" in (request.inputs or {}):
            conditioning |= flux2_images.condition(self.prompt_images(request, group), cached)
        return conditioning

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        own = latents.flatten(2).transpose(1, 2).to(dtype)
        tokens, grids = self.with_images(own, conditioning, settings)
        positions = functional.pad(self.positions(grids), (0, 1))  # the fourth axis is the text's
        positions[:, 0] *= _IMAGE_SPACING
        shared = {
            "hidden_states": tokens,
            "timestep": denoisers.upload(timesteps.to(dtype) / 1000),
            "guidance": self.embedded_guidance(latents, settings),
            "img_ids": denoisers.upload(positions[None]),
        }

        def run(side: str) -> Tensor:
            embeds = conditioning[f"{side}prompt_embeds"].to(dtype)
            places = functional.pad(torch.arange(embeds.shape[1], device=embeds.device)[None, :, None], (3, 0))
            return denoisers("transformer", encoder_hidden_states=embeds, txt_ids=places, **shared)[:, : own.shape[1]]

        return self.guide(run, settings, settings["true_cfg_scale"]).transpose(1, 2).contiguous().view(latents.shape)

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return flux2_images.decode(pipeline, latents)
