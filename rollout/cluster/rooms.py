"""The placement groups that a coordinator makes for itself. Their names let `errands` free them if it dies."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.cluster.errands import room_name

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
