"""FLUX.2's reference images, and its latents: patches of 2 × 2 as channels, scaled by the VAE's batch norm."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from rollout.families.family import Cached
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_MAX_AREA = 1024 * 1024


def output_size(pipeline: Any, request: Request, references: list[list[Image]]) -> tuple[int, int]:
    """Where the request has no height or no width, that of a prompt's first image, as it is encoded."""
    firsts = {images[0].size: images[0] for images in references}
    sizes = set()
    for image in firsts.values():
        height, width = pipeline.image_processor.get_default_height_width(_shrunk(pipeline, image))
        sizes.add((request.height or height, request.width or width))
    if len(sizes) > 1:
        raise ValueError("the prompts' first images differ in size, so the request needs a height and a width")
    return sizes.pop()


def condition(images: list[Image], cached: Cached) -> Conditioning:
    """One prompt's images as a single run of tokens, with the grid of each."""
    latents = [cached(_encode_reference, image=image)["latents"] for image in images]
    return {
        "image_latents": torch.cat([one.flatten(1).T for one in latents]),
        "host_image_grids": torch.tensor([one.shape[1:] for one in latents]),
    }


def decode(pipeline: Any, latents: Tensor) -> Tensor:
    vae = pipeline.vae
    mean, variance = (one.to(latents).view(-1, 1, 1) for one in (vae.bn.running_mean, vae.bn.running_var))
    latents = latents * (variance + vae.config.batch_norm_eps).sqrt() + mean
    return vae.decode(pipeline._unpatchify_latents(latents).to(vae.dtype), return_dict=False)[0]


def _encode_reference(pipeline: Any, image: Image) -> Conditioning:
    pixels = pipeline.image_processor.preprocess(_shrunk(pipeline, image), resize_mode="crop")  # to whole tokens
    return {"latents": pipeline._encode_vae_image(pixels.to(pipeline._execution_device, pipeline.vae.dtype), None)[0]}


def _shrunk(pipeline: Any, image: Image) -> Image:
    return pipeline.image_processor._resize_if_exceeds_area(image, _MAX_AREA)
