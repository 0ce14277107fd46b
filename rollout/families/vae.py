"""Undoing the normalisation of latents, and decoding them."""

from typing import Any

import torch
from torch import Tensor


def decode_scaled(vae: Any, latents: Tensor) -> Tensor:
    """For VAEs with one scale, and perhaps one shift."""
    latents = latents / vae.config.scaling_factor + (vae.config.get("shift_factor") or 0.0)
    return vae.decode(latents.to(vae.dtype), return_dict=False)[0]


def decode_per_channel(vae: Any, latents: Tensor, scaling: float = 1.0) -> Tensor:
    """For VAEs with a mean and deviation for each channel."""
    mean, deviation = (
        torch.tensor(values).view(-1, *[1] * (latents.dim() - 2)).to(latents.device)
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )
    try:
        return vae.decode((latents * deviation / scaling + mean).to(vae.dtype), return_dict=False)[0]
    finally:
        if hasattr(vae, "clear_cache"):
            vae.clear_cache()  # a causal VAE that fails halfway keeps its frames on the device
