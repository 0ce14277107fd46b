"""What every back end provides: the `Executor` protocol, its status and identity, and a way to warn the user."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from lora.errors import warn_user
from rollout.request import Request
from rollout.result.rollout import Rollout
from rollout.runtime.state import SleepDepth
from rollout.runtime.updates import Holder
from rollout.runtime.work import BatchPlan, Control, Share, Work
from weightsync import Receipt
from weightsync.base import BaseRecord

Inputs = Mapping[tuple[str, int], Any]  # for each call and group, what `run` needs of it; all on the host
_collected: contextvars.ContextVar[list[str]] = contextvars.ContextVar("notices")


class Prepared(NamedTuple):
    """A share that is ready to denoise: how it may be batched, and what `run` needs of it."""

    plan: BatchPlan
    inputs: Inputs


class Executor(Holder, Protocol):
    """A back end's model in one process, which does the work that a scheduler hands out.

    It keeps nothing of a request between `prepare` and `run`. Only `stage` may be called beside another method.
    """

    device: torch.device

    def prepare(self, request: Request, share: Share, control: Control) -> Prepared:
        """Check a share of a request against the model, and encode its prompts."""

    def run(self, work: Work, inputs: Inputs, control: Control) -> list[Rollout | None]:
        """Denoise and decode. Return a rollout for each of the work's rows, or None for those that were dropped."""

    def release(self, receipt: Receipt) -> None:
        """Drop this adapter if it is retired."""

    def remove(self, name: str) -> None: ...

    def sleep(self, level: int, release_lora: bool) -> None: ...

    def wake(self) -> None: ...

    def set_depth(self, depth: SleepDepth) -> None:
        """Go to exactly that depth of sleep, from any other."""

    def identity(self) -> dict[str, str]:
        """Return a hash of each component's weights. It reads them all."""

    def base_record(self) -> BaseRecord:
        """Return what a checkpoint is to say of the denoisers."""

    def usable_after(self, error: Exception) -> bool:
        """Return whether this process could still compute after that error."""

    def measure(self) -> dict[str, Any]:
        """Return the part of `status` that is not in the state: where it computes, and the memory that it holds."""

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
        """Hold the executor for a change, after which it is measured again."""
        with self._lock:
            self._stale = True
            yield

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Hold the executor for a task, and first measure it if it has changed."""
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


class IdentityMismatch(RuntimeError):
    """A process loaded other base weights than the engine started with."""


def check_identity(found: Mapping[str, str], pinned: Mapping[str, str]) -> None:
    """Raise `IdentityMismatch` unless each component's hash is the one that was `pinned`."""
    differing = sorted(name for name in {*found, *pinned} if found.get(name) != pinned.get(name))
    if differing:
        raise IdentityMismatch(
            f"it loaded other base weights for {', '.join(differing)} than the engine started with, so it will not "
            "serve. Has the model's folder or hub revision changed, or does its factory make random weights?"
        )


def warn(message: str) -> None:
    """Warn at the user's own line, or keep the message if `collect_warnings` is active."""
    collected = _collected.get(None)
    if collected is not None:
        collected.append(message)
        return
    warn_user(message)


@contextlib.contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Collect what `warn` is given, to be passed on. An error takes the messages as notes, as they may explain it."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    except Exception as error:
        for message in collected:
            error.add_note(message)
        raise
    finally:
        _collected.reset(token)
