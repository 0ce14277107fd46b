"""Putting an update's bytes in Ray's object store, and getting them back."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from weightsync.errors import UpdateError
from weightsync.on_ray.connection import connected_ray, lent

TIMEOUT = 30.0  # seconds to wait for an update's bytes


class StoreFull(UpdateError):
    """The object store can neither hold an update nor spill it."""


def put(value: Any) -> Any:
    """Put `value` in the object store, and return its ref.

    Ray copies a NumPy array straight into the store and hands it out with no copy, where it would copy a tensor.
    """
    ray = connected_ray()
    try:
        return lent(ray.put(value))
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise StoreFull(
            f"Ray's object store is full, and cannot spill this update to disk ({type(error).__name__}). Drop older "
            "refs, or give Ray more object_store_memory or another object_spilling_directory"
        ) from None


def get(refs: Sequence[Any], title: str, timeout: float) -> list[Any]:
    """Fetch the refs' values within `timeout` seconds, or raise `UpdateError` for the update called `title`."""
    ray = connected_ray()
    end = time.monotonic() + min(timeout, threading.TIMEOUT_MAX)
    try:
        # Not `ray.get`, which warns on any thread of an async actor.
        return [ref.future().result(end - time.monotonic()) for ref in refs]
    except TimeoutError:
        raise UpdateError(f"{title} is lost: its refs timed out, unresolved after {timeout:.3g} s") from None
    except ray.exceptions.RayError as error:
        cause = type(error).__name__
        raise UpdateError(f"{title} is lost ({cause}); did its publisher die? Publish it again") from None


def worker_id() -> str:
    """Return this process's Ray worker id. What it puts lives no longer than it does."""
    return connected_ray().get_runtime_context().get_worker_id()
