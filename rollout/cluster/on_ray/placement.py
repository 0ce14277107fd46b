"""Where replicas run: their placement groups, and putting those that share GPUs on different cards.

Ray puts a fraction on the fullest card that has room, whatever the strategy, and cannot be asked for a card. So this
takes one share after another, looks where each has landed, keeps those on the cards with the fewest of the group's
replicas, and frees the rest.
"""

import asyncio
import collections
import functools
import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout.cluster.on_ray.probes import Card, card_of, room_name

_ATTEMPTS = 4  # of Ray's, over half a second: room that was freed just now takes a moment to show
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class PlacementGroups:
    name: str  # the engine group's
    launch: str

    async def wait_for(self, bundles: Sequence[Mapping[str, float]], strategy: str, timeout: float) -> Any:
        import ray

        room = ray.util.placement_group(list(bundles), strategy=strategy, name=self._new_name())
        try:
            await asyncio.wait_for(asyncio.wrap_future(room.ready().future()), timeout)
        except BaseException as error:
            free([room])
            if not isinstance(error, TimeoutError):
                raise
            raise TimeoutError(
                f"found no room for {len(bundles)} replicas of {bundles[0]} ({strategy}) in {timeout:g} s; "
                f"the cluster has free {ray.available_resources()}"
            ) from None
        return room

    async def if_free(self, bundle: Mapping[str, float], node: str) -> Any:
        """Room for one bundle, on that node if it fits there; None if it fits nowhere just now.

        Ray's public ways to name a node would bind the room to it, and so lose the replica with the node.
        """
        import ray

        room = ray.util.placement_group([bundle], "STRICT_PACK", self._new_name(), _soft_target_node_id=node)
        try:
            while (table := await _table(room))["state"] in ("PENDING", "PREPARED"):
                stats = table["stats"]
                refused = stats["scheduling_state"] in ("NO_RESOURCES", "FAILED_TO_COMMIT_RESOURCES")
                if (refused and stats["scheduling_attempt"] >= _ATTEMPTS) or stats["scheduling_state"] == "INFEASIBLE":
                    break
                await asyncio.sleep(_POLL_SECONDS)
        except BaseException:
            free([room])
            raise
        if table["state"] == "CREATED":
            return room
        free([room])
        return None

    def _new_name(self) -> str:
        return room_name(self.name, self.launch, uuid.uuid4().hex[:8])


async def nodes_of(room: Any) -> list[str]:
    """Of each of its bundles."""
    return [node for _, node in sorted((await _table(room))["bundles_to_node_id"].items())]


def free(rooms: Sequence[Any]) -> None:
    import ray

    for room in rooms:
        ray.util.remove_placement_group(room)


async def _table(room: Any) -> dict[str, Any]:
    import ray

    return await asyncio.to_thread(ray.util.placement_group_table, room)


_SEARCH_SECONDS = 60.0  # after which it makes do with the cards that it has seen


class ReplicaBundle(NamedTuple):
    """A placement group for one replica."""

    room: Any
    card: Card


async def spread(
    rooms: PlacementGroups, bundle: Mapping[str, float], nodes: Sequence[str], taken: Sequence[Card], stay: bool
) -> list[ReplicaBundle]:
    """A seat for each of `nodes`, or none at all if the room has gone.

    `taken` has the card of each of the group's other replicas. Unless told to `stay`, a replica goes to another node
    rather than share a card.
    """
    share = {"GPU": bundle["GPU"]}  # alone, as spare seats would use up the node's CPUs
    load = collections.Counter(taken)
    held: list[Any] = []
    spare: list[ReplicaBundle] = []
    seats: list[ReplicaBundle] = []
    more, end = True, time.monotonic() + _SEARCH_SECONDS
    try:
        for node in nodes:
            while more and all(load[seat.card] for seat in spare) and (not spare or time.monotonic() < end):
                if more := bool(room := await rooms.if_free(share, node)):
                    held.append(room)
                    card = await card_of(room, share["GPU"])
                    if more := card.node == node or not stay:
                        spare.append(ReplicaBundle(room, card))
            if not spare:
                return []
            seat = min(spare, key=lambda seat: load[seat.card])
            spare.remove(seat)
            seats.append(seat)
            load[seat.card] += 1
        if bundle != share:
            for at, seat in enumerate(seats):  # the gap that one leaves is the tightest fit for the whole bundle
                held.remove(seat.room)
                free([seat.room])
                if not (room := await rooms.if_free(bundle, seat.card.node)):
                    return []
                held.append(room)
                seats[at] = ReplicaBundle(room, await card_of(room, share["GPU"]))
                if stay and seats[at].card.node != seat.card.node:
                    return []
        for seat in seats:
            held.remove(seat.room)
        return seats
    finally:
        free(held)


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
