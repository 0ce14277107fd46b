"""Noticing changes to a pipeline that are in no weight: hooks, attention processors, configs and plain attributes.

Models set some attributes themselves as they run. So only what changes between the engine's own calls counts.
"""

from collections.abc import Iterator
from typing import Any

import xxhash
from torch import nn

from lora.names import components_of, modules_in
from rollout.result.base_weights import tokenizers_of
from sleepwake.offload import callers_hooks

_PLAIN = frozenset({bool, int, float, str})

_Attributes = dict[str, Any]


class AttributeWatcher:
    """Keeps the attributes of a pipeline, its modules and its tokenizers, and labels those that its owner changes."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._seen = self._read()
        self._originals: dict[tuple[Any, str], Any] = {}  # by holder and name, for each that has been changed
        self.label = ""  # it is empty while all are as the engine got them

    def look(self) -> bool:
        """Return whether the owner has changed anything since the engine's last call, and bring `label` up to date."""
        before, self._seen = self._seen, self._read()
        if before == self._seen:
            return False
        for holder in before.keys() & self._seen.keys():
            for name, _ in before[holder].items() ^ self._seen[holder].items():
                self._originals.setdefault((holder, name), before[holder].get(name))
        self._originals = {key: value for key, value in self._originals.items() if key[0] in self._seen}
        changes = sorted(self._changes())
        digest = xxhash.xxh3_64_hexdigest(repr(changes).encode())
        self.label = f"{changes[0]} (the edit {digest})" if changes else ""
        return True

    def accept(self) -> None:
        """Take the attributes as they are now, because only the engine has been at work since the last look."""
        self._seen = self._read()

    def _changes(self) -> Iterator[str]:
        paths: dict[Any, str] = {"pipeline": "pipeline"}
        paths |= {tokenizer: name for name, tokenizer in tokenizers_of(self._pipeline).items()}
        for component, root in components_of(self._pipeline).items():
            paths |= {module: path for path, module in root.named_modules(prefix=component)}
        for (holder, name), original in self._originals.items():
            value = self._seen[holder].get(name)
            if value != original:
                yield f"{paths[holder]}.{name}={value!r}"

    def _read(self) -> dict[Any, _Attributes]:
        found = {tokenizer: _plain(tokenizer) for tokenizer in tokenizers_of(self._pipeline).values()}
        found["pipeline"] = _plain(self._pipeline)
        for root in components_of(self._pipeline).values():
            for module in modules_in(root):
                found[module] = _of_module(module)
            found[root] |= _plain(getattr(root, "config", None), "config.")
        return found


def _of_module(module: nn.Module) -> _Attributes:
    attributes = _plain(module)
    processor = module.__dict__.get("processor")
    if processor is not None:
        attributes |= {"processor": type(processor).__name__, **_plain(processor, "processor.")}
    if module._forward_hooks or module._forward_pre_hooks:
        attributes |= {f"hook {number}": "registered" for number in callers_hooks(module)}
    return attributes


def _plain(holder: Any, prefix: str = "") -> _Attributes:
    """Return an object's public attributes that are flags, numbers or text."""
    items = getattr(holder, "__dict__", {}).items()
    return {prefix + name: value for name, value in items if type(value) in _PLAIN and name[0] != "_"}
