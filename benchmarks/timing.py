"""Interleaved timing, and the rows of the report."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Work = Callable[[], Any]


@dataclass(frozen=True)
class Row:
    """`ours` and `peer` are paired readings. A ratio above 1 is in our favour."""

    work: str
    beside: str
    ours: list[float]
    peer: list[float]
    target: float | None = None  # the least ratio that meets it
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return statistics.median(self.peer) / max(statistics.median(self.ours), 1e-12)

    @property
    def verdict(self) -> str:
        return "" if self.target is None else f"{self.target:.3g}: {'met' if self.ratio >= self.target else 'missed'}"


def spread(readings: list[float]) -> str:
    """The median, and half the distance between the quartiles."""
    if len(readings) == 1:
        return f"{readings[0]:.4g}"
    low, middle, high = statistics.quantiles(readings, n=4, method="inclusive")
    return f"{float(f'{middle:.4g}'):g} ± {float(f'{(high - low) / 2:.2g}'):g}"


def interleave(
    contenders: Mapping[str, Work], rounds: int, before: Mapping[str, Work] | None = None, warm: int = 1
) -> dict[str, list[float]]:
    """Milliseconds for each, in an order that rotates. `before[name]` runs untimed ahead of each reading."""
    names = list(contenders)
    readings: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    for number in range(warm + rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if before and name in before:
                before[name]()
            _settle()
            start = time.perf_counter()
            contenders[name]()
            _settle()
            if number >= warm:
                readings[name].append(1000 * (time.perf_counter() - start))
    return readings


@contextlib.contextmanager
def keeping_shortcuts(*engines: Any) -> Iterator[None]:
    """An engine goes on without a shortcut that fails, and its readings would then not be what their row says."""
    before = [engine.status()["shortcuts"] for engine in engines]
    yield
    for engine, names in zip(engines, before, strict=True):
        if lost := sorted(set(names) - set(engine.status()["shortcuts"])):
            raise RuntimeError(f"an engine gave up the shortcuts {lost} while it was measured; its log says why")


def _settle() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
