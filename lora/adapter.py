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

from lora.averaging import interpolated
from lora.buffer import flat
from lora.buffer.layout import Layout, decode_layout
from lora.errors import AdapterError, brief_errors
from lora.formats import reading, state_dict, writing
from lora.peft import marks
from lora.peft.snapshot import snapshot


@brief_errors
class Adapter:
    """An immutable LoRA adapter: its tensors with their names and scales, held in one buffer on the host.

    Get one from `Adapter.from_peft`, `Adapter.from_state_dict` or `Adapter.load`, and do not call the constructor. An
    adapter is not tied to a model. Pass it to `weightsync.pack` to send it to an engine, or to `Manager.add` to apply
    it to a model in this process.
    """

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
        """Copy an adapter out of a live PEFT model. Later training does not change the copy.

        - Under FSDP2 or DeepSpeed's ZeRO-3, call this on every rank, because it gathers the shards.
        - Under FSDP1, call it inside `summon_full_params`.
        - If the adapter has `modules_to_save`, first pass the model to `weightsync.pack_weights` or
          `weightsync.publish_weights`, which sends those modules as weights. This method then takes the LoRA.

        Args:
            model: A module, a pipeline, or a `dict` or `ModuleDict` of components. Every component that has the adapter
                is included.
            adapter_name: The adapter's name in PEFT. If you leave it out, the adapter named `"default"` is taken, and
                it must be switched on. An adapter that you name may be switched off.
            component: For a pipeline, the only component to take. For a single module, the pipeline component that it
                stands for, such as `"transformer_2"`.
            dtype: The dtype to cast the tensors to. By default they keep their dtype. Under FSDP's mixed precision, an
                engine that was made with `like` casts them itself. For any other engine, pass the `param_dtype`.

        Raises:
            AdapterError: The model has no such adapter, the adapter uses an unsupported PEFT feature, or it contains
                NaN or Inf.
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
        """Make an adapter from a copy of the tensors in a state dict.

        16-bit tensors will compute in the dtype of the layer that they adapt, as they do in diffusers. If your trainer
        has 16-bit LoRA tensors, use `from_peft` instead, which makes them compute as they do on the trainer.

        Args:
            tensors: The tensors by name. The keys may follow any supported convention, such as PEFT's, diffusers',
                kohya's or ComfyUI's.
            config: The contents of PEFT's `adapter_config.json`, or a `peft.LoraConfig`. It supplies alpha. If neither
                the config nor the tensors state an alpha, the scale is 1.
            adapter_name: The adapter to take if the keys hold several, as in `lora_A.NAME.weight`.
            component: The pipeline component that the adapter is for. It is needed if the adapter fits two components,
                as with Wan 2.2's experts. If every key begins with this name, that prefix is removed.

        Raises:
            AdapterError: The tensors or the config are malformed or unsupported, or a tensor contains NaN or Inf.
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
        """Read an adapter from a folder, a `.safetensors` file or the Hugging Face Hub.

        Pickled files, such as `.bin` and `.pt`, are never loaded, because they can run code.

        Args:
            source: The path of a folder or a `.safetensors` file, or a hub id.
            weight_name: The file to read, if the folder or the hub repository has several.
            adapter_name: The adapter to take if the source has several. PEFT saves every adapter except `"default"` in
                a subfolder with the adapter's name, and this selects that subfolder. It also selects among keys such as
                `lora_A.NAME.weight`. If you name a file too, the file is read from the subfolder beside it. If you name
                a file and there is no such subfolder and no adapter name in the keys, `adapter_name` is ignored.
            component: The pipeline component that the adapter is for. It is needed if the adapter fits two components,
                as with Wan 2.2's experts. If every key begins with this name, that prefix is removed.

        Raises:
            AdapterError: The adapter cannot be found or read, is unsupported or too large, or contains NaN or Inf.
        """
        adapter = cls._from_layers(*reading.read(source, weight_name, adapter_name, component))
        marks.note_reading(adapter.digest, adapter._layout, adapter._buffer)
        return adapter

    @classmethod
    def _from_layers(cls, layers: flat.Sources, dialect: str) -> Self:
        layout, buffer, digest = flat.gather_checked(layers)
        return cls(layout, buffer, dialect, _digest=digest)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's format: `adapter_model.safetensors` and `adapter_config.json`.

        An adapter that PEFT would not load to the same effect is refused before anything is written. That applies to
        LoKr, to dense changes such as `.diff`, and to layer names that are flattened (as kohya's are), fused, or from a
        model's original code base.

        Existing files with the same names are overwritten, but no other file is deleted. The folder is therefore
        refused if another adapter's files would remain in it and be mistaken for this adapter.

        Args:
            folder: The folder to write to. If the adapter covers several components, each gets its own subfolder.

        Raises:
            AdapterError: PEFT could not load this adapter, or another adapter's files would remain in the folder.
        """
        components = {layer.component for layer in self._layout.layers}
        self._refuse_other_adapters(reading.left_by_save(Path(folder), components))
        writing.write_peft(self._layout, self._buffer, folder)

    def save_diffusers(self, path: str | os.PathLike[str], *, component: str | None = None) -> None:
        """Write the adapter as one file for a diffusers pipeline's `load_lora_weights`.

        An adapter that diffusers would not load to the same effect is refused before anything is written. That applies
        to the same kinds of adapter as in `save`, and also to text encoders other than CLIP and to components that no
        diffusers loader looks for.

        diffusers loads each of Wan 2.2's two experts from its own file. Call this method once with
        `component="transformer"` and once with `component="transformer_2"`, using different paths. Load the second file
        with `load_into_transformer_2=True`.

        Args:
            path: The `.safetensors` file to write, or a folder in which to write `pytorch_lora_weights.safetensors`.
            component: The component to write the layers for, such as `"transformer"` or `"unet"`. It is needed if the
                adapter does not name its component, as when it was taken from a single module. If the adapter covers
                both of Wan 2.2's experts, this selects the expert to write.

        Raises:
            AdapterError: diffusers could not load this adapter, or the folder holds a different adapter in PEFT's
                format, which `load` would read instead.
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
        """A hash of the adapter's names, values and scales. It detects accidental changes, but is not a signature."""
        return self._digest

    @property
    def dialect(self) -> str:
        """The key convention that the adapter was read from, such as `"peft"` or `"kohya"`.

        The digest does not depend on the dialect.
        """
        return self._dialect

    @property
    def nbytes(self) -> int:
        """The size of the adapter's buffer in bytes, including padding."""
        return self._layout.nbytes

    @property
    def ranks(self) -> dict[str, int]:
        """The rank of each layer, by the layer's path.

        A LoKr layer reports the highest rank that its shapes allow. A layer with only a dense change reports 0.
        """
        return {layer.path: layer.rank for layer in self._layout.layers}

    @property
    def scales(self) -> dict[str, float]:
        """The factor that multiplies each layer's `B(A(x))`, by the layer's path. In plain LoRA it is alpha / rank."""
        return {layer.path: layer.scale for layer in self._layout.layers}

    def __repr__(self) -> str:
        return f"Adapter({len(self._layout.layers)} layers, {self.nbytes:,} bytes, digest {self.digest[:12]})"

    def lerp(self, other: "Adapter", weight: float) -> Self:
        """Return the adapter whose tensors are `(1 - weight) * self + weight * other`, as `torch.lerp` computes them.

        Use it for a moving average, as in `ema = ema.lerp(Adapter.from_peft(model), 1 - decay)`. It averages A and B
        separately, as an EMA of a trainer's parameters does, so it does not merge two unrelated LoRAs. 16-bit tensors
        become float32, because small steps would otherwise be rounded away.

        Args:
            other: An adapter with the same layers, ranks and scales. Its dtypes may differ.
            weight: How far to move towards `other`, from 0 to 1.

        Raises:
            AdapterError: The adapters differ in their layers, ranks or scales.
        """
        if not isinstance(other, Adapter):
            raise TypeError(f"expected a lora.Adapter, not a {type(other).__name__}; see Adapter.from_peft")
        layers = interpolated(self._layout, self._buffer, other._layout, other._buffer, weight)
        return self._from_layers(layers, self._dialect)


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
