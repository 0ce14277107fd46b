"""HunyuanVideo 1.5, text to video. It has a second encoder for quoted text, and is guided by `pipeline.guider`."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollout.families import guider
from rollout.families.denoisers import Denoisers
from rollout.families.family import Settings
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

# In the order that `encode_prompt` gives them, with the transformer's name for each.
_EMBEDDINGS = {
    "prompt_embeds": "encoder_hidden_states",
    "prompt_embeds_mask": "encoder_attention_mask",
    "prompt_embeds_2": "encoder_hidden_states_2",
    "prompt_embeds_mask_2": "encoder_attention_mask_2",
}


class HunyuanVideo15(TextFamily):
    name = "hunyuan-video-1.5"
    pipelines: ClassVar[tuple[str, ...]] = ("HunyuanVideo15Pipeline",)
    embeddings = tuple(_EMBEDDINGS)
    widths: ClassVar = {"prompt_embeds": "text_embed_dim", "prompt_embeds_2": "text_embed_2_dim"}
    options: ClassVar[tuple[str, ...]] = ("num_frames", "sigmas")
    unused = ("attention_kwargs",)  # but for their scale, the stock model drops them

    def settings(self, pipeline: Any, request: Request) -> Settings:
        guidance = guider.settings(pipeline.guider, request)
        texts = self.text_settings(pipeline, request, guidance["guided"], guider.NEEDS)
        multiple = pipeline.vae_scale_factor_spatial * pipeline.transformer.config.patch_size
        return {
            **guidance,
            **texts,
            **self.image_size(request, self.default_size(pipeline, request), multiple, rounded=True),
            "num_frames": self.frame_count(request, 121, pipeline.vae_scale_factor_temporal),
            "sigmas": self.explicit_sigmas(request),
            "image_tokens": [pipeline.vision_num_semantic_tokens, pipeline.vision_states_dim],
        }

    def default_size(self, pipeline: Any, request: Request) -> tuple[int, int]:
        if (request.height is None) != (request.width is None):
            raise ValueError("this model needs both a height and a width, or neither")
        width, height = pipeline.default_aspect_ratio
        return pipeline.video_processor.calculate_default_height_width(height, width, pipeline.target_size)

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        frames = (settings["num_frames"] - 1) // pipeline.vae_scale_factor_temporal + 1
        factor = pipeline.vae_scale_factor_spatial
        return pipeline.num_channels_latents, frames, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        sigmas = settings["sigmas"] or np.linspace(1, 0, steps + 1)[:-1]
        return Schedule.flow(pipeline.scheduler, steps, sigmas=sigmas)

    def can_encode(self, pipeline: Any, side: str, inputs: dict[str, Any]) -> bool:
        return pipeline.text_encoder is not None and pipeline.text_encoder_2 is not None

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        encoded = pipeline.encode_prompt(**arguments, dtype=pipeline.transformer.dtype)
        return dict(zip(_EMBEDDINGS, encoded, strict=True))

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        inputs = self.shared_inputs(denoisers, latents, timesteps, conditioning, settings)
        shared = {name: tensor.to(dtype) for name, tensor in inputs.items()}

        def run(side: str) -> Tensor:
            texts = {theirs: conditioning[side + ours].to(dtype) for ours, theirs in _EMBEDDINGS.items()}
            return denoisers("transformer", **shared, **texts)

        return guider.guide(run, settings)

    def shared_inputs(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> dict[str, Tensor]:
        """What the transformer takes on both sides. Zeros stand for an image's latents, their mask and its tokens."""
        empty = torch.zeros_like(latents)
        return {
            "hidden_states": torch.cat([latents, empty, empty[:, :1]], dim=1),
            "timestep": denoisers.upload(timesteps),
            "image_embeds": latents.new_zeros(len(latents), *settings["image_tokens"]),
        }

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, latents)
