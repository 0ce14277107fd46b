"""Cutting a run of tensors' bytes into buckets. A bucket does not care what it holds: it is a list of byte arrays."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np

from weightsync.weights.manifest import Piece

BUCKET_BYTES = 64 << 20
_GRAIN = 64  # no cut falls inside a value

Bucket = list[np.ndarray]
Held = TypeVar("Held")  # a bucket, or a ref to one


class BucketWriter(Generic[Held]):
    """Each full bucket goes to `put`, and what that returns is appended to `held`.

    The arrays are not copied here, so they must keep their values until then.
    """

    def __init__(self, put: Callable[[Bucket], Held], held: Iterable[Held] = ()) -> None:
        self.held = list(held)
        self._put = put
        self._open: Bucket = []
        self._room = BUCKET_BYTES

    def add(self, data: np.ndarray) -> list[Piece]:
        """Where these bytes will be."""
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
