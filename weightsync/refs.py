"""Updates in Ray's object store."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lora import Adapter
from weightsync.errors import UpdateError
from weightsync.runtime import connected_ray, lent
from weightsync.update import Manifest, Update, pack

TIMEOUT = 30.0  # seconds to wait for an update's bytes


@dataclass(frozen=True)
class UpdateRefs:
    """An update in Ray's object store, as `publish` makes it, and small enough to pass anywhere.

    The bytes live while it does, and while the process that published it does.
    """

    manifest: Any  # ray.ObjectRef
    buffer: Any  # ray.ObjectRef
    name: str
    version: int
    digest: str
    owner: str | None = None  # the Ray worker id of the process that published it


def publish(adapter: Adapter, *, version: int, name: str = "policy") -> UpdateRefs:
    """`pack` the adapter and put it in Ray's object store, where any process of the cluster can fetch it."""
    return as_refs(pack(adapter, version=version, name=name))


def as_refs(source: Update | UpdateRefs) -> UpdateRefs:
    """Put an update in Ray's object store. Refs are returned as they are."""
    if isinstance(_checked(source), UpdateRefs):
        return source  # type: ignore[return-value]
    ray = connected_ray()
    name, version, digest, _ = Manifest.decode(source.manifest)
    # Ray hands out a NumPy array without copying it, where it would copy a tensor.
    owner = ray.get_runtime_context().get_worker_id()
    return UpdateRefs(lent(ray.put(source.manifest)), lent(ray.put(source.buffer)), name, version, digest, owner)


def as_update(source: Update | UpdateRefs, timeout: float = TIMEOUT) -> Update:
    """Fetch the bytes behind refs within `timeout` seconds, or raise `UpdateError`. An update is returned as it is."""
    if isinstance(_checked(source), Update):
        return source  # type: ignore[return-value]
    with or_lost(_title(source), timeout) as limit:
        return Update(*connected_ray().get([source.manifest, source.buffer], timeout=limit))


async def awaited_update(refs: UpdateRefs, timeout: float) -> Update:
    """`as_update` for an async actor."""
    with or_lost(_title(refs), timeout) as limit:
        return Update(*await asyncio.wait_for(asyncio.gather(refs.manifest, refs.buffer), limit))


def name_of(source: Update | UpdateRefs) -> str:
    """The adapter that an update is for, without fetching it."""
    return _checked(source).name


@contextlib.contextmanager
def or_lost(what: str, timeout: float) -> Iterator[float | None]:
    """It gives the timeout as Ray and asyncio take it."""
    try:
        yield None if timeout == math.inf else timeout
    except TimeoutError:
        raise UpdateError(f"{what} is lost: its refs timed out, unresolved after {timeout:.3g} s") from None
    except connected_ray().exceptions.RayError as error:
        raise UpdateError(f"{what} is lost ({type(error).__name__}); did its publisher die? Publish it again") from None


def _title(source: Update | UpdateRefs) -> str:
    return f"version {source.version} of {source.name!r}"


def _checked(source: Any) -> Any:
    if not isinstance(source, Update | UpdateRefs):
        hint = "; that is for update_weights" if type(source).__module__.startswith("weightsync.weights") else ""
        raise TypeError(
            f"expected what weightsync.pack or weightsync.publish returns, got {type(source).__name__}{hint}"
        )
    return source
