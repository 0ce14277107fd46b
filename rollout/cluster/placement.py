"""Where replicas run."""

import asyncio
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.cluster.rooms import PlacementGroups, free, nodes_of
from rollout.cluster.spreading import ReplicaBundle, spread

logger = logging.getLogger(__name__)

_SPREAD_SECONDS = 120.0


@dataclass(frozen=True)
class Placement:
    gpus: float
    cpus: float
    strategy: str
    timeout: float
    rooms: PlacementGroups
    _seats: list[ReplicaBundle] = field(default_factory=list, init=False)

    async def reserve(
        self, count: int, group: Any, bundles: Sequence[int] | None
    ) -> tuple[list[dict[str, Any]], Callable[[], None]]:
        """Actor options for `count` replicas, and how to free what was reserved for them: nothing, in a given group."""
        bundles = range(count) if bundles is None else bundles
        there_are = count if group is None else group.bundle_count
        if len(bundles) != count or not all(0 <= bundle < there_are for bundle in bundles):
            raise ValueError(f"{count} replicas need one each of the group's {there_are} bundles, not {list(bundles)}")
        if group is not None:
            return [self._options(group, bundle) for bundle in bundles], lambda: None
        room = await self._room_for(count)  # this settles the waiting, and each one's node
        if self._must_spread():
            if seats := await self._spread(room):
                self._seats.extend(seats)
                return [self._options(seats[at].room, 0) for at in bundles], functools.partial(self._leave, seats)
            logger.warning("could not spread %d replicas over the GPUs, so they go where Ray puts them", count)
            room = await self._room_for(count)
        return [self._options(room, bundle) for bundle in bundles], functools.partial(free, [room])

    @property
    def _bundle(self) -> dict[str, float]:
        wanted = {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}
        # A bundle cannot be empty, and a sliver of a CPU would keep a trainer from getting a whole one.
        return wanted or {"memory": 1 << 20}

    def _must_spread(self) -> bool:
        import ray

        could_share = 0 < self.gpus <= 0.5 and self.strategy != "STRICT_SPREAD"
        return could_share and ray.cluster_resources().get("GPU", 0) > 1

    async def _room_for(self, count: int) -> Any:
        return await self.rooms.wait_for([self._bundle] * count, self.strategy, self.timeout)

    async def _spread(self, room: Any) -> list[ReplicaBundle]:
        """In place of `room`, which it frees."""
        import ray

        try:
            nodes = await nodes_of(room)
        finally:
            free([room])
        taken = [seat.card for seat in self._seats]
        try:
            async with asyncio.timeout(_SPREAD_SECONDS):
                return await spread(self.rooms, self._bundle, nodes, taken, stay=self.strategy == "STRICT_PACK")
        except (TimeoutError, ray.exceptions.RayError):  # such as for a node that is lost meanwhile
            return []

    def _leave(self, seats: Sequence[ReplicaBundle]) -> None:
        for seat in seats:
            self._seats.remove(seat)
        free([seat.room for seat in seats])

    def _options(self, room: Any, bundle: int) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(room, placement_group_bundle_index=bundle)
        return {"num_gpus": self.gpus, "num_cpus": self.cpus, "scheduling_strategy": strategy}
