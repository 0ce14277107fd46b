"""Small Ray tasks that look at a process from outside it.

Each is a nested function that names nothing of this package's, so Ray sends its code and its worker imports no torch.
"""

from typing import Any, NamedTuple

from rollout.cluster.protocols import Condition


class Card(NamedTuple):
    """One GPU of the cluster."""

    node: str
    gpu: str  # Ray's id for it there


def on_node(node: str) -> dict[str, Any]:
    """Return the options for a task or an actor that is to run on `node` or nowhere."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


async def condition_of(node: str, pid: int) -> Condition:
    """Return whether a process is computing, idle or stopped, as a task on its node sees it."""
    import ray

    def look(pid: int) -> str:
        import contextlib

        import psutil

        process = psutil.Process(pid)
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE):
            return "stopped"
        if process.cpu_percent(2) >= 10:  # Ray's own threads take about 1
            return "computing"
        for thread in process.threads():
            with contextlib.suppress(psutil.Error):
                if psutil.Process(thread.id).status() == psutil.STATUS_DISK_SLEEP:
                    return "computing"
        return "idle"

    return await ray.remote(look).options(max_retries=0, **on_node(node)).remote(pid)


async def card_of(pg: Any, gpus: float) -> Card:
    """Return the GPU on which a placement group's first bundle has its share. Ray tells only a task that runs in it."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def look() -> tuple[str, str]:
        import ray

        return ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0])

    inside = PlacementGroupSchedulingStrategy(pg, placement_group_bundle_index=0)
    task = ray.remote(max_calls=0)(look)  # or Ray would start a process for each task that has a GPU
    return Card(*await task.options(num_cpus=0, num_gpus=gpus, scheduling_strategy=inside).remote())


def placement_group_name(group: str, launch: str, unique: str) -> str:
    """Name a placement group that a coordinator makes. `launch` tells apart the groups that have had one name."""
    return f"lorasync/{launch}/{unique}/{group}"


def free_placement_groups_after(coordinator: Any, group: str, launch: str, namespace: str) -> None:
    """Start a task that frees a coordinator's placement groups when it dies, and any that were left before.

    Ray would keep a dead actor's placement groups until its job ends.
    """
    import ray

    def watch(lifetime: list[Any]) -> None:
        import time

        import ray
        from ray.util.placement_group import PlacementGroup

        def sweep(superseded: str | None) -> bool:
            """Free those of dead launches, and return whether this launch still has any."""
            # They are listed before the actors, as a coordinator is older than its placement groups.
            pgs = [pg for pg in ray.util.placement_group_table().values() if pg["state"] != "REMOVED"]
            named = ray.util.list_named_actors(all_namespaces=True)
            running = {actor["name"] for actor in named if actor["namespace"] == namespace}
            remain = False
            for pg in pgs:
                if pg["name"].startswith("lorasync/") and pg["name"].count("/") >= 3:
                    _, its_launch, _, its_group = pg["name"].split("/", 3)
                    if its_group not in running or (its_group == superseded and its_launch != launch):
                        its_id = ray.PlacementGroupID(bytes.fromhex(pg["placement_group_id"]))
                        ray.util.remove_placement_group(PlacementGroup(its_id))
                    elif its_launch == launch:
                        remain = True
            return remain

        alive = not ray.wait(lifetime, timeout=0.1)[0]
        sweep(group if alive else None)
        ray.wait(lifetime)
        while sweep(None):
            time.sleep(1)

    here = on_node(ray.get_runtime_context().get_node_id())
    ray.remote(watch).options(name="lorasync-janitor", **here).remote([coordinator.lifetime.remote()])
