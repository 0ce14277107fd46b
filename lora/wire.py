"""An adapter as a description and raw bytes, for the package that carries and stores them."""

import os
import warnings

import numpy as np
import torch

from lora import flat
from lora.adapter import Adapter, buffer_in, from_verified, layout_in
from lora.errors import AdapterError
from lora.formats import writing
from lora.layout import decode_layout


def to_bytes(adapter: Adapter) -> tuple[bytes, np.ndarray]:
    """The layout, and a read-only view of the adapter's own buffer."""
    buffer = buffer_in(adapter).numpy()
    buffer.flags.writeable = False
    return layout_in(adapter).encoded, buffer


def format_of(adapter: Adapter) -> int:
    """The oldest stored format that can hold the adapter's layout."""
    return layout_in(adapter).format


def from_bytes(encoded: bytes, buffer: np.ndarray, digest: str) -> Adapter:
    """An adapter that reads from `buffer` without copying it, once the bytes are shown to have `digest`."""
    layout = decode_layout(encoded)
    if buffer.nbytes != layout.nbytes:
        raise AdapterError(f"the buffer has {buffer.nbytes:,} bytes where its layout needs {layout.nbytes:,}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to an adapter
        tensor = torch.from_numpy(buffer)
    found, finite = flat.examine(layout, tensor)
    if found != digest:
        raise AdapterError(f"the bytes have the digest {found}, not {digest}")
    if not finite:
        raise flat.non_finite_error(layout, tensor)
    return from_verified(layout, tensor, "lorasync", found)


def write_file(adapter: Adapter, path: str | os.PathLike[str]) -> None:
    """Write any adapter, whatever its dialect, so that `Adapter.load` returns it with the same digest."""
    writing.write_native(layout_in(adapter), buffer_in(adapter), path)
