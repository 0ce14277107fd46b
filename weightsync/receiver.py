"""Taking an update in two steps, so that several receivers can all agree before any of them changes."""

import itertools
import logging
from collections.abc import Mapping
from typing import NamedTuple

from lora import Adapter, Manager
from lora.manager import plan_for
from lora.placement import is_out_of_memory
from weightsync.update import Update, unpack
from weightsync.versions import Receipt

logger = logging.getLogger(__name__)


class Staged(NamedTuple):
    """An adapter that has been verified and bound, and is ready to be committed."""

    adapter: Adapter
    receipt: Receipt
    components: frozenset[str]


class _Slot(NamedTuple):
    key: str  # its name in the manager
    components: frozenset[str]
    due: Adapter | None = None  # it is still to be copied in


class Receiver:
    """A manager's adapters by their receipts, so that two versions of one name can be held at once."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._slots: dict[Receipt, _Slot] = {}
        self._numbers = itertools.count()

    def stage(self, update: Update, *, versioned: bool) -> Staged:
        """Verify and bind an update. This changes nothing, and may run beside a forward pass."""
        manifest, adapter = unpack(update)
        plan = plan_for(self._manager, adapter)
        version = manifest.version if versioned else None
        receipt = Receipt(manifest.name, version, manifest.digest, len(plan.layout.layers))
        return Staged(adapter, receipt, plan.components)

    def commit(self, staged: Staged, replaced: Receipt | None, *, on_host: bool) -> None:
        """Copy the staged adapter in, over `replaced` if that is given. If the device is full, it waits on the host.

        If this raises, nothing has changed.
        """
        receipt = staged.receipt
        if receipt in self._slots:
            if replaced:
                self.remove(replaced)
            return
        key = self._slots[replaced].key if replaced else f"{receipt.name}#{next(self._numbers)}"
        slot = _Slot(key, staged.components)
        try:
            self._add(key, staged, on_host)
        except Exception as error:
            if not replaced or key in self._manager.names():
                raise
            # The old values are spoilt, so the only consistent state is the new one.
            logger.warning("version %s will be copied in again at its first use: %.500r", receipt.version, error)
            slot = slot._replace(due=staged.adapter)
        if replaced:
            del self._slots[replaced]
        self._slots[receipt] = slot

    def activate(self, scales: Mapping[Receipt, float]) -> None:
        """Activate these adapters and no others. Their outputs are added in this order."""
        for receipt in scales:
            slot = self._slots[receipt]
            if slot.due:
                self._manager.add(slot.key, slot.due)
                self._slots[receipt] = slot._replace(due=None)
        self._manager.activate({self._slots[receipt].key: scale for receipt, scale in scales.items()})

    def components(self, receipt: Receipt) -> frozenset[str]:
        """Return the components that the adapter reaches."""
        return self._slots[receipt].components

    def remove(self, receipt: Receipt) -> None:
        key = self._slots.pop(receipt).key
        if key in self._manager.names():
            self._manager.remove(key)

    def _add(self, key: str, staged: Staged, on_host: bool) -> None:
        try:
            self._manager.add(key, staged.adapter, on_host=on_host)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            name, version = staged.receipt.name, staged.receipt.version
            logger.warning("the device is full, so version %s of %r waits on the host", version, name)
            self._manager.add(key, staged.adapter, on_host=True)
