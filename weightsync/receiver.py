"""Taking an update in two steps, so that several receivers can all agree before any of them changes."""

from typing import NamedTuple

import torch

from lora import Adapter, Manager
from lora.manager import plan_for
from weightsync.update import Update, unpack
from weightsync.versions import Receipt, Versions


class _Staged(NamedTuple):
    adapter: Adapter
    receipt: Receipt


class Receiver:
    def __init__(self, manager: Manager) -> None:
        self.held: dict[str, Receipt] = {}
        self.components: dict[str, frozenset[str]] = {}  # those that each held adapter reaches
        self._manager = manager
        self._versions = Versions()
        self._staged: _Staged | None = None

    def stage(self, update: Update, *, rewind: bool = False, versioned: bool = True) -> Receipt:
        """Make every check that could refuse the update. Nothing that serves is touched.

        An update that is not `versioned` stands outside the order of versions, and any push replaces it.
        """
        self._staged = None
        (name, version, digest, _), adapter = unpack(update)
        self._versions.check(name, version, digest, rewind=rewind)
        layers = len(plan_for(self._manager, adapter).layout.layers)
        self._staged = _Staged(adapter, Receipt(name, version if versioned else None, digest, layers))
        return self._staged.receipt

    def commit(self, *, on_host: bool = False) -> Receipt:
        """Copy the staged update in. If the device is full, it waits on the host."""
        assert self._staged is not None, "nothing is staged"
        (adapter, receipt), self._staged = self._staged, None
        if self.held.get(receipt.name) != receipt:
            try:
                self._manager.add(receipt.name, adapter, on_host=on_host)
            except torch.OutOfMemoryError:
                self._manager.add(receipt.name, adapter, on_host=True)
            self.components[receipt.name] = plan_for(self._manager, adapter).components
        if receipt.version is not None:
            self._versions.record(receipt.name, receipt.version, receipt.digest)
        self.held[receipt.name] = receipt
        return receipt

    def discard(self) -> None:
        self._staged = None

    def remove(self, name: str) -> None:
        self._manager.remove(name)
        del self.held[name], self.components[name]
