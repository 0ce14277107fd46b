"""The first and last images of a Wan video: every model sees them through the VAE, and 2.1 through CLIP too."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from rollout.families import per_prompt
from rollout.families.family import Cached, Settings
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_TEXT_TOKENS = 512  # beside CLIP's tokens, the model takes the last so many as the text


def _of_prompt(request: Request, group: int) -> dict[str, Image]:
    """Its `image`, and any `last_image`."""
    names = ("image", "last_image") if "last_image" in (request.inputs or {}) else ("image",)
    return {name: per_prompt.images(request, name)[group][0] for name in names}


def check(pipeline: Any, request: Request, settings: Settings) -> None:
    images = _of_prompt(request, 0)
    if "last_image" in images and pipeline.config.expand_timesteps:
        raise ValueError("last_image would be ignored: a model with expand_timesteps takes only a first frame")
    if settings["num_frames"] == 1 and ("last_image" in images or pipeline.config.expand_timesteps):
        raise ValueError("num_frames must be above 1, or there is no frame to make but those that are given")
    if _has_clip(pipeline):
        _check_for_clip(pipeline, request, settings, len(images))
    elif "image_embeds" in (request.inputs or {}):
        raise ValueError("image_embeds would be ignored: only Wan 2.1 takes CLIP's embeddings")


def condition(pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached) -> Conditioning:
    images = [image.convert("RGB") for image in _of_prompt(request, group).values()]
    size = {name: settings[name] for name in ("height", "width", "num_frames")}
    conditioning = cached(_encode_with_vae, images=images, **size)
    if (given := (request.inputs or {}).get("image_embeds")) is not None:
        own = per_prompt.of_group(given.split(len(images)), group)
        return conditioning | {"image_embeds": own.detach().to("cpu", copy=True)}
    return conditioning | cached(_encode_with_clip, images=images) if _has_clip(pipeline) else conditioning


def _has_clip(pipeline: Any) -> bool:
    return pipeline.transformer is not None and pipeline.transformer.config.image_dim is not None


def _check_for_clip(pipeline: Any, request: Request, settings: Settings, images: int) -> None:
    inputs, config = request.inputs or {}, pipeline.transformer.config
    if images == 1 and config.pos_embed_seq_len is not None:
        raise ValueError("this is a first-and-last-frame model, so it needs last_image in inputs")
    if images == 2 and config.pos_embed_seq_len is None:
        raise ValueError("last_image needs Wan 2.1's first-and-last-frame model (FLF2V), or Wan 2.2 A14B")
    lengths = {name: inputs[name].shape[1] for name in ("prompt_embeds", "negative_prompt_embeds") if name in inputs}
    for name, length in {"max_sequence_length": settings["max_sequence_length"], **lengths}.items():
        if length != _TEXT_TOKENS:
            raise ValueError(f"{name} must give {_TEXT_TOKENS} tokens, not {length}: so Wan 2.1 tells text from image")
    if "image_embeds" not in inputs:
        if pipeline.image_encoder is None or pipeline.image_processor is None:
            raise ValueError("this pipeline has no image encoder, so it needs image_embeds in inputs, beside image")
        return
    embeds = inputs["image_embeds"]
    if not isinstance(embeds, Tensor) or embeds.dim() != 3 or len(embeds) not in (images, images * request.groups):
        raise ValueError(
            f"image_embeds must be a tensor of 3 dimensions, with {images} entries for all the prompts or for each"
        )


def _encode_with_vae(pipeline: Any, images: list[Image], height: int, width: int, num_frames: int) -> Conditioning:
    device = pipeline._execution_device
    first, *last = (pipeline.video_processor.preprocess(image, height, width).to(device) for image in images)
    try:
        prepared = pipeline.prepare_latents(
            first,
            batch_size=1,
            height=height,
            width=width,
            num_frames=num_frames,
            dtype=torch.float32,
            device=device,
            latents=torch.empty(0),  # or it would draw some
            last_image=last[0] if last else None,
        )
    finally:
        pipeline.vae.clear_cache()  # if it fails halfway, it keeps its frames on the device
    return {"image_latents": prepared[1][0]}


def _encode_with_clip(pipeline: Any, images: list[Image]) -> Conditioning:
    return {"image_embeds": pipeline.encode_image(images)}
