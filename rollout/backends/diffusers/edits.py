"""Noticing what the owner of a pipeline does to it behind its engine, so that labels and caches can follow.

A tensor is known by its shape, its dtype, torch's count of writes to it, and a value from each of its rows and columns.
The values are needed because a write through `.data`, as in PEFT's hotswap or textual inversion, is not counted.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from lora import AdapterError
from lora.names import components_of, modules_in
from rollout.result import base_weights
from rollout.result.base_weights import tokenizers_of
from rollout.result.policy import Base, Weight
from sleepwake.offload import foreign_offload


class _Place(NamedTuple):
    component: str
    module: nn.Module
    name: str
    in_lora: bool


_Tensors = Mapping[_Place, Tensor]


class EditWatcher:
    """Finds which of a pipeline's components have been replaced or written to, from a sample of their values."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        # Other libraries' offloading may leave a tensor with no values between calls.
        self._unreadable = {name for name, root in components_of(pipeline).items() if foreign_offload(root)}
        self._tokenizers = tokenizers_of(pipeline)
        self._signatures = self._read(dict(self._tensors()))
        self._expected: set[_Place] = set()
        self._edited: set[str] | None = None

    @property
    def expecting(self) -> bool:
        """Whether some pushed tensors have yet to be seen by `look`."""
        return bool(self._expected)

    def expect(self, pushed: Mapping[int, Tensor | None]) -> None:
        """Accept tensors that the engine itself has changed. `pushed` has each one's host copy, by the tensor's id.

        A push takes no device memory, so the copies are read. One that has none is taken as the next look finds it.
        """
        tensors = {place: tensor for place, tensor in self._tensors() if id(tensor) in pushed}
        copies = {}
        for place, tensor in tensors.items():
            copy = pushed[id(tensor)]
            if copy is None:
                self._expected.add(place)
            else:
                copies[place] = copy
        self._signatures |= self._read({place: tensors[place] for place in copies}, copies)

    def look(self) -> set[str] | None:
        """Return the components that were replaced or written to. They are reported again until `forget`.

        The result is None if nothing has changed, and empty if only a loaded LoRA has.
        """
        before = self._signatures
        now = self._read(dict(self._tensors()))
        tokenizers = tokenizers_of(self._pipeline)
        changed = {place for place, _ in before.items() ^ now.items()} - self._expected
        replaced = {name for name, tokenizer in tokenizers.items() if tokenizer is not self._tokenizers.get(name)}
        self._signatures, self._tokenizers, self._expected = now, tokenizers, set()
        if changed or replaced:
            written = {place.component for place in changed if not place.in_lora}
            self._edited = written.union(replaced, self._edited or ())
        return self._edited

    def suspect_all(self) -> None:
        """Report every component as edited, after a full read has found a write that the sample may miss."""
        self._edited = set(components_of(self._pipeline)).union(self._edited or ())

    def forget(self) -> None:
        self._edited = None

    def _read(self, tensors: _Tensors, copies: _Tensors | None = None) -> dict[_Place, tuple[Any, ...]]:
        """Return each tensor's signature. Its values come from `copies`, if they are given."""
        sources = copies or tensors
        readable = defaultdict(list)
        for place, tensor in tensors.items():
            plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
            if plain and tensor.numel() and not tensor.is_meta and place.component not in self._unreadable:
                readable[sources[place].device, tensor.dtype].append(place)
        values: dict[_Place, int] = {}
        for places in readable.values():
            values.update(zip(places, sample_hashes([sources[place] for place in places]), strict=True))
        return {
            place: (tensor.shape, tensor.dtype, 0 if tensor.is_inference() else tensor._version, values.get(place))
            for place, tensor in tensors.items()
        }

    def _tensors(self) -> Iterator[tuple[_Place, Tensor]]:
        """Yield the tensors that a checkpoint would hold. A model may write to its other buffers as it runs."""
        for component, root in components_of(self._pipeline).items():
            lora_modules: set[nn.Module] = set()
            for module in modules_in(root):
                for name, child in module._modules.items():
                    if child is not None and name.startswith("lora_"):
                        lora_modules.update(modules_in(child))
                for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                    if tensor is not None and name not in module._non_persistent_buffers_set:
                        yield _Place(component, module, name, module in lora_modules), tensor


