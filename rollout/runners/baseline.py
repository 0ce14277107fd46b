"""A pipeline's components as its engine got them, and what their owner's edits have since made of them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import xxhash

from lora import AdapterError
from lora.names import components_of
from rollout import base_weights
from rollout.policy import Base, Weight


class Baseline:
    """Making it reads every weight outside the denoisers, which `base` describes already."""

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
            self._overwritten[name] = {key for key, one in now.items() if pushed.get(key, one.digest) != one.digest}
            self._cast.discard(name)
            if name in self._denoisers and any(first.get(key, one).dtype != one.dtype for key, one in now.items()):
                self._cast.add(name)
        self.edited.pop(name, None)
        if differs:
            self.edited[name] = digest

    def identity(self, names: Collection[str]) -> dict[str, str]:
        """The digest that each of those components had when the engine got it."""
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
        return {key: one for key, one in base.weights.items() if one.digest and key.partition(".")[0] == name}


def _digest_without(weights: Mapping[str, Weight], left_out: Collection[str]) -> str:
    kept = sorted(item for item in weights.items() if item[0] not in left_out)
    return xxhash.xxh3_64_hexdigest(repr(kept).encode())
