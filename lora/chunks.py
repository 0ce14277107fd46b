"""A layout's buffer in pieces that fit a processor's cache, and copying tensors into it a piece at a time."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lora.layout import Layout, padded

_BYTES = 1 << 20  # the digest depends on it


class Chunk(NamedTuple):
    """Places are in bytes from the start of the buffer."""

    dtype: str
    start: int
    stop: int
    copies: list[tuple[int, int, int, int]]  # an extent's number, how far into it, the place, and the length
    gaps: list[tuple[int, int]]  # the place and length of each padding


@functools.lru_cache(maxsize=16)
def of(layout: Layout) -> list[Chunk]:
    chunks = {
        dtype: [Chunk(dtype, at, min(at + _BYTES, stop), [], []) for at in range(start, stop, _BYTES)]
        for dtype, (start, stop) in layout.spans.items()
    }
    for number, (_, part, start, nbytes) in enumerate(layout.extents):
        own, at, stop = chunks[part.dtype], start, start + nbytes
        while at < stop:
            chunk = own[(at - own[0].start) // _BYTES]
            length = min(stop, chunk.stop) - at
            chunk.copies.append((number, at - start, at, length))
            at += length
        if gap := padded(nbytes) - nbytes:  # chunks are aligned, so it lies in one
            chunk.gaps.append((stop, gap))
    return [chunk for own in chunks.values() for chunk in own]


class Copier:
    """It copies by address, as making a view of each tensor would take a quarter as long as copying it."""

    def __init__(self, sources: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
        """There is one source for each extent, and `can_copy` holds for each."""
        self._flat = flat
        self._storages = [source.untyped_storage() for source in sources]  # should another thread swap a `.data`
        self._addresses = [source.data_ptr() for source in sources]

    def fill(self, chunk: Chunk) -> None:
        base = self._flat.data_ptr()
        for number, offset, place, length in chunk.copies:
            ctypes.memmove(base + place, self._addresses[number] + offset, length)
        for place, length in chunk.gaps:
            ctypes.memset(base + place, 0, length)


def can_copy(tensor: torch.Tensor) -> bool:
    """Whether its values are simply the bytes at its address on the host. FSDP frees storage under its tensors."""
    if type(tensor) not in (torch.nn.Parameter, torch.Tensor) or not tensor.is_cpu:
        return False
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    return tensor.is_contiguous() and not tensor.is_neg() and end <= tensor.untyped_storage().nbytes()
