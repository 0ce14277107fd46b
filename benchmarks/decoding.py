"""Decoding one picture with the shortcuts, on a VAE of SD3's size with random weights."""

from collections.abc import Iterator

import diffusers
import torch

import rollout
from benchmarks import models
from benchmarks.timing import Row, interleave, keeping_shortcuts


def run(device: torch.device) -> Iterator[Row]:
    """The engines share one pipeline, which has no adapter and never sleeps."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
    pipeline = models.sd3(device, vae=diffusers.AutoencoderKL(**blocks, **sizes, shift_factor=0.0))
    plain, quick = (rollout.Engine(pipeline, device=device, shortcuts=on) for on in (False, True))
    side = 1024 if device.type == "cuda" else 256
    batch = plain.generate(rollout.Request("a", steps=2, seed=0, guidance_scale=1, height=side, width=side))
    contenders = {
        "plain": lambda: plain.decode(batch, batch.final_latents),
        "quick": lambda: quick.decode(batch, batch.final_latents),
    }
    with keeping_shortcuts(quick):
        times = interleave(contenders, 9)
    gaps = (contenders["quick"]().float() - batch.media).abs()
    print(f"Decoded with shortcuts: mean {gaps.mean():.2g}, largest {gaps.max():.0f} of 255", flush=True)
    yield Row(f"Decoding a picture of {side} pixels a side, with shortcuts", "without", times["quick"], times["plain"])
