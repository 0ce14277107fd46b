"""Stable Diffusion 1.5 and 2. Rewards see the decoded pixels: no safety checker is applied."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lora.validation import check_float
from rollout.families import ip_adapter, sizes
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class StableDiffusion(TextFamily):
    """Stable Diffusion's UNet, which makes both sides of guidance in one pass."""

    name = "stable-diffusion"
    pipelines: ClassVar[tuple[str, ...]] = ("StableDiffusionPipeline",)
    denoisers = ("unet",)
    encoding: ClassVar[dict[str, Any]] = {"clip_skip": None}
    options: ClassVar[tuple[str, ...]] = ("guidance_rescale", "timesteps", "sigmas", *ip_adapter.INPUTS)
    request_settings = (*TextFamily.request_settings, "timesteps")
    default_guidance = 7.5
    decodes_batches = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        factor, config = pipeline.vae_scale_factor, pipeline.unet.config
        height, width = sizes.pair(config.sample_size)
        scale = self.default_guidance if request.guidance_scale is None else request.guidance_scale
        guided = scale > 1 and config.time_cond_proj_dim is None  # a distilled model takes the scale as an input
        rescale = check_float("guidance_rescale", (request.inputs or {}).get("guidance_rescale", 0.0))
        sigmas = sizes.numbers(request, "sigmas")  # in the scheduler's own units, which it checks
        adapters = ip_adapter.count(pipeline.unet)
        ip_adapter.check_needed(adapters, ip_adapter.check(pipeline, request, adapters, halves=1 + guided))
        return (
            self.image_size(request, (height * factor, width * factor), factor)
            | self.text_settings(pipeline, request, guided, "guidance_scale above 1, on a model that is not distilled")
            | {"guidance_scale": scale, "guidance_rescale": max(rescale, 0.0) if guided else 0.0}
            | sizes.explicit_timesteps(request)
            | ({} if sigmas is None else {"sigmas": sigmas})
        )

    def embedding_widths(self, pipeline: Any) -> dict[str, int | None]:
        config = pipeline.unet.config
        width = config.encoder_hid_dim or config.cross_attention_dim
        return {"prompt_embeds": width if isinstance(width, int) else width[0]}

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        factor = pipeline.vae_scale_factor
        return pipeline.unet.config.in_channels, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        return Schedule.ddim(
            pipeline.scheduler, steps, timesteps=settings.get("timesteps"), sigmas=settings.get("sigmas")
        )

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        if arguments["clip_skip"] is not None:
            return {"prompt_embeds": _from_earlier_layer(pipeline, **arguments)}
        return {"prompt_embeds": pipeline.encode_prompt(arguments["prompt"], pipeline._execution_device, 1, False)[0]}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        texts = super().condition(pipeline, request, group, settings, cached)
        return texts | self.beside_text(pipeline, request, group, settings, cached)

    def beside_text(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        """Return the rest of a prompt's conditioning: any image prompt, and a distilled model's guidance scale."""
        conditioning = ip_adapter.with_halves(request, group, settings["guided"], cached)
        width = pipeline.unet.config.time_cond_proj_dim
        if width:
            scale = torch.tensor([settings["guidance_scale"] - 1])
            conditioning["timestep_cond"] = pipeline.get_guidance_scale_embedding(scale, embedding_dim=width)[0]
        return conditioning

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("unet")
        guided = settings["guided"]
        sides = {
            name: self.both_sides(conditioning, name, guided).to(dtype) for name in conditioning if NEGATIVE not in name
        }
        added: dict[str, Any] = {}
        if "time_ids" in sides:
            added |= {"text_embeds": sides["pooled_prompt_embeds"], "time_ids": sides["time_ids"]}
        images = [sides[name] for name in ip_adapter.names(sides)]
        if images:
            added["image_embeds"] = images
        halves = denoisers(
            "unet",
            torch.cat([latents.to(dtype)] * (1 + guided)),
            denoisers.upload(timesteps.repeat(1 + guided)),
            encoder_hidden_states=sides["prompt_embeds"],
            timestep_cond=sides.get("timestep_cond"),
            added_cond_kwargs=added or None,
        ).chunk(1 + guided)
        prediction = self.guide(lambda side: halves[0 if side else -1], settings, settings["guidance_scale"])
        rescale = settings["guidance_rescale"]
        if rescale:
            spread, wanted = (one.std(dim=(1, 2, 3), keepdim=True) for one in (prediction, halves[-1]))
            prediction = rescale * (prediction * (wanted / spread)) + (1 - rescale) * prediction
        return prediction

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, latents)


def _from_earlier_layer(pipeline: Any, prompt: str, clip_skip: int) -> Tensor:
    """Encode with `clip_skip`, on which the stock pipeline fails if transformers' CLIP has no `text_model`."""
    encoder, tokenizer = pipeline.text_encoder, pipeline.tokenizer
    text = pipeline.maybe_convert_prompt(prompt, tokenizer)
    tokens = tokenizer(text, padding="max_length", truncation=True, return_tensors="pt").to(pipeline._execution_device)
    mask = tokens.attention_mask if getattr(encoder.config, "use_attention_mask", False) else None
    states = encoder(tokens.input_ids, attention_mask=mask, output_hidden_states=True).hidden_states
    return getattr(encoder, "text_model", encoder).final_layer_norm(states[-(clip_skip + 1)])
