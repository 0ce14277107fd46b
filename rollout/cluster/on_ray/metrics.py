"""What a group reports through Ray's metrics. Prometheus shows each name after "ray_"."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollout.cluster.on_ray.remote_error import RemoteError
from rollout.runtime.state import State
from weightsync import Receipt

_SECONDS = [0.001, 0.01, 0.05, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 300]


class Metrics:
    """One group's counters, gauges and histogram."""

    def __init__(self, group: str) -> None:
        from ray.util.metrics import Counter, Gauge, Histogram

        def make(kind: Any, name: str, description: str, *tags: str, **options: Any) -> Any:
            metric = kind(f"lorasync_{name}", description, tag_keys=("group", *tags), **options)
            return metric.set_default_tags({"group": group})

        self._phases = make(
            Histogram, "phase_seconds", "Time in each method, after its wait.", "phase", boundaries=_SECONDS
        )
        self._update_bytes = make(Counter, "update_bytes", "Bytes of accepted updates.", "adapter")
        self._version = make(Gauge, "adapter_version", "The version being served.", "adapter")
        self._weights_bytes = make(Counter, "weights_bytes", "Bytes of accepted updates of other weights.")
        self._weights_version = make(Gauge, "weights_version", "The version of those being served.")
        self._refusals = make(Counter, "refusals", "Calls that ended in an error.", "phase", "error")
        self.restarts = make(Counter, "restarts", "Replicas replaced.")
        self._memory = make(Gauge, "memory_bytes", "Weights and adapters held.", "replica", "place")

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Record how long the block takes, unless it raises."""
        start = time.perf_counter()
        yield
        self.took(phase, time.perf_counter() - start)

    def took(self, phase: str, seconds: float) -> None:
        """Record the duration of a call."""
        self._phases.observe(seconds, {"phase": phase})

    def pushed(self, receipt: Receipt, nbytes: int) -> None:
        """Count the bytes of an accepted update."""
        if not receipt.is_weights:
            self._update_bytes.inc(nbytes, {"adapter": receipt.name})
        elif nbytes:  # Ray refuses to count nothing
            self._weights_bytes.inc(nbytes)

    def refused(self, phase: str, error: BaseException) -> None:
        """Count a call that ended in an error."""
        kind = error.kind if isinstance(error, RemoteError) else type(error).__name__
        self._refusals.inc(tags={"phase": phase, "error": kind})

    def show(self, state: State, reports: Iterable[Mapping[str, Any]]) -> None:
        """Set the gauges. Ray drops one that has not been set for a while, so this is called again and again."""
        if state.weights:
            self._weights_version.set(state.weights.version)
        for receipt in state.adapters.values():
            if receipt.version is not None:
                self._version.set(receipt.version, {"adapter": receipt.name})
        for report in reports:
            for place in ("device", "host", "disk"):
                self._memory.set(report.get(f"{place}_bytes", 0), {"replica": str(report["index"]), "place": place})
