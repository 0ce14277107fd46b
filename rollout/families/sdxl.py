"""Stable Diffusion XL, which is also told the picture's geometry. Rewards see the pixels with no watermark."""

from typing import Any

import torch
from torch import Tensor

from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.stable_diffusion import StableDiffusion
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_GEOMETRY = ("original_size", "crops_coords_top_left", "target_size")


class StableDiffusionXl(StableDiffusion):
    name = "sdxl"
    pipelines = ("StableDiffusionXLPipeline",)
    texts = ("prompt", "prompt_2")
    embeddings = ("prompt_embeds", "pooled_prompt_embeds")
    options = (*StableDiffusion.options, *_GEOMETRY)
    default_guidance = 5.0

    def prepare(self, pipeline: Any) -> None:
        if pipeline.vae.dtype == torch.float16 and pipeline.vae.config.force_upcast:
            pipeline.vae.float()  # it overflows in float16

    def can_encode(self, pipeline: Any, side: str, inputs: dict[str, Any]) -> bool:
        return bool(side and _zero_negative(pipeline, inputs)) or super().can_encode(pipeline, side, inputs)

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        inputs = dict(request.inputs or {})
        zeros = settings["guided"] and _zero_negative(pipeline, inputs)
        conditioning = super().condition(
            pipeline, request, group, settings | ({"guided": False} if zeros else {}), cached
        )
        if zeros:
            conditioning |= {NEGATIVE + name: torch.zeros_like(conditioning[name]) for name in self.embeddings}
        size = settings["height"], settings["width"]
        geometry = [inputs.get(name, default) for name, default in zip(_GEOMETRY, (size, (0, 0), size), strict=True)]
        conditioning["time_ids"] = conditioning["negative_time_ids"] = torch.tensor(
            geometry, dtype=torch.float32
        ).flatten()
        return conditioning

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        if pipeline.vae.config.get("latents_mean") is not None:
            return self.decode_per_channel(pipeline.vae, latents, pipeline.vae.config.scaling_factor)
        return super().decode(pipeline, latents, settings)


def _zero_negative(pipeline: Any, inputs: dict[str, Any]) -> bool:
    return pipeline.config.force_zeros_for_empty_prompt and not any(name.startswith(NEGATIVE) for name in inputs)
