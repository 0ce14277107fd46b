"""LTX-2 and its later versions, text to video with sound. One transformer predicts both."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollout.families import ltx2_guidance
from rollout.families.denoisers import Denoisers
from rollout.families.family import Settings
from rollout.families.ltx2_latents import VideoAndSound
from rollout.families.ltx2_text import ConnectedText
from rollout.request import Request, check_float
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

_NOISES = ("noise_scale", "decode_timestep", "decode_noise_scale")


class Ltx2(ConnectedText, VideoAndSound):
    name = "ltx2"
    pipelines = ("LTX2Pipeline",)
    options = ("num_frames", "frame_rate", "motion_speed", "sigmas", "audio_latents", *ltx2_guidance.INPUTS, *_NOISES)
    noise_dtype = torch.float32
    unused = (
        "attention_kwargs",  # but for their scale, the stock model drops them
        "use_cross_timestep",  # the video and the sound are at one timestep
        *("min_seconds", "max_seconds"),  # for a predicted duration
        *("system_prompt", "prompt_max_new_tokens", "prompt_enhancement_kwargs", "prompt_enhancement_seed"),
    )
    refused: ClassVar = {
        "enable_prompt_enhancement": "it draws a new prompt. Call enhance_prompt yourself, and pass what it gives",
        "timesteps": "the stock pipeline fails on them too. Give sigmas",
    }

    def settings(self, pipeline: Any, request: Request) -> Settings:
        _refuse_further_noise(pipeline, request)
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
        tokens = math.prod(settings["video_shape"][1:])
        mu = self.resolution_shift(pipeline.scheduler, tokens, base_image_seq_len=1024, base_shift=0.95, max_shift=2.05)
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


def _refuse_further_noise(pipeline: Any, request: Request) -> None:
    """Refuse noise that the stock pipeline would draw outside its steps, which a rollout does not keep."""
    inputs, vae = request.inputs or {}, pipeline.vae.config
    if np.any(vae.decoder_inject_noise):
        raise ValueError("this VAE has decoder_inject_noise, so its video would not follow from the latents alone")
    if inputs.get("noise_scale") and "latents" in inputs:
        raise ValueError("noise_scale is not supported beside latents: mix the noise into them yourself")
    for name in ("decode_timestep", "decode_noise_scale"):
        if vae.timestep_conditioning and np.any(inputs.get(name, 0)):
            raise ValueError(f"{name} is not supported: the video would not follow from the latents alone")


def _positive(request: Request, name: str, default: float) -> float:
    if (value := check_float(name, (request.inputs or {}).get(name, default))) <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return value
