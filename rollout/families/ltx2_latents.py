"""LTX-2's two latents as one vector: the video's packed tokens, then the sound's."""

import math
from typing import Any

import torch
from torch import Tensor

from rollout.families.family import Draw, Settings
from rollout.families.text import TextFamily
from rollout.request import Request


class VideoAndSound(TextFamily):
    """Its settings have `video_shape`, [C, T, H, W], and `audio_shape`, [C, T, mel bins], as the VAEs take them."""

    def shape_settings(self, pipeline: Any, request: Request, frame_rate: float) -> Settings:
        if "num_frames" not in (request.inputs or {}) and pipeline.duration_head is not None:
            raise ValueError("put num_frames in inputs: a request has one length, so duration_head is not consulted")
        space, time = pipeline.vae_spatial_compression_ratio, pipeline.vae_temporal_compression_ratio
        grid = [edge // space for edge in self.image_size(request, (512, 768), space).values()]
        frames = self.frame_count(request, 121, time)
        rate = pipeline.audio_sampling_rate / pipeline.audio_hop_length / pipeline.audio_vae_temporal_compression_ratio
        asked = (request.inputs or {}).get("num_frames", frames)  # the stock pipeline does not round it for the sound
        if not (length := round(asked / frame_rate * rate)):
            raise ValueError(f"num_frames={asked} at frame_rate={frame_rate} is too short to have any sound")
        audio = pipeline.audio_vae.config
        return {
            "video_shape": [pipeline.transformer.config.in_channels, (frames - 1) // time + 1, *grid],
            "audio_shape": [audio.latent_channels, length, audio.mel_bins // pipeline.audio_vae_mel_compression_ratio],
        }

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        return (math.prod(settings["video_shape"]) + math.prod(settings["audio_shape"]),)

    @staticmethod
    def tokens(latents: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        """The video's and the sound's, each [B, tokens, features]. Copies, as kernels are chosen by alignment."""
        parts = latents.tensor_split([math.prod(settings["video_shape"])], dim=1)
        video, audio = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        channels, length = settings["video_shape"][0], settings["audio_shape"][1]
        return video.unflatten(1, (-1, channels)), audio.unflatten(1, (length, -1))

    @staticmethod
    def joined(video: Tensor, audio: Tensor) -> Tensor:
        return torch.cat([video.flatten(1), audio.flatten(1)], dim=1)

    def given_latents(self, pipeline: Any, request: Request, settings: Settings) -> Tensor | None:
        """A rollout's own flat ones, or the stock pipeline's pair, which it takes as the VAEs do and normalises."""
        video, audio = ((request.inputs or {}).get(name) for name in ("latents", "audio_latents"))
        if audio is None and getattr(video, "ndim", None) != 5:
            return video
        rows = request.groups if request.shared_noise else request.size
        wanted = (rows, *settings["video_shape"]), (rows, *settings["audio_shape"])
        found = tuple(tuple(one.shape) if isinstance(one, Tensor) else None for one in (video, audio))
        if video is None or audio is None or found != wanted:
            raise ValueError(
                f"latents and audio_latents must have the shapes {wanted}, not {found}; "
                f"or give latents alone, as a rollout has them: {(rows, *self.latent_shape(pipeline, settings))}"
            )
        video, audio = (one.detach().to("cpu", torch.float32) for one in (video, audio))
        video = pipeline._normalize_latents(video, *_statistics(pipeline.vae), pipeline.vae.config.scaling_factor)
        audio = pipeline._normalize_audio_latents(pipeline._pack_audio_latents(audio), *_statistics(pipeline.audio_vae))
        return self.joined(pipeline._pack_latents(video), audio)

    def stock_noise(self, pipeline: Any, settings: Settings, draw: Draw) -> Tensor:
        video = pipeline._pack_latents(draw(settings["video_shape"]))
        return self.joined(video, pipeline._pack_audio_latents(draw(settings["audio_shape"])))

    def stock_arguments(self, pipeline: Any, request: Request, group: int, latents: Tensor) -> dict[str, Any]:
        """The stock pipeline takes packed video as it is, but normalises even packed sound."""
        video, audio = self.tokens(latents.float(), self.settings(pipeline, request))
        mean, deviation = (one.to(audio) for one in _statistics(pipeline.audio_vae))
        return super().stock_arguments(pipeline, request, group, video) | {"audio_latents": audio * deviation + mean}

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        vae = pipeline.vae
        video = pipeline._unpack_latents(self.tokens(latents, settings)[0], *settings["video_shape"][1:])
        video = pipeline._denormalize_latents(video.to(vae.dtype), *_statistics(vae), vae.config.scaling_factor)
        timestep = video.new_zeros(len(video)) if vae.config.timestep_conditioning else None
        return vae.decode(video, timestep, return_dict=False)[0]

    def decode_audio(self, pipeline: Any, latents: Tensor, settings: Settings) -> tuple[Tensor, int]:
        vae, vocoder = pipeline.audio_vae, pipeline.vocoder
        audio = pipeline._denormalize_audio_latents(self.tokens(latents, settings)[1], *_statistics(vae))
        audio = pipeline._unpack_audio_latents(audio, *settings["audio_shape"][1:])
        spectrogram = vae.decode(audio.to(vae.dtype), return_dict=False)[0]
        return vocoder(spectrogram.to(vocoder.dtype)), vocoder.config.output_sampling_rate


def _statistics(vae: Any) -> tuple[Tensor, Tensor]:
    return vae.latents_mean, vae.latents_std
