"""Replicas as Ray actors, seen from the coordinator."""

import asyncio
import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.cluster.client import ReplicaDied, Reservation, Source, StagedUpdate
from rollout.cluster.placement import Placement
from rollout.cluster.replica import Replica
from rollout.runtime.batch import Plan, Share, Work
from weightsync import Receipt, UpdateRefs
from weightsync.checkpoints import Checkpoints

_LANES = {"staging": 1, "control": 2}  # an actor's threads, beside the one that does its work
_BUNDLES = 64  # the most objects that one share's inputs are cut into


@dataclass(frozen=True)
class RayReplicas:
    config: Any  # a ref to a ReplicaConfig, as it can hold a whole pipeline
    placement: Placement

    async def reserve(self, count: int, placement_group: Any, bundles: Sequence[int] | None) -> Reservation:
        import ray

        options, made = await self.placement.reserve(count, placement_group, bundles)

        def release() -> None:
            if made:
                ray.util.remove_placement_group(made)

        return Reservation([functools.partial(RayReplica, self.config, one) for one in options], release)


class RayReplica:
    """A `ReplicaClient`."""

    def __init__(self, config: Any, options: dict[str, Any]) -> None:
        import ray

        self._config = config
        self.actor = ray.remote(concurrency_groups=_LANES)(Replica).options(**options).remote()

    async def start(self, asleep: bool) -> dict[str, Any]:
        return await _answer(self.actor.start.remote(self._config, asleep))

    async def stage(self, number: int, source: Source, timeout: float, keep: bool, aside: bool) -> StagedUpdate:
        method = self.actor.stage.options(num_returns=3, concurrency_group="staging" if aside else None)
        summary, manifest, buffer = method.remote(number, source, timeout, keep)
        receipt, nbytes = await _answer(summary, [manifest, buffer])
        copy = UpdateRefs(manifest, buffer, receipt.name, receipt.version, receipt.digest) if keep else None
        return StagedUpdate(receipt, nbytes, copy)

    async def save(self, number: int, checkpoints: Checkpoints) -> None:
        await _answer(self.actor.save.options(concurrency_group="staging").remote(number, checkpoints))

    async def commit(self, number: int, in_use: Collection[Receipt]) -> None:
        await _answer(self.actor.commit.remote(number, in_use))

    async def discard(self, number: int) -> None:
        await _answer(self.actor.discard.remote(number))

    async def release_all_but(self, retired: Collection[Receipt]) -> None:
        await _answer(self.actor.release_all_but.remote(retired))

    async def stored_names(self, checkpoints: Checkpoints) -> list[str]:
        return await _answer(self.actor.stored_names.remote(checkpoints))

    async def remove(self, names: Sequence[str], checkpoints: Checkpoints | None) -> None:
        await _answer(self.actor.remove.remote(names, checkpoints))

    async def sleep(self, level: int, release_lora: bool) -> None:
        await _answer(self.actor.sleep.remote(level, release_lora))

    async def wake(self) -> None:
        await _answer(self.actor.wake.remote())

    async def prepare(self, number: int, request: Any, share: Share, group_size: int) -> tuple[Plan, Mapping[int, Any]]:
        groups = list(share.members(group_size))
        size = -(-len(groups) // _BUNDLES)
        bundles = [groups[at : at + size] for at in range(0, len(groups), size)]
        plan, *refs = self.actor.prepare.options(num_returns=1 + len(bundles)).remote(number, request, share, bundles)
        inputs = {group: ref for bundle, ref in zip(bundles, refs, strict=True) for group in bundle}
        return await _answer(plan, refs), inputs

    async def run(self, number: int, work: Work, inputs: Sequence[Any]) -> Sequence[Any]:
        ended, *results = self.actor.run.options(num_returns=1 + len(work.rows)).remote(number, work, inputs)
        await _answer(ended, results)
        return results

    async def drop(self, number: int, calls: Collection[str]) -> None:
        await _answer(_beside_work(self.actor.drop).remote(number, calls))

    async def progress(self, number: int) -> float:
        return await _answer(_beside_work(self.actor.progress).remote(number))

    async def status(self) -> dict[str, Any]:
        return await _answer(_beside_work(self.actor.status).remote())

    async def ping(self) -> None:
        await _answer(_beside_work(self.actor.ping).remote())

    async def close(self) -> None:
        await _answer(self.actor.close.remote())

    async def kill(self) -> None:
        import ray

        ray.kill(self.actor)
        with contextlib.suppress(ReplicaDied):
            while True:  # killing is asynchronous
                await self.ping()
                await asyncio.sleep(0.02)


def original(error: BaseException) -> BaseException:
    """The error as it was raised, without the wrappers that each hop through Ray adds."""
    import ray

    while isinstance(error, ray.exceptions.RayTaskError):
        wrapper, error = error, error.cause
        if not getattr(error, "__notes__", None):  # the first hop knows where it happened
            error.add_note(f"Raised in {wrapper}")
    return error


def _beside_work(method: Any) -> Any:
    return method.options(concurrency_group="control")


async def _answer(ref: Any, others: Sequence[Any] = ()) -> Any:
    """The call's `others` results fail with it, and Ray would print each as an error that nobody handled."""
    import ray

    try:
        return await ref
    except ray.exceptions.RayTaskError as wrapper:
        error = original(wrapper)
    except ray.exceptions.RayError as death:
        error = ReplicaDied(f"{type(death).__name__}: {death}")
    await asyncio.gather(*others, return_exceptions=True)
    try:
        raise error
    finally:
        del error  # a cycle through this frame would keep the call's refs until a garbage collection
