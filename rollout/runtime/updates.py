"""The steps of an update, wherever it is taken: in one process, on a group's replicas, or on vLLM-Omni's ranks.

`take_update` checks its version, and then stages, stores and commits it, within a `Deadline`.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from rollout.runtime.state import State
from weightsync import Receipt, Update, UpdateError
from weightsync.checkpoints.directory import CheckpointDir, Push
from weightsync.on_ray.refs import TIMEOUT
from weightsync.update import AnyUpdate
from weightsync.versions import Header, warn_if_unchanged
from weightsync.weights.update import WeightsUpdate


class UpdateStep(Enum):
    """A step of an update. Its value says why an update timed out there."""

    QUEUED = "the calls before it had not ended; an adapter passes requests with overtake=True"
    STAGING = "its refs are unresolved, so that it is lost or the link is slow; or it is large, or a replica not ready"
    STORING = "its checkpoint was still being written"
    COMMITTING = ""


class Deadline:
    """The time that an update has. Either that runs out first or the update is committed, and never both.

    Whoever makes it calls `expire` when `left` is up. With no `timeout`, only fetching the bytes has a limit.
    """

    def __init__(self, timeout: float | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout, self._clock = timeout, clock
        self._end = clock() + (math.inf if timeout is None else timeout)
        self._step = UpdateStep.QUEUED
        self._expired = False
        self._lock = threading.Lock()

    @property
    def left(self) -> float | None:
        """The seconds that remain, or None if there is no limit."""
        return None if self._end == math.inf else max(self._end - self._clock(), 0.0)

    @property
    def to_fetch(self) -> float:
        """The seconds that fetching the update's bytes may take."""
        return TIMEOUT if self._timeout is None else max(self._end - self._clock(), 0.0)

    def enter(self, step: UpdateStep) -> None:
        """Begin a step, or raise `UpdateError` if the time has run out."""
        with self._lock:
            if self._expired:
                raise self._error()
            self._step = step

    def expire(self) -> UpdateError | None:
        """End the time. Return the error for the caller, or None if the commit has begun."""
        with self._lock:
            self._expired = self._step is not UpdateStep.COMMITTING
            return self._error() if self._expired else None

    def _error(self) -> UpdateError:
        return UpdateError(
            f"the update timed out after {self._timeout:g} s, and nothing has changed: {self._step.value}. "
            "Push it again, perhaps with a longer timeout"
        )


class Pushed(NamedTuple):
    """An update that was taken, and the version that it replaced."""

    previous: Receipt | None
    receipt: Receipt

    def acknowledged(self) -> Receipt:
        """Return the receipt, with a warning if nothing changed. Call it on the caller's own thread."""
        warn_if_unchanged(self.previous, self.receipt)
        return self.receipt


class Transaction(Protocol):
    """One update's steps, each on all that are to hold it."""

    async def stage(self) -> Receipt:
        """Make every check that could refuse the update. Nothing that serves is touched."""

    async def store(self, abandoned: Sequence[str]) -> None:
        """Write its checkpoint, if any are kept, where no reader sees it yet.

        The commit will set aside the checkpoints of the `abandoned` adapters.
        """

    async def commit(self) -> None:
        """Make it the newest checkpoint, and serve it."""

    async def discard(self) -> None:
        """Undo whichever steps were taken."""


async def take_update(
    transaction: Transaction, header: Header, state: State, deadline: Deadline, *, rewind: bool
) -> Pushed:
    """Check an update's version before a byte is read; then stage, store and commit it, or undo all."""
    state.versions.check(header, rewind=rewind)
    try:
        deadline.enter(UpdateStep.STAGING)
        receipt = await transaction.stage()
        previous = state.preceding(receipt)
        deadline.enter(UpdateStep.STORING)
        await transaction.store(state.versions.abandoned_by(header))
        deadline.enter(UpdateStep.COMMITTING)
        await transaction.commit()
    except BaseException:
        await transaction.discard()
        raise
    return Pushed(previous, receipt)


class Holder(Protocol):
    """Something that takes updates within one process. What its `stage` returns is opaque, but has a `receipt`."""

    @property
    def state(self) -> State: ...

    def stage(self, update: Update, *, versioned: bool = True) -> Any:
        """Verify and bind an adapter. One that is not `versioned` has no version, and any push replaces it."""

    def stage_weights(self, update: WeightsUpdate) -> Any:
        """Verify and bind weights. Nothing else may run until their commit.

        What it returns has `names` too: the engine's own for each tensor.
        """

    def commit(self, staged: Any, in_use: Collection[Receipt]) -> None:
        """Serve what was staged. The version that it replaces is retired if it is `in_use`, and otherwise dropped.

        If this raises, nothing has changed.
        """

    def discard(self, staged: Any) -> None: ...


def stage_on(holder: Holder, update: Update | WeightsUpdate, versioned: bool) -> tuple[Any, Sequence[str]]:
    """Stage an update of either kind. Return what the holder staged, and its own names for any weights."""
    if isinstance(update, Update):
        return holder.stage(update, versioned=versioned), ()
    staged = holder.stage_weights(update)
    return staged, staged.names


def take_update_here(
    holder: Holder,
    update: AnyUpdate,
    *,
    rewind: bool = False,
    versioned: bool = True,
    checkpoints: CheckpointDir | None = None,
    in_use: Collection[Receipt] = (),
    deadline: Deadline | None = None,
) -> Pushed:
    """Run `take_update` in this process, with no event loop: none of these steps ever suspends it."""
    deadline = deadline or Deadline()
    transaction = _LocalTransaction(holder, update, versioned, checkpoints, in_use, deadline)
    try:
        take_update(transaction, update.header, holder.state, deadline, rewind=rewind or not versioned).send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a local transaction waited")


@dataclass
class _LocalTransaction:
    """A `Transaction` on one holder in this process."""

    holder: Holder
    update: AnyUpdate
    versioned: bool
    checkpoints: CheckpointDir | None
    in_use: Collection[Receipt]
    deadline: Deadline
    staged: Any = None
    draft: Push | None = None

    async def stage(self) -> Receipt:
        self._fetched = self.update.fetched(self.deadline.to_fetch)
        self.staged, self._names = stage_on(self.holder, self._fetched, self.versioned)
        return self.staged.receipt

    async def store(self, abandoned: Sequence[str]) -> None:
        if self.checkpoints and self.holder.state.base_is_edited:
            raise UpdateError(
                "the pipeline's denoiser has been changed since the engine was made, so a checkpoint would name the "
                "wrong base. Make a new engine, or make such changes with update_weights"
            )
        if self.checkpoints:
            self.draft = self.checkpoints.draft(self._fetched.renamed(self._names), abandoned)

    async def commit(self) -> None:
        if self.draft:
            self.draft.publish()
        self.holder.commit(self.staged, self.in_use)
        draft, self.draft = self.draft, None
        if draft:
            draft.tidy()

    async def discard(self) -> None:
        if self.draft:
            self.draft.withdraw()
        if self.staged is not None:
            self.holder.discard(self.staged)
