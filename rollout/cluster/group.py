"""Launching a group of replicas or connecting to one, and the caller's handle on it."""

import atexit
import contextlib
import dataclasses
import math
import os
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from lora.errors import brief_errors
from lora.validation import check_flags, check_float, check_int, check_seconds
from rollout import families
from rollout.backends import executor
from rollout.backends.diffusers import shortcuts
from rollout.cluster.coordinator import Coordinator, GroupConfig
from rollout.cluster.health import Timeouts
from rollout.cluster.on_ray import probes
from rollout.cluster.on_ray.placement import Placement, PlacementGroups
from rollout.cluster.on_ray.replica import ReplicaConfig
from rollout.cluster.on_ray.replica_client import RayReplicas
from rollout.cluster.on_ray.store import RayStore
from rollout.cluster.on_ray.transport import RayTransport, fetch
from rollout.config import EngineConfig
from rollout.methods import EngineMethods, Submit
from rollout.runtime.pending import Pending
from rollout.sampling import samplers
from rollout.sampling.precision import Precision
from weightsync.checkpoints.adapters import Checkpoints
from weightsync.on_ray.connection import connected_ray, imported_ray, join_ray

T = TypeVar("T")
NAMESPACE = "lorasync"  # Ray's, for the names of coordinators
_POLL_SECONDS = 0.1
_PROBE_SECONDS = 10.0


@brief_errors
class EngineGroup(EngineMethods):
    """A handle on a group of replicas, with an engine's methods. `launch` and `connect` return one.

    Pass it to any Ray task or actor, or find it with `connect`. `submit` has the same methods, returning at once.
    """

    def __init__(self, name: str, coordinator: Any, launcher: str | None = None) -> None:
        transport = RayTransport(coordinator, launcher)
        super().__init__(transport)
        self.name = name
        self.submit = GroupSubmit(transport)
        self._coordinator = coordinator
        self._owns_group = launcher is not None

    @property
    def address(self) -> str:
        """The address of its Ray cluster, for `connect` in another process."""
        return connected_ray().get_runtime_context().gcs_address

    @property
    def actors(self) -> list[Any]:
        """The replicas' present actors. A replica that has died has a new one."""
        return fetch(self._coordinator.actors.remote())

    def add_replicas(
        self, count: int = 1, *, placement_group: Any = None, bundles: Sequence[int] | None = None
    ) -> None:
        """Start `count` more replicas, and return once they have the group's weights, adapters and sleep state.

        `placement_group` and `bundles` are as in `launch`.
        """
        self.submit.add_replicas(count, placement_group=placement_group, bundles=bundles).result()

    def close(self) -> None:
        """End the group if this is the handle that `launch` returned. Any other handle, or copy, only detaches."""
        if self._owns_group:
            self.shutdown()
        super().close()

    def shutdown(self) -> None:
        """End the group, for every holder of a handle."""
        import ray

        atexit.unregister(self.close)
        if not ray.is_initialized():
            return
        with contextlib.suppress(ray.exceptions.RayError, ray.exceptions.ActorHandleNotFoundError):
            # Killing is asynchronous. This is sent first, as a call that begins in a dying actor can abort it noisily.
            death = self._coordinator.lifetime.remote()
            try:
                ray.get(self._coordinator.close.remote(), timeout=30)
            finally:
                ray.kill(self._coordinator)
                ray.get(death, timeout=30)

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineGroup, (self.name, self._coordinator)


@brief_errors
class GroupSubmit(Submit):
    """A group's methods, returning at once."""

    _transport: RayTransport

    def add_replicas(
        self, count: int = 1, *, placement_group: Any = None, bundles: Sequence[int] | None = None
    ) -> Pending[None]:
        """Start `add_replicas`."""
        count = check_int("replicas", count, 1)
        return Pending(self._transport.add_replicas(count, placement_group, bundles), _warn_of)


