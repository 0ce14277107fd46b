"""Filling and checking an adapter's flat buffer at memory speed."""

import contextlib
import mmap
import os
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch
import xxhash

from lora.errors import AdapterError, listing
from lora.layout import DTYPE_NAMES, Layer, Layout, Part, layout_of, padded

_CHUNK = 1 << 20  # stays in cache between the hash and the value check; the digest depends on it
_LARGE = 4 << 20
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


def allocate(nbytes: int) -> torch.Tensor:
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


def describe(tensors: Mapping[str, torch.Tensor]) -> tuple[Part, ...]:
    return tuple([Part(role, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for role, tensor in tensors.items()])


@torch.inference_mode(False)
@torch.no_grad()
def gather(layers: Sequence[tuple[Layer, Mapping[str, torch.Tensor]]]) -> tuple[Layout, torch.Tensor]:
    """Copy every layer's tensors into one new buffer on the host."""
    layout = layout_of(tuple([layer for layer, _ in layers]))
    by_name = {layer[:2]: tensors for layer, tensors in layers}
    ordered = [by_name[layer[:2]] for layer in layout.layers]
    sources = [ordered[extent.layer][extent.part.role] for extent in layout.extents]
    devices = {source.device for source in sources}
    if any(device.type == "meta" for device in devices):
        raise AdapterError("the adapter's tensors are on the meta device, so they have no values")
    if all(device.type == "cpu" for device in devices) and not all(source.is_contiguous() for source in sources):
        return layout, _copy_each(layout, sources)
    # Join on the accelerator where possible: one transfer and one wait, rather than one for each tensor.
    mixed = len(devices) != 1
    device = torch.device("cpu") if mixed else devices.pop()
    zeros = torch.zeros(padded(1), dtype=torch.uint8, device=device)
    pieces = []
    for source, extent in zip(sources, layout.extents, strict=True):
        if mixed:
            source = source.to(device)
        pieces.append(source.contiguous().view(-1).view(torch.uint8))
        if gap := padded(extent.nbytes) - extent.nbytes:
            pieces.append(zeros[:gap])
    flat = allocate(layout.nbytes)
    if device.type == "cpu":
        torch.cat(pieces, out=flat)
        return layout, flat
    try:
        flat.copy_(torch.cat(pieces))
    except torch.OutOfMemoryError:  # a trainer can fill its device
        torch.cat([piece.cpu() for piece in pieces], out=flat)
    return layout, flat


def _copy_each(layout: Layout, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    """For a rank's shards, which are strided: to join them they would each be copied to fresh pages first.

    NumPy copies, as torch would wake its threads for each tensor, and the ranks of one machine fight over its cores.
    """
    flat = allocate(layout.nbytes)
    into = flat.numpy()
    for source, (_, _, start, nbytes) in zip(sources, layout.extents, strict=True):
        bits = source.detach().view(getattr(torch, f"int{8 * source.itemsize}")).numpy()
        np.copyto(into[start : start + nbytes].view(bits.dtype).reshape(bits.shape), bits)
        into[start + nbytes : start + padded(nbytes)] = 0
    return flat


def examine(layout: Layout, flat: torch.Tensor) -> tuple[str, bool]:
    """The adapter's digest, and whether all its values are finite, from one pass over the bytes."""
    data = flat.numpy()
    chunks = []
    for dtype, (start, stop) in layout.spans.items():
        for at in range(start, stop, _CHUNK):
            chunks.append((dtype, data[at : min(at + _CHUNK, stop)]))
    workers = min(len(chunks) // 32, os.cpu_count() or 1, 8)
    if workers > 1:
        each = -(-len(chunks) // workers)
        batches = [chunks[at : at + each] for at in range(0, len(chunks), each)]
        with ThreadPoolExecutor(workers) as pool:
            results = list(chain.from_iterable(pool.map(_examine, batches)))
    else:
        results = _examine(chunks)
    digest = xxhash.xxh3_128_hexdigest(layout.fingerprint + b"".join(hashed for hashed, _ in results))
    return digest, all(finite for _, finite in results)


def _examine(chunks: Sequence[tuple[str, np.ndarray]]) -> list[tuple[bytes, bool]]:
    return [(xxhash.xxh3_128_digest(chunk.data), is_finite(dtype, chunk)) for dtype, chunk in chunks]


def is_finite(dtype: str, chunk: np.ndarray) -> bool:
    size, exponent = _EXPONENTS[dtype]
    sign = 1 << (8 * size - 1)
    return int(chunk.view(f"i{size}").max()) < exponent and int(chunk.view(f"u{size}").max()) < sign | exponent


def non_finite_error(layout: Layout, flat: torch.Tensor) -> AdapterError:
    data = flat.numpy()
    keys = [
        layout.key(extent)
        for extent in layout.extents
        if not is_finite(extent.part.dtype, data[extent.start : extent.start + extent.nbytes])
    ]
    return AdapterError(f"the adapter has non-finite values (NaN or Inf) in:{listing(keys)}")
