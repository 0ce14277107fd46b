"""Taking an update in two steps, so that several receivers can all agree before any of them changes."""

import itertools
import logging
from typing import NamedTuple

import torch

from lora import Adapter, Manager
from lora.manager import plan_for
from weightsync.update import Update, unpack
from weightsync.versions import Receipt

logger = logging.getLogger(__name__)


class Staged(NamedTuple):
    adapter: Adapter
    receipt: Receipt
    components: frozenset[str]


class _Slot(NamedTuple):
    key: str  # its name in the manager
    components: frozenset[str]


class Receiver:
    """A manager's adapters by their receipts, so that two versions of one name can be held at once."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._slots: dict[Receipt, _Slot] = {}
        self._numbers = itertools.count()

    def stage(self, update: Update, *, versioned: bool) -> Staged:
        """Verify and bind it. This changes nothing, and may run beside a forward pass."""
        manifest, adapter = unpack(update)
        plan = plan_for(self._manager, adapter)
        version = manifest.version if versioned else None
        receipt = Receipt(manifest.name, version, manifest.digest, len(plan.layout.layers))
        return Staged(adapter, receipt, plan.components)

    def commit(self, staged: Staged, replaced: Receipt | None, *, on_host: bool) -> None:
        """Copy it in, over `replaced` if that is given. If the device is full, it waits on the host."""
        receipt = staged.receipt
        if receipt in self._slots:
            if replaced:
                self.remove(replaced)
            return
        key = self._slots[replaced].key if replaced else f"{receipt.name}#{next(self._numbers)}"
        try:
            self._manager.add(key, staged.adapter, on_host=on_host)
        except torch.OutOfMemoryError:
            logger.warning("the device is full, so version %s of %r waits on the host", receipt.version, receipt.name)
            self._manager.add(key, staged.adapter, on_host=True)
        if replaced:
            del self._slots[replaced]
        self._slots[receipt] = _Slot(key, staged.components)

    def activate(self, receipt: Receipt | None, scale: float) -> None:
        if receipt is None:
            self._manager.deactivate()
        else:
            self._manager.activate(self._slots[receipt].key, scale)

    def components(self, receipt: Receipt) -> frozenset[str]:
        """Those that the adapter reaches."""
        return self._slots[receipt].components

    def remove(self, receipt: Receipt) -> None:
        self._manager.remove(self._slots.pop(receipt).key)