@brief_errors
def launch(
    model: Any,
    *,
    replicas: int = 1,
    name: str | None = None,
    gpus_per_replica: float | None = None,
    cpus_per_replica: float = 0,
    placement_group: Any = None,
    bundles: Sequence[int] | None = None,
    strategy: str = "PACK",
    threads: int | None = None,
    placement_timeout: float = 120.0,
    start_timeout: float = 1800.0,
    stall_timeout: float = 30.0,
    step_timeout: float = 1800.0,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    keep_checkpoints: int = 3,
    allow_other_base: bool = False,
    asleep: bool = False,
    **engine_options: Any,
) -> EngineGroup:
    """Start engines as Ray actors: on the cluster already joined, the one in RAY_ADDRESS, or a private one.

    The group lives until the returned handle is closed or this process ends. See docs/clusters.md.

    Args:
        model: What `Engine` takes.
        replicas: How many engines to start.
        name: The name by which `connect` finds the group. By default it is random.
        gpus_per_replica: The GPUs to reserve for each, which may be a fraction. The default is 1, or
            `tensor_parallel_size`; it is 0 if the cluster has no GPU or `device` is not CUDA.
        cpus_per_replica: The CPUs to reserve for each.
        placement_group: A Ray placement group to run in, such as the trainer's. By default the group makes its own.
        bundles: Each replica's bundle in the placement group. By default replica i goes in bundle i.
        strategy: Ray's strategy for the group's own placement group.
        threads: Torch's CPU threads in each replica. The default is this process's number.
        placement_timeout: The seconds to wait for the group's own placement group.
        start_timeout: The seconds that a replica has to load, or to come back.
        stall_timeout: The seconds after which a silent replica is replaced, unless it is computing.
        step_timeout: The seconds that a replica has for one denoising step, or any other one call.
        checkpoint_dir: A directory in which each update is stored, and from which the group resumes.
        keep_checkpoints: How many versions to keep there.
        allow_other_base: Whether to resume from checkpoints that were made on other base weights.
        asleep: Whether the group starts asleep.
        **engine_options: The other options of `Engine`, for every replica.
    """
    check_flags(allow_other_base=allow_other_base, asleep=asleep)
    check_int("replicas", replicas, 1)
    placement_timeout = _checked_timeout("placement_timeout", placement_timeout)
    timeouts = Timeouts(
        _checked_timeout("start_timeout", start_timeout),
        _checked_timeout("stall_timeout", stall_timeout),
        _checked_timeout("step_timeout", step_timeout),
    )
    checkpoints = None if checkpoint_dir is None else Checkpoints(Path(checkpoint_dir).absolute(), keep_checkpoints)
    precision = dataclasses.replace(Precision.current(), switches={})  # a replica keeps its own, and records them
    if threads is not None:
        precision = dataclasses.replace(precision, threads=check_int("threads", threads, 1))
    ray = connected_ray()
    if gpus_per_replica is None:
        device = str(engine_options.get("device") or "cuda")
        wants_gpu = device.startswith("cuda") and ray.cluster_resources().get("GPU")
        if wants_gpu and placement_group is not None:
            raise ValueError("say with gpus_per_replica how much of each bundle's GPU the trainer leaves, such as 0.1")
        gpus_per_replica = engine_options.get("tensor_parallel_size", 1) if wants_gpu else 0
    name = name or f"engine-{uuid.uuid4().hex[:8]}"
    if _coordinator_named(name):
        raise ValueError(f"an engine group named {name!r} is already running; connect to it, or use another name")
    options = {
        key: _absolute_if_path(value) if key in ("lora_path", "sleep_dir") else value
        for key, value in engine_options.items()
    }
    engine = EngineConfig.of(_absolute_if_path(model), **options)
    context = ray.get_runtime_context()
    launch_id = uuid.uuid4().hex
    factory = RayReplicas(
        ray.put(ReplicaConfig(engine, families.registered(), samplers.registered(), precision)),
        Placement(gpus_per_replica, cpus_per_replica, strategy, placement_timeout, PlacementGroups(name, launch_id)),
    )
    chosen_shortcuts = shortcuts.choose_shortcuts(engine, offloaded=engine.offload != "none")
    merges = engine.invariant or "merge" in chosen_shortcuts
    config = GroupConfig(name, engine.max_batch_size, merges, asleep, timeouts)
    store = RayStore(context.get_worker_id(), checkpoints, allow_other_base)
    # On this node, so that losing a node of replicas loses neither the group nor its versions.
    actor = ray.remote(Coordinator).options(
        name=name, namespace=NAMESPACE, max_concurrency=100_000, **probes.on_node(context.get_node_id())
    )
    group = EngineGroup(name, actor.remote(config, factory, store), context.get_worker_id())
    atexit.register(group.close)
    try:
        probes.free_placement_groups_after(group._coordinator, name, launch_id, NAMESPACE)
        group.add_replicas(replicas, placement_group=placement_group, bundles=bundles)
    except BaseException:
        group.close()
        raise
    _announce(name, group.address)
    return group


