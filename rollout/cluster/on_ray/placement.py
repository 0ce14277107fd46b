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

from rollout.cluster.on_ray.probes import Card, card_of, placement_group_name

logger = logging.getLogger(__name__)

_ATTEMPTS = 4  # of Ray's, over half a second: resources that were freed just now take a moment to show
_POLL_SECONDS = 0.005
_SEARCH_SECONDS = 60.0  # after which spreading makes do with the cards that it has seen
_SPREAD_SECONDS = 120.0  # after which it gives up


@dataclass(frozen=True)
class PlacementGroups:
    """A maker of Ray placement groups, named so that they can be freed after their engine group has died."""

    name: str  # the engine group's
    launch: str

    async def wait_for(self, bundles: Sequence[Mapping[str, float]], strategy: str, timeout: float) -> Any:
        """Return a placement group of these bundles, once it is ready."""
        import ray

        pg = ray.util.placement_group(list(bundles), strategy=strategy, name=self._new_name())
        try:
            await asyncio.wait_for(asyncio.wrap_future(pg.ready().future()), timeout)
        except BaseException as error:
            _free([pg])
            if not isinstance(error, TimeoutError):
                raise
            raise TimeoutError(
                f"found no room for {len(bundles)} replicas of {bundles[0]} ({strategy}) in {timeout:g} s; "
                f"the cluster has free {ray.available_resources()}"
            ) from None
        return pg

    async def if_free(self, bundle: Mapping[str, float], node: str) -> Any:
        """Return a placement group of one bundle, on `node` if it fits there, or None if it fits nowhere just now.

        Ray's public ways to name a node would bind the bundle to it, and so lose the replica with the node.
        """
        import ray

        pg = ray.util.placement_group([bundle], "STRICT_PACK", self._new_name(), _soft_target_node_id=node)
        try:
            while (table := await _table(pg))["state"] in ("PENDING", "PREPARED"):
                stats = table["stats"]
                refused = stats["scheduling_state"] in ("NO_RESOURCES", "FAILED_TO_COMMIT_RESOURCES")
                if (refused and stats["scheduling_attempt"] >= _ATTEMPTS) or stats["scheduling_state"] == "INFEASIBLE":
                    break
                await asyncio.sleep(_POLL_SECONDS)
        except BaseException:
            _free([pg])
            raise
        if table["state"] == "CREATED":
            return pg
        _free([pg])
        return None

    def _new_name(self) -> str:
        return placement_group_name(self.name, self.launch, uuid.uuid4().hex[:8])


class ReplicaBundle(NamedTuple):
    """A placement group of one bundle, for one replica, and the card that it landed on."""

    pg: Any
    card: Card


