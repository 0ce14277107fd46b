"""The life of an update, wherever it is taken: in one process, on a group's replicas, or on vLLM-Omni's ranks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rollout.runtime.deadline import Deadline, Step
from rollout.runtime.state import State
from weightsync import Receipt, Update, UpdateError
from weightsync.checkpoint_dir import CheckpointDir, Push
from weightsync.update import AnyUpdate
from weightsync.versions import Header, warn_if_unchanged
from weightsync.weights.update import WeightsUpdate


class Pushed(NamedTuple):
    previous: Receipt | None
    receipt: Receipt

    def acknowledged(self) -> Receipt:
        """For the caller's own thread, where a warning belongs."""
        warn_if_unchanged(self.previous, self.receipt)
        return self.receipt


class Transaction(Protocol):
    """One update's steps, each on all that are to hold it."""

    async def stage(self) -> Receipt:
        """Make every check that could refuse it. Nothing that serves is touched."""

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
        deadline.enter(Step.STAGING)
        receipt = await transaction.stage()
        previous = state.preceding(receipt)
        deadline.enter(Step.STORING)
        await transaction.store(state.versions.abandoned_by(header))
        deadline.enter(Step.STANDING)
        await transaction.commit()
    except BaseException:
        await transaction.discard()
        raise
    return Pushed(previous, receipt)


class Holder(Protocol):
    """What takes updates within one process. What `stage` returns is its own, but has a `receipt`."""

    @property
    def state(self) -> State: ...

    def stage(self, update: Update, *, versioned: bool = True) -> Any:
        """An update that is not `versioned` stands outside the order of versions, and any push replaces it."""

    def stage_weights(self, update: WeightsUpdate) -> Any:
        """What it returns has `names` too: the engine's own for each tensor. Nothing else may run until its commit."""

    def commit(self, staged: Any, in_use: Collection[Receipt]) -> None:
        """The version that it replaces is retired if it is `in_use`, and otherwise dropped.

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
