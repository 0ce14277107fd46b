"""What a coordinator needs of the outside world. `on_ray` provides it, and tests provide fakes."""

import asyncio
import contextvars
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from rollout.runtime.state import SleepDepth
from rollout.runtime.work import BatchPlan, Share, Work
from weightsync import Receipt, Update
from weightsync.base import BaseRecord
from weightsync.update import AnyUpdate

Condition = Literal["computing", "idle", "stopped"]


class ReplicaDied(RuntimeError):
    """The replica died during a call, or is of no more use. Its replacement is on the way."""


class InputLost(Exception):
    """What one replica prepared went with its node before another could run it."""


class ReplicaInfo(NamedTuple):
    report: dict[str, Any]  # its status, and where it is
    identity: dict[str, str]
    notices: Sequence[str] = ()  # warnings for whoever is adding it


class StagedUpdate(NamedTuple):
    receipt: Receipt
    nbytes: int
    names: Sequence[str] = ()  # for weights, the engine's own for each tensor


class ReplicaClient(Protocol):
    """One life of one replica. Any call may raise `ReplicaDied`.

    Callers make one call at a time, except that `stage` with `aside`, and those from `drop` on, may be made beside any
    other. Updates and tasks are known by the numbers that the caller gives them.
    """

    @property
    def actor(self) -> Any: ...

    async def start(self, asleep: bool, founder: bool) -> ReplicaInfo:
        """Load the model, with no adapter. The `founder` first reads `lora_path`, for the whole group."""

    async def starting_adapter(self) -> Update | None:
        """What it read as the founder."""

    async def base_record(self) -> BaseRecord: ...

    async def stage(self, number: int, refs: AnyUpdate, timeout: float, versioned: bool, aside: bool) -> StagedUpdate:
        """It waits up to `timeout` for the bytes."""

    async def commit(self, number: int, in_use: Collection[Receipt]) -> None: ...

    async def discard(self, number: int) -> None: ...

    async def release_all_but(self, retired: Collection[Receipt]) -> None: ...

    async def remove_all_but(self, names: Collection[str]) -> None: ...

    async def set_depth(self, depth: SleepDepth) -> None: ...

    async def prepare(
        self, number: int, request: Any, share: Share, group_size: int
    ) -> tuple[BatchPlan, Mapping[int, Any]]:
        """The plan, and for each group a ref to its inputs."""

    async def run(self, number: int, work: Work, inputs: Sequence[Any]) -> Sequence[Any]:
        """A ref to the result of each of the work's rows. It may raise `InputLost`."""

    async def drop(self, number: int, calls: Collection[str]) -> None:
        """These calls' part in that task is no longer wanted."""

    async def progress(self, number: int) -> float: ...

    async def status(self) -> dict[str, Any]: ...

    async def pulse(self) -> int:
        """How many steps it has begun. No work of its own holds this up, unless that keeps Python's lock."""

    async def condition(self) -> Condition:
        """As its node's kernel sees it. Only after a `pulse` has been answered."""

    async def close(self) -> None: ...

    async def kill(self) -> None:
        """Returns once it is dead."""


class Reservation(NamedTuple):
    """Room for some replicas: how to start one in each place, and how to give the room back."""

    places: Sequence[Callable[[], ReplicaClient]]
    release: Callable[[], None]


class ReplicaFactory(Protocol):
    async def reserve(self, count: int, placement_group: Any, bundles: Sequence[int] | None) -> Reservation: ...


class StoredDraft(Protocol):
    """The steps of `weightsync.checkpoints.adapters.Draft`."""

    async def publish(self) -> None: ...

    async def withdraw(self) -> None: ...

    async def tidy(self) -> None: ...


class UpdateStore(Protocol):
    """Where a group holds its versions. The refs that it returns last as long as the launcher and its node."""

    @property
    def has_checkpoints(self) -> bool:
        """The methods from `resume` to `remove` are only for one that has."""

    async def keep(self, source: AnyUpdate, timeout: float) -> AnyUpdate:
        """Return the group's own refs to an update."""

    async def added(self, updates: Sequence[Any]) -> AnyUpdate:
        """Return the sum of updates of weights that it keeps. They are left as they are."""

    async def resume(self, base: BaseRecord) -> list[AnyUpdate]: ...

    async def newest(self, receipt: Receipt) -> AnyUpdate:
        """Read back the newest checkpoint of that adapter, or of the weights."""

    async def draft(self, refs: AnyUpdate, abandoned: Sequence[str]) -> StoredDraft:
        """If this is cancelled, whatever it goes on to write is withdrawn."""

    async def remove(self, name: str) -> None: ...

    async def close(self) -> None: ...


T = TypeVar("T")
_running: set["asyncio.Task[Any]"] = set()  # the loop itself holds tasks weakly


def spawn(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """In a context of its own: Ray finds a call's children by their context, and `ray.cancel` cancels them too."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task
