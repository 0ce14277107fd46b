"""Stable Diffusion 3 and 3.5."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.family import Settings
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class Sd3(TextFamily):
    name = "sd3"
    pipelines = ("StableDiffusion3Pipeline",)
    texts = ("prompt", "prompt_2", "prompt_3")
    embeddings = ("prompt_embeds", "pooled_prompt_embeds")
    encoding: ClassVar = {"max_sequence_length": 256, "clip_skip": None}
    options = ("sigmas", "mu")
    decodes_batches = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        factor = pipeline.vae_scale_factor
        token = factor * pipeline.transformer.config.patch_size
        size = self.image_size(request, pipeline.default_sample_size * factor, token)
        mu = (request.inputs or {}).get("mu")
        if pipeline.scheduler.config.get("use_dynamic_shifting"):
            tokens = size["height"] * size["width"] // token**2
            mu = self.resolution_shift(pipeline.scheduler, tokens) if mu is None else float(mu)
        elif mu is not None:
            raise ValueError("mu would be ignored: this scheduler has no dynamic shifting")
        return size | self.scale_guidance(pipeline, request, 7.0) | {"sigmas": self.explicit_sigmas(request), "mu": mu}

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        factor = pipeline.vae_scale_factor
        return pipeline.transformer.config.in_channels, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        return Schedule.flow(pipeline.scheduler, steps, sigmas=settings["sigmas"], mu=settings["mu"])

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        embeds, _, pooled, _ = pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype, guided = denoisers.dtype("transformer"), settings["guided"]
        prediction = denoisers(
            "transformer",
            hidden_states=torch.cat([latents.to(dtype)] * (1 + guided)),
            timestep=denoisers.upload(timesteps.repeat(1 + guided)),
            encoder_hidden_states=self.both_sides(conditioning, "prompt_embeds", guided).to(dtype),
            pooled_projections=self.both_sides(conditioning, "pooled_prompt_embeds", guided).to(dtype),
        )
        return self.guide(
            lambda side: prediction.chunk(1 + guided)[0 if side else -1], settings, settings["guidance_scale"]
        )

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, latents)
