"""What a coordinator needs of the outside world. Ray provides it in `ray_replicas`; tests provide fakes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rollout.runtime.batch import Plan, Share, Work
from weightsync import Receipt, UpdateRefs
from weightsync.checkpoints import Checkpoints

Source = UpdateRefs | tuple[Checkpoints, str]  # of an update: the object store, or a name's newest checkpoint


class ReplicaDied(Exception):
    """The replica died during a call. Its replacement is on the way."""


class InputLost(Exception):
    """What one replica prepared went with its node before another could run it."""


class StagedUpdate(NamedTuple):
    receipt: Receipt
    nbytes: int
    copy: UpdateRefs | None  # on the replica's node, and owned by the coordinator


class ReplicaClient(Protocol):
    """One life of one replica. Any call may raise `ReplicaDied`.

    Callers make one call at a time, except that `stage` with `aside`, `save`, `drop`, `progress`, `status`, `ping` and
    `kill` may be made beside any other. Updates and tasks are known by the numbers that the caller gives them.
    """

    @property
    def actor(self) -> Any: ...

    async def start(self, asleep: bool) -> dict[str, Any]:
        """Load the model. Returns its status, and where it is."""

    async def stage(self, number: int, source: Source, timeout: float, keep: bool, aside: bool) -> StagedUpdate:
        """With `keep` it makes a `copy`."""

    async def save(self, number: int, checkpoints: Checkpoints) -> None: ...

    async def commit(self, number: int, in_use: Collection[Receipt]) -> None: ...

    async def discard(self, number: int) -> None: ...

    async def release_all_but(self, retired: Collection[Receipt]) -> None: ...

    async def stored_names(self, checkpoints: Checkpoints) -> list[str]: ...

    async def remove(self, names: Sequence[str], checkpoints: Checkpoints | None) -> None: ...

    async def sleep(self, level: int, release_lora: bool) -> None: ...

    async def wake(self) -> None: ...

    async def prepare(self, number: int, request: Any, share: Share, group_size: int) -> tuple[Plan, Mapping[int, Any]]:
        """The plan, and for each group a ref to its inputs."""

    async def run(self, number: int, work: Work, inputs: Sequence[Any]) -> Sequence[Any]:
        """A ref to the result of each of the work's rows. It may raise `InputLost`."""

    async def drop(self, number: int, calls: Collection[str]) -> None:
        """These calls' part in that task is no longer wanted."""

    async def progress(self, number: int) -> float: ...

    async def status(self) -> dict[str, Any]: ...

    async def ping(self) -> None: ...

    async def close(self) -> None: ...

    async def kill(self) -> None:
        """Returns once it is dead."""


class Reservation(NamedTuple):
    """Room for some replicas: how to start one in each place, and how to give the room back."""

    places: Sequence[Callable[[], ReplicaClient]]
    release: Callable[[], None]


class ReplicaFactory(Protocol):
    async def reserve(self, count: int, placement_group: Any, bundles: Sequence[int] | None) -> Reservation: ...
