"""Filling and checking an adapter's flat buffer at memory speed."""

import contextlib
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.dlpack import to_dlpack

from lora.buffer.layout import DTYPES, Layer, Layout, Part, padded
from lora.errors import AdapterError, listing

Sources = Sequence[tuple[Layer, Mapping[str, torch.Tensor]]]

_CHUNK_BYTES = 1 << 20  # the digest depends on it
_CHUNKS_A_THREAD = 8  # at least
_LARGE = 4 << 20
_PLAIN = (torch.nn.Parameter, torch.Tensor)
# A float is NaN or Inf when its exponent bits are all set.
_EXPONENTS = {
    "float8_e4m3fn": (1, 0x7F),  # which has no Inf, and one NaN of each sign
    "float8_e5m2": (1, 0x7C),
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80 << 16),
    "float64": (8, 0x7FF << 52),
}

# Fresh pages cost more to fault in than to fill, so the last large buffer to be dropped is kept for the next.
_spare: deque[mmap.mmap] = deque(maxlen=1)


class _Chunk(NamedTuple):
    """A piece of a buffer that fits a processor's cache, and what is copied into it."""

    dtype: str
    start: int  # in bytes
    stop: int
    copies: list[tuple[int, slice, slice]]  # an extent's number, some of its elements, and their places in the chunk
    paddings: list[slice]  # in bytes of the buffer


def allocate(nbytes: int) -> torch.Tensor:
    """Return an uninitialised buffer on the host."""
    if nbytes < _LARGE:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    try:
        pages = _spare.pop()
    except IndexError:
        pages = None
    if pages is None or len(pages) != nbytes:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # a hint that not every kernel takes
            pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, dtype=np.uint8)
    weakref.finalize(array, _spare.append, pages)
    return torch.from_numpy(array)


def free_spare() -> None:
    """Give the system back the pages that were kept for the next buffer."""
    _spare.clear()


def describe(tensors: Mapping[str, torch.Tensor]) -> tuple[Part, ...]:
    """Return a layer's parts, from its tensors by role."""
    return tuple([Part.of(role, tensor.dtype, tensor.shape) for role, tensor in tensors.items()])


@torch.inference_mode(False)
def gather(layers: Sources) -> tuple[Layout, torch.Tensor]:
    """Copy every layer's tensors into one new buffer on the host."""
    layout, sources = _in_order(layers)
    devices = {source.device for source in sources}
    if torch.device("meta") in devices:
        raise AdapterError("the adapter's tensors are on the meta device, so they have no values")
    flat = allocate(layout.nbytes)
    if len(devices) == 1 and not sources[0].is_cpu:
        with contextlib.suppress(torch.OutOfMemoryError):  # a trainer can fill its device
            return layout, flat.copy_(_joined_on_device(layout, sources))
    data = flat.numpy()
    for source, (_, _, start, nbytes) in zip(sources, layout.extents, strict=True):
        bits = _bits_of(source)  # a rank's shards are strided, and are copied only this once
        np.copyto(data[start : start + nbytes].view(bits.dtype).reshape(bits.shape), bits)
        data[start + nbytes : start + padded(nbytes)] = 0
    return layout, flat


def gather_checked(layers: Sources) -> tuple[Layout, torch.Tensor, str]:
    """Return `gather`'s result and the digest, in one pass if the tensors are on the host. Values must be finite."""
    layout, sources = _in_order(layers)
    if not all(source.is_cpu for source in sources):
        layout, flat = gather(layers)
        return layout, flat, checked_digest(layout, flat)
    flat = allocate(layout.nbytes)
    return layout, flat, checked_digest(layout, flat, [_bits_of(source).ravel() for source in sources])


def checked_digest(layout: Layout, flat: torch.Tensor, sources: Sequence[np.ndarray] = ()) -> str:
    """Return the digest from `examine`, refusing values that are not finite."""
    digest, finite = examine(layout, flat, sources)
    if not finite:
        raise non_finite_error(layout, flat)
    return digest


