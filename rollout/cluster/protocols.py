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

T = TypeVar("T")
Condition = Literal["computing", "idle", "stopped"]

_running: set["asyncio.Task[Any]"] = set()  # the tasks of `spawn`, as the loop itself holds them weakly


class ReplicaDied(RuntimeError):
    """The replica died during a call, or is of no more use. Its replacement is on the way."""


class InputLost(Exception):
    """What one replica prepared went with its node before another could run it."""


class ReplicaInfo(NamedTuple):
    """What a replica reports once it has loaded."""

    report: dict[str, Any]  # its status, and where it is
    identity: dict[str, str]
    notices: Sequence[str] = ()  # warnings for whoever is adding it


class StagedUpdate(NamedTuple):
    """What a replica reports once it has staged an update."""

    receipt: Receipt
    nbytes: int
    names: Sequence[str] = ()  # for weights, the engine's own for each tensor


class ReplicaClient(Protocol):
    """The calls to one process of one replica. Any of them may raise `ReplicaDied`.

    Callers make one call at a time, except that `stage` with `aside`, and those from `drop` on, may be made beside any
    other. Updates and tasks are known by the numbers that the caller gives them.
    """

    @property
    def actor(self) -> Any: ...

    async def start(self, asleep: bool, founder: bool) -> ReplicaInfo:
        """Load the model, with no adapter. The `founder` first reads `lora_path`, for the whole group."""

    async def starting_adapter(self) -> Update | None:
        """Return the adapter that the founder read from `lora_path`."""

    async def base_record(self) -> BaseRecord:
        """Return the record of the base weights that checkpoints are compared with."""

    async def stage(self, number: int, refs: AnyUpdate, timeout: float, versioned: bool, aside: bool) -> StagedUpdate:
        """Check an update and get it ready to commit, waiting up to `timeout` for its bytes."""

    async def commit(self, number: int, in_use: Collection[Receipt]) -> None:
        """Serve a staged update. A version that it displaces is kept if it is `in_use`."""

    async def discard(self, number: int) -> None: ...

    async def release_all_but(self, retired: Collection[Receipt]) -> None: ...

    async def remove_all_but(self, names: Collection[str]) -> None: ...

    async def set_depth(self, depth: SleepDepth) -> None: ...

    async def prepare(
        self, number: int, request: Any, share: Share, group_size: int
    ) -> tuple[BatchPlan, Mapping[int, Any]]:
        """Prepare a share of a request. Return the plan, and for each group a ref to its inputs."""

    async def run(self, number: int, work: Work, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run a batch, and return a ref to the result of each of its rows. It may raise `InputLost`."""

    async def drop(self, number: int, calls: Collection[str]) -> None:
        """Give up these calls' part in the task `number`."""

    async def progress(self, number: int) -> float: ...

    async def status(self) -> dict[str, Any]: ...

    async def pulse(self) -> int:
        """Return how many steps the replica has begun. Its work delays this only by keeping Python's lock."""

    async def condition(self) -> Condition:
        """Return the process's condition, as its node's kernel sees it. A `pulse` must have been answered first."""

    async def close(self) -> None: ...

    async def kill(self) -> None:
        """Kill the process, and return once it is dead."""


class Reservation(NamedTuple):
    """Resources held for some replicas: a function that starts each one, and one that frees them all."""

    places: Sequence[Callable[[], ReplicaClient]]
    release: Callable[[], None]


class ReplicaFactory(Protocol):
    """The source of a group's replicas."""

    async def reserve(self, count: int, placement_group: Any, bundles: Sequence[int] | None) -> Reservation: ...


class StoredDraft(Protocol):
    """The steps of `weightsync.checkpoints.folder.Draft`."""

    async def publish(self) -> None: ...

    async def withdraw(self) -> None: ...

    async def tidy(self) -> None: ...


class UpdateStore(Protocol):
    """Where a group holds its versions. The refs that it returns last as long as the launcher and its node."""

    @property
    def has_checkpoints(self) -> bool:
        """Whether it has a checkpoint directory. The methods from `resume` to `remove` need one."""

    async def keep(self, source: AnyUpdate, timeout: float) -> AnyUpdate:
        """Return the group's own refs to an update."""

    async def added(self, updates: Sequence[Any]) -> AnyUpdate:
        """Return the sum of updates of weights that it keeps. They are left as they are."""

    async def resume(self, base: BaseRecord) -> list[AnyUpdate]:
        """Return the stored updates that the group starts with."""

    async def newest(self, receipt: Receipt) -> AnyUpdate:
        """Read back the newest checkpoint of that adapter, or of the weights."""

    async def draft(self, refs: AnyUpdate, abandoned: Sequence[str]) -> StoredDraft:
        """Write an update's checkpoint, unpublished. If this is cancelled, whatever it writes is withdrawn."""

    async def remove(self, name: str) -> None: ...

    async def close(self) -> None: ...


def spawn(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Start a task in a context of its own.

    Ray finds a call's children by their context, and `ray.cancel` would cancel them too.
    """
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task
