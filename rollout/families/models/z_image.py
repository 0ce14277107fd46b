"""Z-Image. Its time runs from 0 to 1, so it predicts the velocity's negative, and it takes lists of samples."""

import dataclasses
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lora.validation import check_float
from rollout.families.denoisers import Denoisers
from rollout.families.family import Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling import invariance
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

_BLOCK = 32  # the model fills each image and each text up to a multiple of this many tokens
_EMBEDDINGS = ("prompt_embeds", "negative_prompt_embeds")
_RESERVED = 96  # positions after a text's: for the image, the model's own padding and `listed_text`'s spare text


class ZImage(TextFamily):
    """Z-Image, whose guidance may be normalised, and may stop partway."""

    name = "z-image"
    pipelines = ("ZImagePipeline",)
    encoding: ClassVar = {"max_sequence_length": 512}
    options = ("sigmas", "cfg_normalization", "cfg_truncation")
    unequal_prompts = True
    unused = ("joint_attention_kwargs",)  # but for their scale, the stock model drops them
    decodes_batches = True
    noise_dtype = torch.float32

    def settings(self, pipeline: Any, request: Request) -> Settings:
        settings = self.image_size(request, 1024, 2 * pipeline.vae_scale_factor) | _guidance_settings(request)
        stacked = _without_lists(pipeline, request)
        settings |= self.text_settings(pipeline, stacked, settings["guidance_scale"] > 0, "guidance_scale above 0")
        _check_lengths(pipeline, request, settings)
        return settings | {"sigmas": self.explicit_sigmas(request)}

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        factor = pipeline.vae_scale_factor
        return pipeline.transformer.config.in_channels, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        sigmas = settings["sigmas"] or torch.linspace(1, 1 / steps, steps, device="cpu").tolist()
        mu = self.resolution_shift(pipeline.scheduler, math.prod(self.latent_shape(pipeline, settings)[1:]) // 4)
        return Schedule.flow(pipeline.scheduler, steps, sigmas=sigmas, mu=mu)

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        (embeds,), _ = pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)
        return {"prompt_embeds": embeds[None]}

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        times = (1000 - timesteps) / 1000
        size = len(latents)
        early = [row for row, time in enumerate(times.tolist()) if time <= settings["cfg_truncation"]]
        guided = early if settings["guided"] else []
        texts = [_text(conditioning, "", row).to(dtype) for row in range(size)]
        texts += [_text(conditioning, NEGATIVE, row).to(dtype) for row in guided]
        images = latents.to(dtype).unsqueeze(2).unbind()
        with invariance.listed_text(texts, math.prod(latents.shape[2:]) // 4, _BLOCK) as called:
            rows = [*range(size), *guided, 0][: len(called)]  # a spare text goes with the first sample
            outputs = denoisers("transformer", [images[row] for row in rows], denoisers.upload(times[rows]), called)
        predictions = [output.float() for output in outputs[:size]]
        for row, negative in zip(guided, outputs[size:], strict=False):
            predictions[row] = self._guided(predictions[row], negative.float(), settings)
        return -torch.stack(predictions).squeeze(2)

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, latents)

    def stock_arguments(self, pipeline: Any, request: Request, group: int, latents: Tensor) -> dict[str, Any]:
        arguments = super().stock_arguments(pipeline, request, group, latents)
        given = [name for name in arguments if name.endswith("prompt_embeds")]
        return arguments | {name: list(arguments[name]) for name in given}

    def _guided(self, positive: Tensor, negative: Tensor, settings: Settings) -> Tensor:
        """Guide one sample. The scale counts from the positive prediction, so it is 1 less than in other models."""
        guided = self.guide(lambda side: negative if side else positive, settings, 1 + settings["guidance_scale"])
        if settings["cfg_normalization"] <= 0:
            return guided
        norm, most = guided.norm(), positive.norm() * settings["cfg_normalization"]
        return torch.where(norm > most, guided * (most / norm), guided)


def _text(conditioning: Conditioning, side: str, row: int) -> Tensor:
    """Return one row's text, without the batch's padding."""
    embeds, mask = conditioning[f"{side}prompt_embeds"], conditioning.get(f"host_{side}prompt_embeds_mask")
    return embeds[row] if mask is None else embeds[row, : int(mask[row].sum())]


def _guidance_settings(request: Request) -> Settings:
    """Return the `guidance_scale`, which is off at 0, and the inputs that limit it."""
    settings = {"guidance_scale": 5.0 if request.guidance_scale is None else request.guidance_scale}
    inputs = request.inputs or {}
    for name, default in (("cfg_normalization", 0.0), ("cfg_truncation", 1.0)):
        value = inputs.get(name, default)
        settings[name] = float(value) if isinstance(value, bool) else check_float(name, value)
    return settings


def _without_lists(pipeline: Any, request: Request) -> Request:
    """Check each list of embeddings, and replace it by an empty tensor as long, which `text_settings` can take."""
    inputs = dict(request.inputs or {})
    width = pipeline.transformer.config.cap_feat_dim
    for name in _EMBEDDINGS:
        if name not in inputs:
            continue
        given = inputs[name]
        stacked = isinstance(given, Tensor) and given.dim() == 3
        listed = list(given) if stacked or isinstance(given, list | tuple) else []
        if not listed or not all(isinstance(one, Tensor) and one.shape[1:] == (width,) and len(one) for one in listed):
            raise ValueError(f"{name} must be a list of tensors of shape (tokens, {width}), one for each prompt")
        inputs[name] = torch.empty(len(listed), 0, 0, device="cpu")
    return dataclasses.replace(request, inputs=inputs)


def _check_lengths(pipeline: Any, request: Request, settings: Settings) -> None:
    """Check that all fits the rotary tables. On a GPU, an index beyond them would leave the process unusable."""
    inputs = request.inputs or {}
    texts, *edges = pipeline.transformer.config.axes_lens
    needed = _EMBEDDINGS[: 1 + settings["guided"]]
    lengths = {name: max(map(len, inputs[name])) for name in needed if name in inputs}
    if len(lengths) < len(needed):
        lengths["max_sequence_length"] = settings["max_sequence_length"]
    for name, length in lengths.items():
        if length > texts - _RESERVED:
            raise ValueError(f"{name} can be at most {texts - _RESERVED} tokens for this model, not {length}")
    for name, tokens in zip(("height", "width"), edges, strict=True):
        most = tokens * 2 * pipeline.vae_scale_factor
        if settings[name] > most:
            raise ValueError(f"{name} can be at most {most} for this model, not {settings[name]}")