@brief_errors
def connect(name: str, *, address: str | None = None, wait: float = 0.0) -> EngineGroup:
    """Return the running group that was launched with this name.

    It waits up to `wait` seconds for the group, and starts no Ray.
    A process that has joined no cluster joins the one at `address`, else the one in RAY_ADDRESS, else the one on which
    another rank of its torch.distributed job launched the group.
    """
    deadline = time.monotonic() + check_float("wait", wait)
    ray = _joined_ray(name, address, deadline)

    def running() -> EngineGroup | None:
        if coordinator := _coordinator_named(name):
            group = EngineGroup(name, coordinator)
            return group if not wait or group.actors else None  # it has none while they load
        return None

    if group := _poll(deadline, running):
        return group
    here = ray.get_runtime_context().gcs_address
    elsewhere = address or _announced_address(name)
    message = f"there is no engine group named {name!r} running; the cluster at {here} has {group_names()}"
    if elsewhere not in (None, "auto", here):
        message += f". The group is at {elsewhere}: call connect before anything that starts Ray, such as publish"
    raise LookupError(message)


def group_names() -> list[str]:
    """Return the names of the groups on this cluster."""
    named = connected_ray().util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in named if actor["namespace"] == NAMESPACE)


def _coordinator_named(name: str) -> Any:
    """Return the live coordinator of this name, or None.

    A process goes on finding a dead actor by its name until it has killed that actor.
    """
    ray = connected_ray()
    with contextlib.suppress(ValueError):
        coordinator = ray.get_actor(name, namespace=NAMESPACE)
        try:
            ray.get(coordinator.actors.remote(), timeout=_PROBE_SECONDS)
        except ray.exceptions.ActorDiedError:
            ray.kill(coordinator)
            return ray.get_actor(name, namespace=NAMESPACE)
        except ray.exceptions.RayError:  # it is slow, or out of reach for now
            pass
        return coordinator
    return None


def _joined_ray(name: str, address: str | None, deadline: float) -> ModuleType:
    """Return `ray`, connected: as it is already, or to `address`, RAY_ADDRESS, or where a rank launched `name`."""
    ray = imported_ray()
    if ray.is_initialized():
        return ray
    named = (given for given in (address, os.environ.get("RAY_ADDRESS")) if given not in (None, "", "local"))
    address = next(named, None) or _poll(deadline, lambda: _announced_address(name))
    if address is None:
        others = (
            "no rank of this job has launched it" if _distributed_store() else "torch.distributed is not initialised"
        )
        raise LookupError(
            f"cannot find the engine group {name!r}: this process has joined no Ray cluster, "
            f"RAY_ADDRESS is not set, and {others}. "
            "Pass address= (the launcher's engine.address, or 'auto'), or wait= if it is still to come"
        )
    join_ray(address)
    return ray


def _announce(name: str, address: str) -> None:
    """Tell the other ranks of this torch.distributed job, if there is one, the address of the group's cluster."""
    store = _distributed_store()
    if store is not None:
        store.set(_store_key(name), address)


def _announced_address(name: str) -> str | None:
    """Return the address that a rank of this job has announced for the group, or None."""
    store = _distributed_store()
    return store.get(_store_key(name)).decode() if store is not None and store.check([_store_key(name)]) else None


def _distributed_store() -> Any:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.distributed_c10d._get_default_store()


def _store_key(name: str) -> str:
    return f"lorasync/{name}"


def _poll(deadline: float, find: Callable[[], T | None]) -> T | None:
    """Call `find` until it gives something or the deadline passes, and return its last result."""
    found = find()
    while found is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        found = find()
    return found


def _checked_timeout(name: str, value: float | None) -> float:
    return math.inf if value is None else check_seconds(name, value, positive=True)


def _warn_of(messages: Sequence[str]) -> None:
    for message in messages:
        executor.warn(message)


def _absolute_if_path(source: Any) -> Any:
    """Make a path absolute if it exists here, as a replica has its own working directory."""
    return os.path.abspath(source) if isinstance(source, str | os.PathLike) and os.path.exists(source) else source
