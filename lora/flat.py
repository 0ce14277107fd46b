"""Filling and checking an adapter's flat buffer at memory speed."""

import contextlib
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import xxhash

from lora import chunks
from lora.errors import AdapterError, listing
from lora.layout import Layer, Layout, Part, padded

Sources = Sequence[tuple[Layer, Mapping[str, torch.Tensor]]]

_CHUNKS_A_THREAD = 8  # at least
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


def free_spare() -> None:
    """Give the system back the pages that were kept for the next buffer."""
    _spare.clear()


def describe(tensors: Mapping[str, torch.Tensor]) -> tuple[Part, ...]:
    return tuple([Part.of(role, tensor.dtype, tensor.shape) for role, tensor in tensors.items()])


def gather(layers: Sources) -> tuple[Layout, torch.Tensor]:
    """Copy every layer's tensors into one new buffer on the host."""
    layout, sources = _in_order(layers)
    return layout, _joined(layout, sources)


def gather_checked(layers: Sources) -> tuple[Layout, torch.Tensor, str]:
    """`gather`, with the digest. It refuses values that are not finite."""
    layout, sources = _in_order(layers)
    if all(map(chunks.can_copy, sources)):
        flat = allocate(layout.nbytes)
        return layout, flat, checked_digest(layout, flat, chunks.Copier(sources, flat).fill)
    flat = _joined(layout, sources)
    return layout, flat, checked_digest(layout, flat)


def checked_digest(layout: Layout, flat: torch.Tensor, fill: Callable[[chunks.Chunk], None] | None = None) -> str:
    """`examine`, refusing values that are not finite."""
    digest, finite = examine(layout, flat, fill)
    if not finite:
        raise non_finite_error(layout, flat)
    return digest


def _in_order(layers: Sources) -> tuple[Layout, list[torch.Tensor]]:
    """The layout, and the tensor for each of its extents."""
    layout, places = _arranged(tuple([layer for layer, _ in layers]))
    return layout, [layers[number][1][role] for number, role in places]


@functools.lru_cache(maxsize=16)
def _arranged(layers: tuple[Layer, ...]) -> tuple[Layout, list[tuple[int, str]]]:
    """A trainer gives the same layers at every step. For each extent: which of them has it, and as what role."""
    layout = Layout(layers)
    numbers = {layer[:2]: number for number, layer in enumerate(layers)}
    return layout, [(numbers[layout.layers[extent.layer][:2]], extent.part.role) for extent in layout.extents]


@torch.inference_mode(False)
@torch.no_grad()
def _joined(layout: Layout, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    devices = {source.device for source in sources}
    if any(device.type == "meta" for device in devices):
        raise AdapterError("the adapter's tensors are on the meta device, so they have no values")
    if all(device.type == "cpu" for device in devices) and not all(source.is_contiguous() for source in sources):
        return _copy_each(layout, sources)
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
        return flat
    try:
        flat.copy_(torch.cat(pieces))
    except torch.OutOfMemoryError:  # a trainer can fill its device
        torch.cat([piece.cpu() for piece in pieces], out=flat)
    return flat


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


def examine(layout: Layout, flat: torch.Tensor, fill: Callable[[chunks.Chunk], None] | None = None) -> tuple[str, bool]:
    """The adapter's digest, and whether all its values are finite, from one pass over the bytes.

    `fill` writes each chunk just before it is read, so that it is read from the processor's cache.
    """
    data, all_chunks = flat.numpy(), chunks.of(layout)
    hashes, finite = [b""] * len(all_chunks), [False] * len(all_chunks)
    waiting = enumerate(all_chunks)  # the threads share it

    def work() -> None:
        for number, chunk in waiting:
            if fill:
                fill(chunk)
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


def _is_plainly_finite(dtype: str, chunk: np.ndarray) -> bool:
    """One quick pass that settles it when every value is under 2: then none has the exponent's top bit."""
    size, _ = _EXPONENTS[dtype]
    top_bits = sum(1 << (end - 2) for end in range(8 * size, 65, 8 * size))  # of each value in a word
    return not int(np.bitwise_or.reduce(chunk.view(np.uint64))) & top_bits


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