@dataclass(frozen=True)
class Placement:
    """What each of a group's replicas needs of the cluster, and the means to reserve it."""

    gpus: float
    cpus: float
    strategy: str
    timeout: float
    groups: PlacementGroups
    _spread_bundles: list[ReplicaBundle] = field(default_factory=list, init=False)

    async def reserve(
        self, count: int, placement_group: Any, bundles: Sequence[int] | None
    ) -> tuple[list[dict[str, Any]], Callable[[], None]]:
        """Return actor options for `count` replicas, and a function that frees what was reserved for them.

        Nothing is reserved in a `placement_group` that the caller gives.
        """
        bundles = range(count) if bundles is None else bundles
        bundle_count = count if placement_group is None else placement_group.bundle_count
        overfull = placement_group is None and len(set(bundles)) < count  # our own bundles fit one replica each
        if len(bundles) != count or overfull or not all(0 <= bundle < bundle_count for bundle in bundles):
            raise ValueError(
                f"{count} replicas need one each of the group's {bundle_count} bundles, not {list(bundles)}"
            )
        if placement_group is not None:
            return [self._options(placement_group, bundle) for bundle in bundles], lambda: None
        pg = await self._group_for(count)  # this settles the waiting, and each one's node
        if self._must_spread():
            if chosen := await self._spread_instead(pg):
                self._spread_bundles.extend(chosen)
                options = [self._options(chosen[index].pg, 0) for index in bundles]
                return options, functools.partial(self._release, chosen)
            logger.warning("could not spread %d replicas over the GPUs, so they go where Ray puts them", count)
            pg = await self._group_for(count)
        return [self._options(pg, bundle) for bundle in bundles], functools.partial(_free, [pg])

    @property
    def _resources(self) -> dict[str, float]:
        wanted = {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}
        # A bundle cannot be empty, and a sliver of a CPU would keep a trainer from getting a whole one.
        return wanted or {"memory": 1 << 20}

    def _must_spread(self) -> bool:
        import ray

        could_share = 0 < self.gpus <= 0.5 and self.strategy != "STRICT_SPREAD"
        return could_share and ray.cluster_resources().get("GPU", 0) > 1

    async def _group_for(self, count: int) -> Any:
        return await self.groups.wait_for([self._resources] * count, self.strategy, self.timeout)

    async def _spread_instead(self, pg: Any) -> list[ReplicaBundle]:
        """Free `pg`, and reserve bundles on different cards in its place."""
        import ray

        try:
            nodes = await _nodes_of(pg)
        finally:
            _free([pg])
        taken = [bundle.card for bundle in self._spread_bundles]
        try:
            async with asyncio.timeout(_SPREAD_SECONDS):
                return await _spread(self.groups, self._resources, nodes, taken, stay=self.strategy == "STRICT_PACK")
        except (TimeoutError, ray.exceptions.RayError):  # such as for a node that is lost meanwhile
            return []

    def _release(self, bundles: Sequence[ReplicaBundle]) -> None:
        for bundle in bundles:
            self._spread_bundles.remove(bundle)
        _free([bundle.pg for bundle in bundles])

    def _options(self, pg: Any, bundle: int) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(pg, placement_group_bundle_index=bundle)
        return {"num_gpus": self.gpus, "num_cpus": self.cpus, "scheduling_strategy": strategy}


async def _spread(
    groups: PlacementGroups, resources: Mapping[str, float], nodes: Sequence[str], taken: Sequence[Card], stay: bool
) -> list[ReplicaBundle]:
    """Reserve a bundle for each of `nodes` on the least used cards, or none at all if the resources have gone.

    `taken` has the card of each of the group's other replicas. Unless told to `stay`, a replica goes to another node
    rather than share a card.
    """
    share = {"GPU": resources["GPU"]}  # alone, as spare bundles would use up the node's CPUs
    load = collections.Counter(taken)
    held: list[Any] = []
    spare: list[ReplicaBundle] = []
    chosen: list[ReplicaBundle] = []
    more = True  # whether another share may be had
    end = time.monotonic() + _SEARCH_SECONDS
    try:
        for node in nodes:
            while more and all(load[bundle.card] for bundle in spare) and (not spare or time.monotonic() < end):
                pg = await groups.if_free(share, node)
                if not pg:
                    more = False
                    break
                held.append(pg)
                card = await card_of(pg, share["GPU"])
                more = card.node == node or not stay
                if more:
                    spare.append(ReplicaBundle(pg, card))
            if not spare:
                return []
            bundle = min(spare, key=lambda bundle: load[bundle.card])
            spare.remove(bundle)
            chosen.append(bundle)
            load[bundle.card] += 1
        if resources != share:
            for index, bundle in enumerate(chosen):  # the gap that one leaves is the tightest fit for the whole bundle
                held.remove(bundle.pg)
                _free([bundle.pg])
                pg = await groups.if_free(resources, bundle.card.node)
                if not pg:
                    return []
                held.append(pg)
                chosen[index] = ReplicaBundle(pg, await card_of(pg, share["GPU"]))
                if stay and chosen[index].card.node != bundle.card.node:
                    return []
        for bundle in chosen:
            held.remove(bundle.pg)
        return chosen
    finally:
        _free(held)


async def _nodes_of(pg: Any) -> list[str]:
    """Return the node of each of a placement group's bundles."""
    return [node for _, node in sorted((await _table(pg))["bundles_to_node_id"].items())]


def _free(pgs: Sequence[Any]) -> None:
    import ray

    for pg in pgs:
        ray.util.remove_placement_group(pg)


async def _table(pg: Any) -> dict[str, Any]:
    import ray

    return await asyncio.to_thread(ray.util.placement_group_table, pg)
