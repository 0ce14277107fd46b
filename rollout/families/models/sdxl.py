"""Stable Diffusion XL, which is also told the picture's geometry. Rewards see the pixels with no watermark."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from lora.validation import check_float
from rollout.families import sizes
from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.models.stable_diffusion import StableDiffusion
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

_GEOMETRY = ("original_size", "crops_coords_top_left", "target_size")


class StableDiffusionXl(StableDiffusion):
    """SDXL, which adds a second encoder, the picture's geometry and `denoising_end` to Stable Diffusion."""

    name = "sdxl"
    pipelines = ("StableDiffusionXLPipeline",)
    texts = ("prompt", "prompt_2")
    embeddings = ("prompt_embeds", "pooled_prompt_embeds")
    options = (*StableDiffusion.options, *_GEOMETRY, *(NEGATIVE + name for name in _GEOMETRY), "denoising_end")
    request_settings = (*StableDiffusion.request_settings, "steps_taken", "final_scale")
    default_guidance = 5.0

    def prepare(self, pipeline: Any) -> None:
        if pipeline.vae.dtype == torch.float16 and pipeline.vae.config.force_upcast:
            pipeline.vae.float()  # it overflows in float16

    def settings(self, pipeline: Any, request: Request) -> Settings:
        settings = super().settings(pipeline, request)
        for side in ("", NEGATIVE):
            _time_ids(request, settings, side)
        end = check_float("denoising_end", (request.inputs or {}).get("denoising_end", 1.0))
        if 0 < end < 1:
            settings |= _early_end(pipeline.scheduler, self.schedule(pipeline, request.steps, settings), end)
        return settings

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        full = super().schedule(pipeline, steps, settings)
        taken = settings.get("steps_taken", steps)
        return dataclasses.replace(
            full, timesteps=full.timesteps[:taken], sigmas=full.sigmas[: taken + 1], alphas=full.alphas[:taken]
        )

    def final_latents(self, latents: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        return latents * settings.get("final_scale", 1.0)

    def embedding_widths(self, pipeline: Any) -> dict[str, int | None]:
        config = pipeline.unet.config
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        return super().embedding_widths(pipeline) | {"pooled_prompt_embeds": pooled}

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        embeds, _, pooled, _ = pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def can_encode(self, pipeline: Any, side: str, inputs: dict[str, Any]) -> bool:
        return bool(side and _zero_negative(pipeline, inputs)) or super().can_encode(pipeline, side, inputs)

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        inputs = dict(request.inputs or {})
        if settings["guided"] and _zero_negative(pipeline, inputs):
            conditioning = self.side("", request, group, settings, cached)
            conditioning |= {NEGATIVE + name: torch.zeros_like(conditioning[name]) for name in self.embeddings}
            conditioning |= self.beside_text(pipeline, request, group, settings, cached)
        else:
            conditioning = super().condition(pipeline, request, group, settings, cached)
        conditioning["time_ids"] = conditioning["negative_time_ids"] = _time_ids(request, settings, "")
        if inputs.keys() >= {"negative_original_size", "negative_target_size"}:  # stock reads neither alone
            conditioning["negative_time_ids"] = _time_ids(request, settings, NEGATIVE)
        return conditioning

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        if pipeline.vae.config.get("latents_mean") is not None:
            return self.decode_per_channel(pipeline.vae, latents, pipeline.vae.config.scaling_factor)
        return super().decode(pipeline, latents, settings)


def _early_end(scheduler: Any, full: Schedule, end: float) -> Settings:
    """Return the settings for `denoising_end`, after which the final latents are in the units that a refiner takes."""
    cutoff = round(full.train_steps - end * full.train_steps)
    taken = sum(timestep >= cutoff for timestep in full.timesteps)
    if not taken:
        raise ValueError(f"denoising_end={end} leaves no step: the first timestep is below {cutoff}")
    if scheduler.init_noise_sigma == 1:
        return {"steps_taken": taken}
    # Euler and its like hold x₀ + σ·ε, where we hold what the denoiser sees.
    return {"steps_taken": taken, "final_scale": full.alphas[taken - 1][1] ** -0.5}


def _zero_negative(pipeline: Any, inputs: dict[str, Any]) -> bool:
    """Return whether the negative embeddings are zeros, as the stock pipeline may have them when none is given."""
    given = "negative_prompt" in inputs or "negative_prompt_embeds" in inputs
    return pipeline.config.force_zeros_for_empty_prompt and not given


def _time_ids(request: Request, settings: Settings, side: str) -> Tensor:
    size = [settings["height"], settings["width"]]
    geometry = []
    for name, default in zip(_GEOMETRY, (size, [0, 0], size), strict=True):
        pair = sizes.numbers(request, side + name) or default
        if len(pair) != 2:
            raise ValueError(f"{side}{name} must be two numbers, not {pair}")
        geometry += pair
    return torch.tensor(geometry, dtype=torch.float32)
