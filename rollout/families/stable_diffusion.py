"""Stable Diffusion 1.5 and 2. Rewards see the decoded pixels: no safety checker is applied."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.sizes import pair
from rollout.families.text import TextFamily
from rollout.request import Request, check_float
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class StableDiffusion(TextFamily):
    name = "stable-diffusion"
    pipelines: ClassVar[tuple[str, ...]] = ("StableDiffusionPipeline",)
    denoisers = ("unet",)
    encoding: ClassVar[dict[str, Any]] = {"clip_skip": None}
    options: ClassVar[tuple[str, ...]] = ("guidance_rescale",)
    default_guidance = 7.5
    decodes_batches = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        factor, config = pipeline.vae_scale_factor, pipeline.unet.config
        height, width = pair(config.sample_size)
        scale = self.default_guidance if request.guidance_scale is None else request.guidance_scale
        guided = scale > 1 and config.time_cond_proj_dim is None  # a distilled model takes the scale as an input
        rescale = check_float("guidance_rescale", (request.inputs or {}).get("guidance_rescale", 0.0))
        if rescale and not guided:
            raise ValueError("guidance_rescale would be ignored: it needs classifier-free guidance")
        return (
            self.image_size(request, (height * factor, width * factor), factor)
            | self.text_settings(pipeline, request, guided, "guidance_scale above 1, on a model that is not distilled")
            | {"guidance_scale": scale, "guidance_rescale": rescale}
        )

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        factor = pipeline.vae_scale_factor
        return pipeline.unet.config.in_channels, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        return Schedule.ddim(pipeline.scheduler, steps)

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        options = {
            "device": pipeline._execution_device,
            "num_images_per_prompt": 1,
            "do_classifier_free_guidance": False,
        }
        return dict(zip(self.embeddings, pipeline.encode_prompt(**arguments, **options)[::2], strict=True))

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        if width := pipeline.unet.config.time_cond_proj_dim:
            scale = torch.tensor([settings["guidance_scale"] - 1])
            conditioning["timestep_cond"] = pipeline.get_guidance_scale_embedding(scale, embedding_dim=width)[0]
        return conditioning

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype, guided = denoisers.dtype("unet"), settings["guided"]
        sides = {
            name: self.both_sides(conditioning, name, guided).to(dtype) for name in conditioning if NEGATIVE not in name
        }
        added = (
            {"text_embeds": sides["pooled_prompt_embeds"], "time_ids": sides["time_ids"]}
            if "time_ids" in sides
            else None
        )
        halves = denoisers(
            "unet",
            torch.cat([latents.to(dtype)] * (1 + guided)),
            denoisers.upload(timesteps.repeat(1 + guided)),
            encoder_hidden_states=sides["prompt_embeds"],
            timestep_cond=sides.get("timestep_cond"),
            added_cond_kwargs=added,
        ).chunk(1 + guided)
        prediction = self.guide(lambda side: halves[0 if side else -1], settings, settings["guidance_scale"])
        if rescale := settings["guidance_rescale"]:
            spread, wanted = (one.std(dim=(1, 2, 3), keepdim=True) for one in (prediction, halves[-1]))
            prediction = rescale * (prediction * (wanted / spread)) + (1 - rescale) * prediction
        return prediction

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, latents)
