"""A group's own copy of whatever it serves, for the replicas that have to catch up."""

from typing import cast

from rollout.cluster.client import Refs, UpdateStore
from weightsync import Receipt, UpdateError
from weightsync.versions import WeightsReceipt
from weightsync.weights.refs import NoRoom, WeightsRefs


class Copies:
    """The copy for a receipt of weights is the sum of all the updates up to that one."""

    def __init__(self, store: UpdateStore) -> None:
        self.refs: dict[Receipt, Refs] = {}
        self._store = store

    async def added(self, earlier: Receipt | None, later: WeightsRefs) -> WeightsRefs:
        """What is to be kept if `later` is committed."""
        if earlier is None:
            return await self._store.added(None, later)
        try:
            return await self._store.added(cast(WeightsRefs, self.refs[earlier]), later)
        except NoRoom:
            raise
        except UpdateError as error:
            return await self._store.added(cast(WeightsRefs, await self.recover(earlier, error)), later)

    async def recover(self, receipt: Receipt, error: UpdateError) -> Refs:
        """The copy has failed with `error`, so it is read back from the checkpoints."""
        is_weights = isinstance(receipt, WeightsReceipt)
        stored: Refs | None = None
        if receipt.version is not None and self._store.has_checkpoints:
            stored = await (self._store.newest_weights() if is_weights else self._store.newest(receipt.name))
        if stored is None or (stored.version, stored.digest) != (receipt.version, receipt.digest):
            what = "all the weights that have been updated" if is_weights else repr(receipt.name)
            raise UpdateError(f"the next push of {what} will mend the group: {error}") from None
        if receipt in self.refs:
            self.refs[receipt] = stored
        return stored
