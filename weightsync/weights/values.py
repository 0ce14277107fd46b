"""Hashing a tensor's bytes and looking for NaN in one pass, a block at a time so that each is read from memory once."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from lora.flat import is_finite
from weightsync.base_tensors import hasher_for
from weightsync.weights.manifest import FLOATS

_BLOCK = 1 << 20


class TensorHasher:
    """For one tensor, whose bytes it is shown in order."""

    def __init__(self, dtype: str, shape: Sequence[int]) -> None:
        self.finite = True
        self._dtype = dtype
        self._hasher = hasher_for(shape)

    @property
    def digest(self) -> str:
        return self._hasher.hexdigest()

    def see(self, data: np.ndarray) -> None:
        for block in blocks(data):
            self._hasher.update(block.data)
            self.finite = self.finite and (self._dtype not in FLOATS or is_finite(self._dtype, block))


def blocks(data: np.ndarray) -> Iterator[np.ndarray]:
    return (data[at : at + _BLOCK] for at in range(0, len(data), _BLOCK))


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """Of a host tensor, in order. They are its own memory if it is contiguous."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
