"""LTX-2 and its later versions, text to video with sound. One transformer predicts both."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from rollout.families import ltx2_guidance
from rollout.families.denoisers import Denoisers
from rollout.families.family import Settings
from rollout.families.ltx2_latents import VideoAndSound
from rollout.families.ltx2_text import ConnectedText
from rollout.request import Request, check_float
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class Ltx2(ConnectedText, VideoAndSound):
    name = "ltx2"
    pipelines = ("LTX2Pipeline",)
    options = ("num_frames", "frame_rate", "motion_speed", "sigmas", "audio_latents", *ltx2_guidance.INPUTS)

    def settings(self, pipeline: Any, request: Request) -> Settings:
        if np.any(pipeline.vae.config.decoder_inject_noise):
            raise ValueError("this VAE has decoder_inject_noise, so its video would not follow from the latents alone")
        guidance = ltx2_guidance.settings(pipeline.transformer.config, request)
        guided = "guidance_scale" in guidance["weights"]
        text = self.text_settings(pipeline, request, guided, "guidance_scale or audio_guidance_scale above 1")
        frame_rate = _positive(request, "frame_rate", 24.0)
        timing = {
            "fps": frame_rate / _positive(request, "motion_speed", 1.0),
            "sigmas": self.explicit_sigmas(request),
            "train_steps": pipeline.scheduler.config.num_train_timesteps,
        }
        return self.shape_settings(pipeline, request, frame_rate) | guidance | text | timing

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        sigmas = settings["sigmas"] or np.linspace(1, 1 / steps, steps)
        mu = self.resolution_shift(pipeline.scheduler, math.prod(settings["video_shape"][1:]))
        return Schedule.flow(pipeline.scheduler, steps, sigmas=sigmas, mu=mu)

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        video, audio = self.tokens(latents, settings)
        timestep = denoisers.upload(timesteps)
        shared = {
            "hidden_states": video.to(dtype),
            "audio_hidden_states": audio.to(dtype),
            "timestep": timestep,
            "sigma": timestep,
            "fps": settings["fps"],
            "audio_num_frames": audio.shape[1],
            **dict(zip(("num_frames", "height", "width"), settings["video_shape"][1:], strict=True)),
        }

        def run(side: str, **options: Any) -> list[Tensor]:
            outputs = denoisers.outputs(
                "transformer",
                encoder_hidden_states=conditioning[f"{side}video_text"].to(dtype),
                audio_encoder_hidden_states=conditioning[f"{side}audio_text"].to(dtype),
                encoder_attention_mask=conditioning[f"{side}text_mask"],
                audio_encoder_attention_mask=conditioning[f"{side}text_mask"],
                **shared,
                **options,
            )
            return [output.float() for output in outputs]

        sigmas = timestep.view(-1, 1, 1) / settings["train_steps"]
        return self.joined(*ltx2_guidance.guide(run, (video, audio), sigmas, settings))

    def with_guidance(self, settings: Settings, guidance: str) -> Settings:
        """Either applies to all three weaker passes."""
        off = {"weights": {}, "rescales": [0.0, 0.0]} if guidance == "off" else {}
        return super().with_guidance(settings, guidance) | off


def _positive(request: Request, name: str, default: float) -> float:
    if (value := check_float(name, (request.inputs or {}).get(name, default))) <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return value
