"""Our verbs on the workers of a running vLLM-Omni engine."""

from typing import Any

from rollout.omni.rpc import Ranks
from weightsync import Receipt, Update, UpdateRefs
from weightsync.refs import TIMEOUT, as_update


class Workers:
    """For an `Omni` made with `worker_extension_cls=WORKER_EXTENSION`. Requests use "policy" once it is pushed."""

    def __init__(self, omni: Any) -> None:
        self._ranks = Ranks(omni)

    def update_lora(self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float = TIMEOUT) -> Receipt:
        """Every rank verifies it and keeps its own shard. If one refuses, none changes."""
        update = as_update(update, timeout)
        return Receipt(**self._ranks.update_lora(update.manifest, bytes(update.buffer), rewind)[0])

    def remove_lora(self, name: str) -> None:
        """Drop an adapter on every rank."""
        self._ranks.call("remove", name)

    def select(self, name: str | None, scale: float = 1.0, *, min_version: int | None = None) -> Receipt | None:
        """Choose the adapter for the requests that follow. Returns it, or None for the base model."""
        served = self._ranks.call("select", name, scale, min_version)[0]
        return served and Receipt(**served)

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """As `Engine.sleep`, on all the ranks or none."""
        self._ranks.call("sleep", level, release_lora)

    def wake(self) -> None:
        """As `Engine.wake`, on all the ranks or none."""
        self._ranks.call("wake")

    def status(self) -> dict[str, Any]:
        """As an engine's, with bytes summed over the ranks and each one's own under "ranks"."""
        ranks = self._ranks.call("status")
        totals = {key: sum(rank[key] for rank in ranks) for key in ranks[0] if key.endswith("_bytes")}
        return {**ranks[0], **totals, "ranks": ranks}
