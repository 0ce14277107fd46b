"""A prompt's input images, from PIL images, arrays [H, W, C], tensors [C, H, W], or lists and batches of those."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rollout.families.per_prompt import check_count, of_group
from rollout.request import Request

Picture = Image.Image | Tensor  # a tensor is [1, C, H, W], of floats


def of_prompt(request: Request, group: int, name: str = "image", *, several: bool = False) -> list[Picture]:
    """That prompt's pictures. With `several`, a list is for all the prompts, and a list of lists has one for each."""
    each = _entries((request.inputs or {}).get(name))
    if several and not (len(each) and isinstance(each[0], list | tuple)):
        each = [each]
    check_count(name, each, request.groups)
    own = _entries(of_group(each, group)) if several else [of_group(each, group)]
    if not len(own) or not all(isinstance(one, Image.Image | np.ndarray | Tensor) for one in own):
        form = "a list for all the prompts, or a list of lists" if several else "one for all the prompts, or a list"
        raise ValueError(
            f"this model needs PIL images, arrays or tensors under inputs[{name!r}]: {form} with one for each"
        )
    return [_picture(name, one) for one in own]


def as_pil(picture: Picture) -> Image.Image:
    """For a stock pipeline that takes nothing else. As in diffusers, values below 0 mean a range from −1 to 1."""
    if isinstance(picture, Image.Image):
        return picture
    pixels = as_rgb(picture)[0]
    pixels = pixels / 2 + 0.5 if pixels.min() < 0 else pixels
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())


def as_rgb(picture: Picture) -> Any:
    """The picture with three channels, still a PIL image or a tensor. Alpha is dropped, as `load_image` drops it."""
    if isinstance(picture, Image.Image):
        return _in_bytes(picture).convert("RGB")
    if picture.shape[1] not in (1, 3, 4):
        raise ValueError(
            f"an image must have 1, 3 or 4 channels, not {picture.shape[1]}: an array is [H, W, C], a tensor [C, H, W]"
        )
    if not picture.abs().max() < 2:  # resizing may overshoot a little
        raise ValueError(f"an image of floats must be from 0 to 1, and this one reaches {picture.abs().max():g}")
    return picture[:, :3].expand(-1, 3, -1, -1)


def _in_bytes(image: Image.Image) -> Image.Image:
    """Scale a 16-bit image down to 8 bits. PIL's own conversion clips at 255."""
    if not image.mode.startswith("I;16"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _entries(value: Any) -> Any:
    return value if isinstance(value, list | tuple) or getattr(value, "ndim", None) == 4 else [value]


def _picture(name: str, given: Image.Image | np.ndarray | Tensor) -> Picture:
    if isinstance(given, Image.Image):
        return _in_bytes(given)
    pixels = torch.from_numpy(given.copy()) if isinstance(given, np.ndarray) else given.detach().cpu()
    if pixels.dim() == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.dim() not in (2, 3) or not pixels.numel():
        raise ValueError(f"{name} must hold arrays [H, W, C] or tensors [C, H, W], not {list(given.shape)}")
    if pixels.dim() == 2:
        pixels = pixels[None]
    elif isinstance(given, np.ndarray):
        pixels = pixels.permute(2, 0, 1)
    return as_pil(pixels[None] / 255) if pixels.dtype == torch.uint8 else pixels[None].float()
