"""Sana. It samples at the trained size nearest in shape to the request's, and puts an instruction before prompts."""

import inspect
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lora.errors import quoted
from lora.validation import check_bool
from rollout.families import sizes
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

_INSTRUCTION = "complex_human_instruction"


class Sana(TextFamily):
    """Sana, which makes both sides of guidance in one pass."""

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
        settings = _binned_sizes(pipeline, request) | self.scale_guidance(pipeline, request, 4.5)
        _check_text(request, settings)
        return settings | {
            "sigmas": self.explicit_sigmas(request),
            **sizes.explicit_timesteps(request),
            "complex_human_instruction": _instruction(request),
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
        """Return one side's embeddings. A negative prompt goes without the instruction."""
        own = settings | {"complex_human_instruction": []} if side else settings
        return super().side(side, request, group, own, cached, **more)

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        guided = settings["guided"]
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


def _binned_sizes(pipeline: Any, request: Request) -> Settings:
    """Return the "height" and "width" that are sampled, and the "output_size" to which the picture is resized."""
    from diffusers.pipelines.sana import pipeline_sana

    config, processor = pipeline.transformer.config, pipeline.image_processor
    if not _flag(request, "use_resolution_binning", True):
        size = sizes.image_size(request, 1024, math.lcm(32, pipeline.vae_scale_factor * config.patch_size))
        return size | {"output_size": list(size.values())}
    bins = getattr(pipeline_sana, f"ASPECT_RATIO_{32 * config.sample_size}_BIN", None)
    if bins is None:
        raise ValueError(f"a sample_size of {config.sample_size} has no bins; pass use_resolution_binning=False")
    height, width = sizes.image_size(request, 1024, 1).values()
    binned = processor.classify_height_width_bin(height, width, ratios=bins)
    cropped = processor.resize_and_crop_tensor(torch.empty(1, 1, *binned, device="meta"), width, height)
    if cropped.shape[2:] != (height, width):  # its resizing can fall a pixel short, and it then crops nearly all
        raise ValueError(f"diffusers cannot resize the bin {binned} to {(height, width)}; ask for a size nearby")
    return {"height": binned[0], "width": binned[1], "output_size": [height, width]}


def _instruction(request: Request) -> list[str]:
    """Return the lines that go before each prompt: the request's own, or else the stock pipeline's."""
    from diffusers import SanaPipeline

    stock = inspect.signature(SanaPipeline.__call__).parameters[_INSTRUCTION].default
    lines = (request.inputs or {}).get(_INSTRUCTION, stock)
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise ValueError(f"{_INSTRUCTION} must be a list of strings, or [] for none, not {quoted(lines)}")
    return list(lines)


def _check_text(request: Request, settings: Settings) -> None:
    """Check `clean_caption`, and that both sides are of one length."""
    _flag(request, "clean_caption", False)
    inputs = request.inputs or {}
    lengths = {}
    for name in ("prompt_embeds", f"{NEGATIVE}prompt_embeds")[: 1 + settings["guided"]]:
        if name in inputs:
            lengths[name] = inputs[name].shape[1]
        else:
            lengths["max_sequence_length"] = settings["max_sequence_length"]
    if len(set(lengths.values())) > 1:
        raise ValueError(f"these must have the same number of tokens: {lengths}")


def _flag(request: Request, name: str, default: bool) -> bool:
    return check_bool(name, (request.inputs or {}).get(name, default))
