"""Where replicas run."""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout.cluster.errands import room_name


@dataclass(frozen=True)
class Placement:
    gpus: float
    cpus: float
    strategy: str
    timeout: float
    name: str  # the engine group's
    launch: str

    async def reserve(self, count: int, group: Any, bundles: Sequence[int] | None) -> tuple[list[dict[str, Any]], Any]:
        """Actor options for `count` replicas, and the placement group made for them unless one was given."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        bundles = range(count) if bundles is None else bundles
        there_are = count if group is None else group.bundle_count
        if len(bundles) != count or not all(0 <= bundle < there_are for bundle in bundles):
            raise ValueError(f"{count} replicas need one each of the group's {there_are} bundles, not {list(bundles)}")
        made = await self._make(count) if group is None else None
        strategies = [
            PlacementGroupSchedulingStrategy(made or group, placement_group_bundle_index=bundle) for bundle in bundles
        ]
        return [{"num_gpus": self.gpus, "num_cpus": self.cpus, "scheduling_strategy": one} for one in strategies], made

    async def _make(self, count: int) -> Any:
        import ray

        wanted = {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}
        # A bundle cannot be empty, and a sliver of a CPU would keep a trainer from getting a whole one.
        group = ray.util.placement_group(
            [wanted or {"memory": 1 << 20}] * count,
            strategy=self.strategy,
            name=room_name(self.name, self.launch, uuid.uuid4().hex[:8]),
        )
        try:
            await asyncio.wait_for(asyncio.wrap_future(group.ready().future()), self.timeout)
        except BaseException as error:
            ray.util.remove_placement_group(group)
            if not isinstance(error, TimeoutError):
                raise
            raise TimeoutError(
                f"found no room for {count} replicas of {wanted} ({self.strategy}) in {self.timeout:g} s; "
                f"the cluster has free {ray.available_resources()}"
            ) from None
        return group
