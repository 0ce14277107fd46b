"""Noise that depends on a sample's identity alone: not on its batch, its replica, the device or the release."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

START = -1  # the draw for the starting latent; a step's draw is its index
UNSEEDED = -2  # for whatever a stock pipeline draws without the generator that it was given


class NoiseKey(NamedTuple):
    seed: int
    group: int
    member: int

    @classmethod
    def of(cls, seed: int, own_seed: bool, group: int, member: int) -> "NoiseKey":
        """A prompt that has a seed to itself is the first prompt of a request with that seed."""
        return cls(seed, 0 if own_seed else group, member)


def key(seed: int, group: int, member: int, draw: int) -> int:
    text = f"lorasync noise 1: {seed} {group} {member} {draw}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def normal(samples: Sequence[tuple[int, int, int]], draw: int, shape: Sequence[int]) -> torch.Tensor:
    """One float32 draw on the host for each (seed, group, member)."""
    noise = np.empty((len(samples), *shape), dtype=np.float32)
    for row, (seed, group, member) in enumerate(samples):
        # NumPy has frozen RandomState's streams. Torch's keep only 32 bits of a seed, and vary with the processor.
        noise[row] = np.random.RandomState(np.random.PCG64(key(seed, group, member, draw))).standard_normal(shape)
    return torch.from_numpy(noise)
