"""How a process finds the Ray cluster of a group that another one launched. Nothing here starts a cluster."""

import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch

from weightsync.runtime import imported_ray, join_ray

T = TypeVar("T")
_POLL_SECONDS = 0.1


def announce(name: str, address: str) -> None:
    """Tell the other ranks of this torch.distributed job, if there is one."""
    if (store := _store()) is not None:
        store.set(_key(name), address)


def joined_ray(name: str, address: str | None, deadline: float) -> ModuleType:
    """The `ray` module, connected: as it is already, or to `address`, RAY_ADDRESS, or where a rank launched `name`."""
    ray = imported_ray()
    if ray.is_initialized():
        return ray
    named = (one for one in (address, os.environ.get("RAY_ADDRESS")) if one not in (None, "", "local"))
    address = next(named, None) or until(deadline, lambda: announced(name))
    if address is None:
        others = "no rank of this job has launched it" if _store() else "torch.distributed is not initialised"
        raise LookupError(
            f"cannot find the engine group {name!r}: this process has joined no Ray cluster, "
            f"RAY_ADDRESS is not set, and {others}. "
            "Pass address= (the launcher's engine.address, or 'auto'), or wait= if it is still to come"
        )
    join_ray(address)
    return ray


def announced(name: str) -> str | None:
    store = _store()
    return store.get(_key(name)).decode() if store is not None and store.check([_key(name)]) else None


def until(deadline: float, find: Callable[[], T | None]) -> T | None:
    while (found := find()) is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return found


def _store() -> Any:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.distributed_c10d._get_default_store()


def _key(name: str) -> str:
    return f"lorasync/{name}"
