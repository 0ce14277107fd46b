"""The first and last images of a Wan video: every model sees them through the VAE, and 2.1 through CLIP too."""

from typing import Any

import torch
from torch import Tensor

from rollout.families import input_images, per_prompt
from rollout.families.call_arguments import note
from rollout.families.family import Cached, Settings
from rollout.families.input_images import Picture
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_TEXT_TOKENS = 512  # beside CLIP's tokens, the model takes the last so many as the text


def check(pipeline: Any, request: Request, settings: Settings) -> None:
    inputs = request.inputs or {}
    for group in range(request.groups):
        images = _of_prompt(pipeline, request, group)
    if "last_image" in inputs and len(images) == 1:
        note("last_image does nothing: a model with expand_timesteps takes only a first frame")
    if settings["num_frames"] == 1 and (len(images) == 2 or pipeline.config.expand_timesteps):
        raise ValueError("num_frames must be above 1, or there is no frame to make but those that are given")
    if _has_clip(pipeline):
        _check_for_clip(pipeline, request, settings, len(images))
    elif "image_embeds" in inputs:
        raise ValueError("image_embeds would be ignored: only Wan 2.1 takes CLIP's embeddings")


def condition(pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached) -> Conditioning:
    images = _of_prompt(pipeline, request, group)
    size = {name: settings[name] for name in ("height", "width", "num_frames")}
    conditioning = cached(_encode_with_vae, images=images, **size)
    if (given := (request.inputs or {}).get("image_embeds")) is not None:
        own = per_prompt.of_group(given.unflatten(0, (-1, len(images))), group)
        return conditioning | {"image_embeds": own.detach().to("cpu", copy=True)}
    return conditioning | cached(_encode_with_clip, images=images) if _has_clip(pipeline) else conditioning


def _of_prompt(pipeline: Any, request: Request, group: int) -> list[Picture]:
    """Its `image`, and any `last_image` that the model takes."""
    has_last = "last_image" in (request.inputs or {}) and not pipeline.config.expand_timesteps
    names = ("image", "last_image") if has_last else ("image",)
    return [input_images.as_rgb(input_images.of_prompt(request, group, name)[0]) for name in names]


def _has_clip(pipeline: Any) -> bool:
    return pipeline.transformer is not None and pipeline.transformer.config.image_dim is not None


def _check_for_clip(pipeline: Any, request: Request, settings: Settings, images: int) -> None:
    inputs, config = request.inputs or {}, pipeline.transformer.config
    if images == 1 and config.pos_embed_seq_len is not None:
        raise ValueError("this is a first-and-last-frame model, so it needs last_image in inputs")
    if images == 2 and config.pos_embed_seq_len is None:
        raise ValueError("last_image needs Wan 2.1's first-and-last-frame model (FLF2V), or Wan 2.2 A14B")
    for given in ("prompt_embeds", "negative_prompt_embeds")[: 1 + settings["guided"]]:
        name = given if given in inputs else "max_sequence_length"
        length = inputs[name].shape[1] if given in inputs else settings[name]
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
    if embeds.shape[2] != config.image_dim:
        raise ValueError(f"image_embeds must be {config.image_dim} wide for this model, not {embeds.shape[2]}")


def _encode_with_vae(pipeline: Any, images: list[Picture], height: int, width: int, num_frames: int) -> Conditioning:
    from diffusers import WanImageToVideoPipeline

    device = pipeline._execution_device
    first, *last = (pipeline.video_processor.preprocess(image, height, width).to(device) for image in images)
    try:
        prepared = WanImageToVideoPipeline.prepare_latents(  # the 5B model's WanPipeline has all that this reads
            pipeline,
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


def _encode_with_clip(pipeline: Any, images: list[Picture]) -> Conditioning:
    return {"image_embeds": pipeline.encode_image([one[0] if isinstance(one, Tensor) else one for one in images])}
