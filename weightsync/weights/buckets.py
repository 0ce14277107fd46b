"""The bytes of an update of weights: cutting them into buckets, and hashing each tensor's on the way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch

from lora.buffer.flat import is_finite
from weightsync.base import hasher_for
from weightsync.weights.manifest import FLOATS, Piece

BUCKET_BYTES = 64 << 20
_GRAIN = 64  # no cut falls inside a value
_BLOCK = 1 << 20

Bucket = list[np.ndarray]
Held = TypeVar("Held")  # a bucket, or a ref to one


class BucketWriter(Generic[Held]):
    """A cutter of bytes into buckets. Each full one goes to `put`, and what that returns is appended to `held`.

    The arrays are not copied here, so they must keep their values until then.
    """

    def __init__(self, put: Callable[[Bucket], Held], held: Iterable[Held] = ()) -> None:
        self.held = list(held)
        self._put = put
        self._open: Bucket = []
        self._room = BUCKET_BYTES

    def add(self, data: np.ndarray) -> list[Piece]:
        """Append the bytes, and return the pieces that say where they will be."""
        pieces = []
        while len(data):
            size = len(data) if len(data) <= self._room else self._room - self._room % _GRAIN
            if size:
                pieces.append(Piece(len(self.held), len(self._open), size))
                self._open.append(data[:size])
                self._room -= size
                data = data[size:]
            if self._room < _GRAIN:
                self.flush()
        return pieces

    def flush(self) -> None:
        if self._open:
            self.held.append(self._put(self._open))
        self._open, self._room = [], BUCKET_BYTES


class TensorHasher:
    """The digest of one tensor and whether it is finite, from bytes that are passed to `see` in order."""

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
    """Return a host tensor's bytes in order. They are its own memory if it is contiguous."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