class Baseline:
    """The digests of a pipeline's components as the engine got them, and how each differs now.

    Making it reads every weight outside the denoisers, which `base` describes already.
    """

    def __init__(self, pipeline: Any, denoisers: Collection[str], base: Base, device: torch.device) -> None:
        self._pipeline, self._denoisers, self._hashing_device = pipeline, denoisers, device
        self._weights = {name: self._weights_of(name, base) for name in components_of(pipeline)}
        self._tokenizers = base_weights.tokenizers_of(pipeline)
        self.edited: dict[str, str] = {}  # a digest of each component that differs, other than by a push
        self._cast: set[str] = set()  # denoisers
        self._overwritten: dict[str, set[str]] = {}  # by component, the pushed tensors that have other values now

    def compare(self, name: str, base: Base, pushed: Mapping[str, str]) -> None:
        """Note how that component differs now. `base` is up to date, and `pushed` has each pushed tensor's digest."""
        if tokenizer := base_weights.tokenizers_of(self._pipeline).get(name):
            digest, first = base_weights.tokenizer_digest(tokenizer), self._tokenizers.get(name)
            differs = first is None or base_weights.tokenizer_digest(first) != digest
        else:
            first, now = self._weights.get(name, {}), self._weights_of(name, base)
            digest = _digest_without(now, pushed)
            differs = digest != _digest_without(first, pushed)
            self._overwritten[name] = {key for key, new in now.items() if pushed.get(key, new.digest) != new.digest}
            self._cast.discard(name)
            if name in self._denoisers and any(first.get(key, new).dtype != new.dtype for key, new in now.items()):
                self._cast.add(name)
        self.edited.pop(name, None)
        if differs:
            self.edited[name] = digest

    def identity(self, names: Collection[str]) -> dict[str, str]:
        """Return the digest that each of those components had when the engine got it."""
        return {name: base_weights.digest_of(self._weights[name]) for name in names}

    @property
    def in_doubt(self) -> set[str]:
        """The components that a push may have mended."""
        return {name for name, tensors in self._overwritten.items() if tensors}

    def check(self) -> None:
        """Refuse the edits that no label could follow."""
        for name in self._cast:
            raise AdapterError(f"the pipeline's {name} has been cast since the engine was made; make a new one")
        for name in self.in_doubt:
            raise AdapterError(
                f"{min(self._overwritten[name])} has been written over since update_weights set it, so weights_version "
                "would be false. Push those weights again, or make a new engine"
            )

    def _weights_of(self, name: str, base: Base) -> dict[str, Weight]:
        if name not in self._denoisers:
            modules = {key: module for key, module in components_of(self._pipeline).items() if key == name}
            base = base_weights.describe(modules, self._hashing_device)
        return {key: weight for key, weight in base.weights.items() if weight.digest and key.partition(".")[0] == name}


def _digest_without(weights: Mapping[str, Weight], left_out: Collection[str]) -> str:
    kept = sorted(item for item in weights.items() if item[0] not in left_out)
    return xxhash.xxh3_64_hexdigest(repr(kept).encode())


@torch.no_grad()
def sample_hashes(tensors: Sequence[Tensor]) -> Iterator[int]:
    """Hash each tensor's sampled values, which are fetched from their device in one copy."""
    samples = [tensor.as_strided(*_sampling_stride(tensor.shape, tensor.stride())) for tensor in tensors]
    data = torch.cat(samples).cpu().view(torch.uint8).numpy().data
    ends = np.cumsum([sample.nbytes for sample in samples]).tolist()
    return (xxhash.xxh3_64_intdigest(data[start:end]) for start, end in zip([0, *ends], ends, strict=False))


@functools.cache
def _sampling_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    """Return the size and stride of a walk through memory that meets every row and column, and all of a vector.

    A stride that is no longer than a row skips no row. One that has no factor in common with a row's length meets a
    new column each time, until it has met them all.
    """
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    lengths = {1} | {stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride}
    step, row = max((min(length, span // length), length) for length in lengths)  # as the squarest matrix that it is
    while math.gcd(step, row) > 1:
        step -= 1
    return (math.ceil(span / step),), (step,)
