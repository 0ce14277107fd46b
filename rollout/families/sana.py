"""Sana. It samples at the trained size nearest in shape to the request's, and puts an instruction before prompts."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families import sana_inputs, sizes
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class Sana(TextFamily):
    name = "sana"
    pipelines = ("SanaPipeline",)
    embeddings = ("prompt_embeds", "prompt_attention_mask")
    encoding: ClassVar = {"max_sequence_length": 300, "clean_caption": False, "complex_human_instruction": None}
    widths: ClassVar = {"prompt_embeds": "caption_channels"}
    options = ("sigmas", "timesteps", "use_resolution_binning")
    request_settings = (*encoding, "sigmas", "timesteps", "output_size")
    unused = ("attention_kwargs",)  # but for their scale, the stock model drops them
    decodes_batches = True
    noise_dtype = torch.float32

    def settings(self, pipeline: Any, request: Request) -> Settings:
        settings = sana_inputs.sizes(pipeline, request) | self.scale_guidance(pipeline, request, 4.5)
        sana_inputs.check_text(request, settings)
        return settings | {
            "sigmas": self.explicit_sigmas(request),
            **sizes.explicit_timesteps(request),
            "complex_human_instruction": sana_inputs.instruction(request),
            "timestep_scale": pipeline.transformer.config.timestep_scale,
        }

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        factor = pipeline.vae_scale_factor
        return pipeline.transformer.config.in_channels, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        return Schedule.flow(pipeline.scheduler, steps, sigmas=settings["sigmas"], timesteps=settings.get("timesteps"))

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        embeds, mask, _, _ = pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)
        return {"prompt_embeds": embeds, "prompt_attention_mask": mask}

    def side(
        self, side: str, request: Request, group: int, settings: Settings, cached: Cached, **more: Any
    ) -> Conditioning:
        """A negative prompt goes without the instruction."""
        own = settings | {"complex_human_instruction": []} if side else settings
        return super().side(side, request, group, own, cached, **more)

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype, guided = denoisers.dtype("transformer"), settings["guided"]
        output = denoisers(
            "transformer",
            hidden_states=torch.cat([latents.to(dtype)] * (1 + guided)),
            timestep=denoisers.upload(timesteps.repeat(1 + guided) * settings["timestep_scale"]),
            encoder_hidden_states=self.both_sides(conditioning, "prompt_embeds", guided).to(dtype),
            encoder_attention_mask=self.both_sides(conditioning, "prompt_attention_mask", guided),
        )
        sides = output[:, : latents.shape[1]].float().chunk(1 + guided)  # any further channels are a variance
        return self.guide(lambda side: sides[0 if side else -1], settings, settings["guidance_scale"])

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        height, width = settings["output_size"]
        return pipeline.image_processor.resize_and_crop_tensor(self.decode_scaled(pipeline.vae, latents), width, height)
