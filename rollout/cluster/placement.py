"""Where replicas run."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Placement:
    gpus: float
    cpus: float
    strategy: str
    timeout: float

    async def reserve(self, count: int, group: Any, bundles: Sequence[int] | None) -> tuple[list[dict[str, Any]], Any]:
        """Actor options for `count` replicas, and the placement group made for them unless one was given."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        made = None
        if group is None:
            wanted = {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}
            # A bundle cannot be empty, and a sliver of a CPU would keep a trainer from getting a whole one.
            group = made = ray.util.placement_group([wanted or {"memory": 1 << 20}] * count, strategy=self.strategy)
            try:
                await asyncio.wait_for(asyncio.wrap_future(group.ready().future()), self.timeout)
            except TimeoutError:
                ray.util.remove_placement_group(group)
                raise TimeoutError(
                    f"found no room for {count} replicas of {wanted} ({self.strategy}) in {self.timeout:g} s; "
                    f"the cluster has free {ray.available_resources()}"
                ) from None
        bundles = range(count) if bundles is None else bundles
        if len(bundles) != count or not all(0 <= bundle < group.bundle_count for bundle in bundles):
            raise ValueError(
                f"{count} replicas need one each of the group's {group.bundle_count} bundles, not {list(bundles)}"
            )
        strategies = [
            PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle) for bundle in bundles
        ]
        return [{"num_gpus": self.gpus, "num_cpus": self.cpus, "scheduling_strategy": one} for one in strategies], made