def examine(layout: Layout, flat: torch.Tensor, sources: Sequence[np.ndarray] = ()) -> tuple[str, bool]:
    """Return the adapter's digest, and whether all its values are finite, from one pass over the bytes.

    With `sources`, one flat array for each extent, it fills each chunk first, and so reads it from the cache.
    """
    data, all_chunks = flat.numpy(), _chunks_of(layout)
    hashes, finite = [b""] * len(all_chunks), [False] * len(all_chunks)
    waiting = enumerate(all_chunks)  # the threads share it

    def work() -> None:
        for number, chunk in waiting:
            if sources:
                _fill(data, chunk, sources)
            values = data[chunk.start : chunk.stop]
            finite[number] = _is_plainly_finite(chunk.dtype, values) or is_finite(chunk.dtype, values)
            hashes[number] = xxhash.xxh3_128_digest(values.data)

    threads = min(len(all_chunks) // _CHUNKS_A_THREAD, os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        helpers = [pool.submit(work) for _ in range(threads - 1)]
        work()
    for helper in helpers:
        helper.result()
    return xxhash.xxh3_128_hexdigest(layout.fingerprint + b"".join(hashes)), all(finite)


def is_finite(dtype: str, chunk: np.ndarray) -> bool:
    """Return whether these bytes, read as `dtype`, hold no NaN or Inf."""
    size, exponent = _EXPONENTS[dtype]
    sign = 1 << (8 * size - 1)
    return int(chunk.view(f"i{size}").max()) < exponent and int(chunk.view(f"u{size}").max()) < sign | exponent


def non_finite_error(layout: Layout, flat: torch.Tensor) -> AdapterError:
    """Return the error that names each tensor with a NaN or an Inf."""
    data = flat.numpy()
    keys = [
        layout.key(extent)
        for extent in layout.extents
        if not is_finite(extent.part.dtype, data[extent.start : extent.start + extent.nbytes])
    ]
    return AdapterError(f"the adapter has non-finite values (NaN or Inf) in:{listing(keys)}")


def _in_order(layers: Sources) -> tuple[Layout, list[torch.Tensor]]:
    """Return the layout, and the tensor for each of its extents."""
    layout, places = _arranged(tuple([layer for layer, _ in layers]))
    return layout, [layers[number][1][role] for number, role in places]


@functools.lru_cache(maxsize=16)
def _arranged(layers: tuple[Layer, ...]) -> tuple[Layout, list[tuple[int, str]]]:
    """Return the layout, and each extent's layer number and role. A trainer gives the same layers at every step."""
    layout = Layout(layers)
    numbers = {layer[:2]: number for number, layer in enumerate(layers)}
    return layout, [(numbers[layout.layers[extent.layer][:2]], extent.part.role) for extent in layout.extents]


@torch.no_grad()
def _joined_on_device(layout: Layout, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    """Build the buffer on the tensors' device, so that there is one transfer and one wait for all of them."""
    zeros = torch.zeros(padded(1), dtype=torch.uint8, device=sources[0].device)
    pieces = []
    for source, extent in zip(sources, layout.extents, strict=True):
        pieces.append(source.contiguous().view(-1).view(torch.uint8))
        if gap := padded(extent.nbytes) - extent.nbytes:
            pieces.append(zeros[:gap])
    return torch.cat(pieces)


class _Exported:
    """A tensor for `np.from_dlpack`, which takes twice as long over the tensor itself."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self.tensor)


def _bits_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's bits as a NumPy array, with no copy if it is a plain one on the host.

    NumPy does the copying, as torch would wake its threads for each tensor, and a machine's ranks share its cores.
    `Tensor.numpy` will not do: it fixes the size of the storage for good, and FSDP resizes its own to free them.
    """
    if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.is_neg():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    elif not tensor.untyped_storage().nbytes():
        raise AdapterError("the adapter's tensors have been freed, as FSDP frees what it gathers, and have no values")
    if tensor.dtype is torch.bfloat16:  # which NumPy lacks
        tensor = tensor.view(torch.int16)
    return np.from_dlpack(_Exported(tensor))


@functools.lru_cache(maxsize=16)
def _chunks_of(layout: Layout) -> list[_Chunk]:
    """Split a layout's buffer into chunks, each with the copies that fill it."""
    by_dtype = {
        dtype: [_Chunk(dtype, at, min(at + _CHUNK_BYTES, stop), [], []) for at in range(start, stop, _CHUNK_BYTES)]
        for dtype, (start, stop) in layout.spans.items()
    }
    for number, (_, part, start, nbytes) in enumerate(layout.extents):
        chunks = by_dtype[part.dtype]
        size = DTYPES[part.dtype].itemsize
        at, stop = start, start + nbytes
        while at < stop:
            chunk = chunks[(at - chunks[0].start) // _CHUNK_BYTES]
            end = min(stop, chunk.stop)
            elements = slice((at - start) // size, (end - start) // size)
            places = slice((at - chunk.start) // size, (end - chunk.start) // size)
            chunk.copies.append((number, elements, places))
            at = end
        if padded(nbytes) > nbytes:  # chunks are aligned, so the padding lies in the last one
            chunk.paddings.append(slice(stop, start + padded(nbytes)))
    return [chunk for chunks in by_dtype.values() for chunk in chunks]


def _fill(data: np.ndarray, chunk: _Chunk, sources: Sequence[np.ndarray]) -> None:
    values = data[chunk.start : chunk.stop].view("int16" if chunk.dtype == "bfloat16" else chunk.dtype)
    for number, elements, places in chunk.copies:
        values[places] = sources[number][elements]
    for place in chunk.paddings:
        data[place] = 0


def _is_plainly_finite(dtype: str, chunk: np.ndarray) -> bool:
    """Return whether every value is under 2, in one quick pass: then none has the exponent's top bit."""
    size, _ = _EXPONENTS[dtype]
    top_bits = sum(1 << (end - 2) for end in range(8 * size, 65, 8 * size))  # of each value in a word
    return not int(np.bitwise_or.reduce(chunk.view(np.uint64))) & top_bits
