"""An adapter as a value: checked, immutable, and independent of any model."""

import contextlib
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lora.buffer import flat
from lora.buffer.layout import Layout, decode_layout
from lora.errors import AdapterError, brief_errors
from lora.formats import reading, state_dict, writing
from lora.peft import marks
from lora.peft.snapshot import snapshot


@brief_errors
class Adapter:
    """LoRA tensors with their names and scales, held in one buffer on the host. Make one with a class method."""

    def __init__(self, layout: Layout, buffer: torch.Tensor, dialect: str, *, _digest: str | None = None) -> None:
        self._layout = layout
        self._buffer = buffer
        self._dialect = dialect
        self._digest = _digest or flat.checked_digest(layout, buffer)

    @classmethod
    def from_peft(
        cls,
        model: Any,
        adapter_name: str | None = None,
        *,
        component: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Snapshot a live PEFT model, or every component of a pipeline that has the adapter.

        `model` is the module or the pipeline. With no `adapter_name` it takes "default", which must be switched on; one
        that is named need not be. `component` picks one part of a pipeline, or says which part a lone module is.
        `dtype` casts the factors: give the trainer's mixed-precision dtype, where it has one.

        Under FSDP2 this gathers shards, so every rank must call it. A model with `modules_to_save` is refused until
        `weightsync.pack_weights` or `publish_weights` has taken those from it.
        """
        name = "default" if adapter_name is None else adapter_name
        layers = snapshot(model, name, component, dtype, to_push=True, must_be_on=adapter_name is None)
        adapter = cls._from_layers(layers, "peft")
        marks.record_snapshot(model, adapter.digest, name, component, dtype)
        return adapter

    @classmethod
    def from_state_dict(
        cls,
        tensors: Mapping[str, torch.Tensor],
        config: Mapping[str, Any] | None = None,
        *,
        adapter_name: str | None = None,
        component: str | None = None,
    ) -> Self:
        """Copy `tensors`, a state dict in any known dialect, or raise `AdapterError`.

        `config` is the dict in PEFT's adapter_config.json. `adapter_name` picks one adapter of several, and `component`
        says which part of a pipeline it is for. 16-bit tensors compute in the dtype of the layer that they adapt.
        """
        adapter = cls._from_layers(*state_dict.parse(tensors, config, adapter_name, component))
        marks.note_reading(adapter.digest, adapter._layout, adapter._buffer)
        return adapter

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        weight_name: str | None = None,
        adapter_name: str | None = None,
        component: str | None = None,
    ) -> Self:
        """Read `source`, which is a folder, a .safetensors file or a hub id, or raise `AdapterError`.

        `weight_name` picks one file of several, and `adapter_name` the subfolder in which PEFT keeps that adapter.
        `component` says which part of a pipeline it is for. A pickle is never loaded.
        """
        adapter = cls._from_layers(*reading.read(source, weight_name, adapter_name, component))
        marks.note_reading(adapter.digest, adapter._layout, adapter._buffer)
        return adapter

    @classmethod
    def _from_layers(cls, layers: flat.Sources, dialect: str) -> Self:
        layout, buffer, digest = flat.gather_checked(layers)
        return cls(layout, buffer, dialect, _digest=digest)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter to `folder` as PEFT loads it. Several components get one subfolder each.

        Raises `AdapterError`, before it writes anything, for what PEFT could not load, and where another adapter's
        files would be left in the folder and be taken for this one's.
        """
        components = {layer.component for layer in self._layout.layers}
        self._refuse_other_adapters(reading.left_by_save(Path(folder), components))
        writing.write_peft(self._layout, self._buffer, folder)

    def save_diffusers(self, path: str | os.PathLike[str], *, component: str | None = None) -> None:
        """Write what a pipeline's `load_lora_weights` loads to `path`, a .safetensors file or a folder.

        Of an adapter for both of Wan 2.2's experts, `component` picks one's part.
        Raises `AdapterError`, before it writes anything, for what that would drop or could not load, and for a folder
        in which `save` has left another adapter that `load` would prefer.
        """
        if os.path.isfile(preferred := Path(path, writing.PEFT_FILE)):
            self._refuse_other_adapters([preferred])
        writing.write_diffusers(self._layout, self._buffer, path, component)

    def _refuse_other_adapters(self, files: list[Path]) -> None:
        for file in files:
            with contextlib.suppress(AdapterError):
                if self.load(file).digest == self.digest:
                    continue
            raise AdapterError(f"{file} is another adapter's, and would pass for this one; remove it or save elsewhere")

    @property
    def digest(self) -> str:
        """A hash of names, values and scales. It detects accidents; it is not a signature."""
        return self._digest

    @property
    def dialect(self) -> str:
        """The key convention that it was read from, such as "peft" or "kohya". The digest does not depend on it."""
        return self._dialect

    @property
    def nbytes(self) -> int:
        """The size of its buffer, padding included."""
        return self._layout.nbytes

    @property
    def ranks(self) -> dict[str, int]:
        """Each layer's rank, by its path; for LoKr the most that it can be, and 0 where there are no factors."""
        return {layer.path: layer.rank for layer in self._layout.layers}

    @property
    def scales(self) -> dict[str, float]:
        """The factor on each layer's B(A(x)), by its path: alpha / rank in plain LoRA."""
        return {layer.path: layer.scale for layer in self._layout.layers}

    def __repr__(self) -> str:
        return f"Adapter({len(self._layout.layers)} layers, {self.nbytes:,} bytes, digest {self.digest[:12]})"


class Zeros:
    """A test of which of an adapter's layers, by their numbers in its layout, are zero. It reads only when asked."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def is_zero(self, number: int) -> bool:
        """Return whether every tensor of a layer is zero. A new weight of zeros is a change, and does not count."""
        parts = self._layers[number]
        return "whole" not in parts and not any(tensor.any() for tensor in parts.values())

    def is_untrained(self, number: int) -> bool:
        """Return whether that layer has a B, and it is zero."""
        return "up" in self._layers[number] and not self._layers[number]["up"].any()

    @functools.cached_property
    def _layers(self) -> list[dict[str, torch.Tensor]]:
        return self._adapter._layout.views(self._adapter._buffer)


def layout_in(adapter: Adapter) -> Layout:
    """Return the layout, which says where each of the adapter's tensors lies in its buffer."""
    return adapter._layout


def buffer_in(adapter: Adapter) -> torch.Tensor:
    """Return the adapter's own bytes, not a copy. Nothing may write to them."""
    return adapter._buffer


def from_trainer(tensors: Mapping[str, torch.Tensor], config: Mapping[str, Any]) -> Adapter:
    """Return the adapter that `from_peft` would take from the trainer whose state dict this is."""
    layers, dialect = state_dict.parse(tensors, config, None, None)
    return Adapter._from_layers([(layer.unflagged, parts) for layer, parts in layers], dialect)


def to_bytes(adapter: Adapter) -> tuple[bytes, np.ndarray]:
    """Return the encoded layout, and a read-only view of the adapter's own buffer."""
    buffer = adapter._buffer.numpy()
    buffer.flags.writeable = False
    return adapter._layout.encoded, buffer


def from_bytes(encoded: bytes, buffer: np.ndarray, digest: str) -> Adapter:
    """Return an adapter that reads from `buffer` without copying it, after checking that the bytes have `digest`."""
    layout = decode_layout(encoded)
    if buffer.nbytes != layout.nbytes:
        raise AdapterError(f"the buffer has {buffer.nbytes:,} bytes where its layout needs {layout.nbytes:,}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to an adapter
        tensor = torch.from_numpy(buffer)
    actual, finite = flat.examine(layout, tensor)
    if actual != digest:
        raise AdapterError(f"the bytes have the digest {actual}, not {digest}")
    if not finite:
        raise flat.non_finite_error(layout, tensor)
    return Adapter(layout, tensor, "lorasync", _digest=actual)


def write_native(adapter: Adapter, path: str | os.PathLike[str]) -> None:
    """Write any adapter, whatever its dialect, so that `Adapter.load` returns it with the same digest."""
    writing.write_native(adapter._layout, adapter._buffer, path)
