"""What a back end does for a scheduler's driver, which calls it from one thread at a time."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from rollout.request import Request
from rollout.result import Rollout
from rollout.runtime.batch import BatchPlan, Control, Share, Work
from rollout.runtime.state import SleepDepth
from rollout.runtime.updates import Holder
from weightsync import Receipt
from weightsync.base_record import BaseRecord

Inputs = Mapping[tuple[str, int], Any]  # for each call and group, what `run` needs of it; all on the host


class Prepared(NamedTuple):
    plan: BatchPlan
    inputs: Inputs


class Executor(Holder, Protocol):
    """`stage` alone may be called beside another method. It keeps nothing of a request between `prepare` and `run`."""

    device: torch.device

    def prepare(self, request: Request, share: Share, control: Control) -> Prepared: ...

    def run(self, work: Work, inputs: Inputs, control: Control) -> list[Rollout | None]:
        """One for each of the work's rows; None for those that were dropped."""

    def release(self, receipt: Receipt) -> None:
        """Drop this adapter if it is retired."""

    def remove(self, name: str) -> None: ...

    def sleep(self, level: int, release_lora: bool) -> None: ...

    def wake(self) -> None: ...

    def set_depth(self, depth: SleepDepth) -> None:
        """Exactly that, from any other."""

    def identity(self) -> dict[str, str]:
        """A hash of each component's weights. It reads them all."""

    def base_record(self) -> BaseRecord:
        """What a checkpoint is to say of the denoisers."""

    def usable_after(self, error: Exception) -> bool:
        """Whether this process could still compute."""

    def measure(self) -> dict[str, Any]:
        """The part of `status` that is not in the state: where it computes, and the memory that it holds."""

    def close(self) -> None: ...


class Monitor:
    """An executor's status, for any thread at any time.

    Measuring walks the model, which must not be done beside its use. So a busy executor shows the last measurement,
    which is taken again before any work that follows a change.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.RLock()
        self._measured = executor.measure()
        self._stale = False

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            self._stale = True
            yield

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._lock:
            if self._stale:
                self._measure()
            yield

    def status(self) -> dict[str, Any]:
        if self._lock.acquire(blocking=False):
            try:
                self._measure()
            finally:
                self._lock.release()
        return self._executor.state.describe() | self._measured

    def _measure(self) -> None:
        self._measured, self._stale = self._executor.measure(), False
