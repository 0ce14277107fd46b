"""Noise that depends on a sample's identity alone: not on its batch, its replica, the device or the release."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch

START = -1  # the draw for the starting latent; a step's draw is its index


def key(seed: int, group: int, member: int, draw: int) -> int:
    text = f"lorasync noise 1: {seed} {group} {member} {draw}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def normal(seed: int, samples: Sequence[tuple[int, int]], draw: int, shape: Sequence[int]) -> torch.Tensor:
    """One float32 draw on the host for each (group, member)."""
    noise = np.empty((len(samples), *shape), dtype=np.float32)
    for row, (group, member) in enumerate(samples):
        # NumPy has frozen RandomState's streams. Torch's keep only 32 bits of a seed, and vary with the processor.
        noise[row] = np.random.RandomState(np.random.PCG64(key(seed, group, member, draw))).standard_normal(shape)
    return torch.from_numpy(noise)
