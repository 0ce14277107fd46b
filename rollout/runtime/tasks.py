"""What a scheduler hands out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.runtime.batch import Work
from rollout.runtime.job import Job, Piece, ShareState, Stage


@dataclass(eq=False)
class Barrier:
    """A verb that changes the state. It runs after the requests that came before it, and before those that follow.

    One that `overtakes` runs beside the requests that have begun. It waits for every earlier push or removal, which is
    a barrier that names an `adapter` or the weights, so that no request meets a pairing that the trainer never had.
    `on_done` gets what `action` returns; if that raises or never runs, `on_refused` gets the reason.
    """

    action: Callable[[], Any]
    on_done: Callable[[Any], None]
    on_refused: Callable[[BaseException], None]
    adapter: str | None = None
    overtakes: bool = False


class Task(ABC):
    """One executor's work until it is free again."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = list(dict.fromkeys(jobs))
        self.dropped: set[str] = set()  # those of them that have been cancelled, or have failed elsewhere
        self.on_drop: Callable[[], object] = lambda: None
        self.progress = 0.0

    @property
    def abandoned(self) -> bool:
        return len(self.dropped) == len(self.jobs)

    @abstractmethod
    def starts(self) -> list[tuple[ShareState, int]]:
        """Where each of its parts begins."""

    @abstractmethod
    def put_back(self) -> None:
        """Undo its handing out. Jobs that shared it run alone from then on."""


class PrepareTask(Task):
    """Check a share against the model, and encode its prompts."""

    def __init__(self, share: ShareState) -> None:
        super().__init__([share.job])
        self.share = share
        self.share_to_prepare = share.describe()
        share.stage = Stage.PREPARING

    def starts(self) -> list[tuple[ShareState, int]]:
        return [(self.share, self.share.places.start)]

    def put_back(self) -> None:
        self.share.stage = Stage.UNPREPARED


class BatchTask(Task):
    def __init__(self, batches: Sequence[Sequence[Piece]]) -> None:
        self.pieces = [piece for batch in batches for piece in batch]
        super().__init__([piece.share.job for piece in self.pieces])
        rows = [[piece.rows() for piece in batch] for batch in batches]
        self.work = Work(rows, self.jobs[0].stack)
        self.inputs = list({id(one): one for piece in self.pieces for one in piece.inputs()}.values())

    def starts(self) -> list[tuple[ShareState, int]]:
        return [(piece.share, piece.run.places.start) for piece in self.pieces]

    def put_back(self) -> None:
        for piece in self.pieces:
            piece.put_back()
        for job in self.jobs:
            job.alone = job.alone or len(self.jobs) > 1
