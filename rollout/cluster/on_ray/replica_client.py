"""Replicas as Ray actors, seen from the coordinator."""

import asyncio
import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora.errors import brief
from rollout.cluster.on_ray.placement import Placement
from rollout.cluster.on_ray.probes import condition_of
from rollout.cluster.on_ray.remote_error import RemoteError
from rollout.cluster.on_ray.replica import Replica
from rollout.cluster.protocols import Condition, ReplicaDied, ReplicaInfo, Reservation, StagedUpdate, spawn
from rollout.runtime.state import SleepDepth
from rollout.runtime.work import BatchPlan, Share, Work
from weightsync import Receipt, Update
from weightsync.base import BaseRecord
from weightsync.on_ray.connection import lent
from weightsync.update import AnyUpdate

_CONCURRENCY_GROUPS = {"staging": 1, "control": 2, "pulse": 1}  # an actor's threads, beside the one that does its work
_BUNDLES = 64  # the most objects that one share's inputs are cut into
_POLL_SECONDS = 2.0  # between checks that a loading replica's placement group is still there


@dataclass
class Revision:
    """The commit of a hub id that the group's first replica loaded, and that every later one must."""

    commit: str | None = None


@dataclass(frozen=True)
class RayReplicas:
    """A `ReplicaFactory` whose replicas are Ray actors."""

    config: Any  # a ref to a ReplicaConfig, as it can hold a whole pipeline
    placement: Placement
    _revision: Revision = field(default_factory=Revision, init=False)

    async def reserve(self, count: int, placement_group: Any, bundles: Sequence[int] | None) -> Reservation:
        each_options, release = await self.placement.reserve(count, placement_group, bundles)
        places = [functools.partial(RayReplica, self.config, self._revision, options) for options in each_options]
        return Reservation(places, release)


class RayReplica:
    """A `ReplicaClient` that calls one `Replica` actor."""

    def __init__(self, config: Any, revision: Revision, options: dict[str, Any]) -> None:
        import ray

        self._config = config
        self._placement_group = options["scheduling_strategy"].placement_group
        self._revision = revision
        self.actor = ray.remote(concurrency_groups=_CONCURRENCY_GROUPS)(Replica).options(**options).remote()

    async def start(self, asleep: bool, founder: bool) -> ReplicaInfo:
        """Load the model, and fail if the placement group goes meanwhile. Ray would let the actor wait for ever."""
        import ray

        started = spawn(_answer(self.actor.start.remote(self._config, asleep, founder, self._revision.commit)))
        while not (await asyncio.wait([started], timeout=_POLL_SECONDS))[0]:
            table = await asyncio.to_thread(ray.util.placement_group_table, self._placement_group)
            if table.get("state") == "REMOVED":
                started.cancel()
                raise RuntimeError("its placement group has been removed; add_replicas() can start others")
        self._revision.commit = self._revision.commit or started.result().report["revision"]
        return started.result()

    async def starting_adapter(self) -> Update | None:
        return await _answer(self.actor.starting_adapter.remote())

    async def base_record(self) -> BaseRecord:
        return await _answer(self.actor.base_record.remote())

    async def stage(self, number: int, refs: AnyUpdate, timeout: float, versioned: bool, aside: bool) -> StagedUpdate:
        method = self.actor.stage.options(concurrency_group="staging" if aside else None)
        return await _answer(method.remote(number, refs, timeout, versioned))

    async def commit(self, number: int, in_use: Collection[Receipt]) -> None:
        await _answer(self.actor.commit.remote(number, in_use))

    async def discard(self, number: int) -> None:
        await _answer(self.actor.discard.remote(number))

    async def release_all_but(self, retired: Collection[Receipt]) -> None:
        await _answer(self.actor.release_all_but.remote(retired))

    async def remove_all_but(self, names: Collection[str]) -> None:
        await _answer(self.actor.remove_all_but.remote(names))

    async def set_depth(self, depth: SleepDepth) -> None:
        await _answer(self.actor.set_depth.remote(depth))

    async def prepare(
        self, number: int, request: Any, share: Share, group_size: int
    ) -> tuple[BatchPlan, Mapping[int, Any]]:
        groups = list(share.members(group_size))
        size = -(-len(groups) // _BUNDLES)
        bundles = [groups[at : at + size] for at in range(0, len(groups), size)]
        plan, *refs = self.actor.prepare.options(num_returns=1 + len(bundles)).remote(number, request, share, bundles)
        inputs = {group: ref for bundle, ref in zip(bundles, map(lent, refs), strict=True) for group in bundle}
        return await _answer(plan, refs), inputs

    async def run(self, number: int, work: Work, inputs: Sequence[Any]) -> Sequence[Any]:
        ended, *results = self.actor.run.options(num_returns=1 + len(work.rows)).remote(number, work, inputs)
        await _answer(ended, results)
        return [lent(ref) for ref in results]

    async def drop(self, number: int, calls: Collection[str]) -> None:
        await _answer(_beside_work(self.actor.drop).remote(number, calls))

    async def progress(self, number: int) -> float:
        return await _answer(_beside_work(self.actor.progress).remote(number))

    async def status(self) -> dict[str, Any]:
        return await _answer(_beside_work(self.actor.status).remote())

    async def pulse(self) -> int:
        steps, self._node, self._pid = await _answer(self.actor.pulse.options(concurrency_group="pulse").remote())
        return steps

    async def condition(self) -> Condition:
        return await condition_of(self._node, self._pid)

    async def close(self) -> None:
        await _answer(self.actor.close.remote())

    async def kill(self) -> None:
        import ray

        ray.kill(self.actor)
        with contextlib.suppress(ReplicaDied):
            while True:  # killing is asynchronous
                await self.pulse()
                await asyncio.sleep(0.02)


def original_error(error: BaseException) -> BaseException:
    """Return an error as it was raised, without the wrappers that each hop through Ray adds."""
    import ray

    while isinstance(error, ray.exceptions.RayTaskError):
        wrapper, error = error, error.cause
        if not (isinstance(error, RemoteError) or hasattr(error, "__notes__")):  # the first hop knows where it happened
            error.add_note(brief(f"Raised in {wrapper}"))
    return error


def _beside_work(method: Any) -> Any:
    return method.options(concurrency_group="control")


async def _answer(ref: Any, others: Sequence[Any] = ()) -> Any:
    """Await a call's result, and turn Ray's errors into the original or `ReplicaDied`.

    The call's `others` results fail with it. They are awaited too, or Ray would print each as an unhandled error.
    """
    import ray

    try:
        return await ref
    except ray.exceptions.RayTaskError as wrapper:
        error = original_error(wrapper)
    except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as death:
        error = ReplicaDied(f"{type(death).__name__}: {death}")
    except ray.exceptions.RayError as failure:
        # A process that is killed for memory, or with its node, fails its calls in words of their own.
        died = isinstance(failure, ray.exceptions.OutOfMemoryError | ray.exceptions.NodeDiedError)
        error = (ReplicaDied if died else RuntimeError)(f"{type(failure).__name__}: {failure}")
    await asyncio.gather(*others, return_exceptions=True)
    try:
        raise error
    finally:
        del error  # a cycle through this frame would keep the call's refs until a garbage collection
