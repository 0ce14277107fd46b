"""Updates of weights in Ray's object store: an object for each bucket, so that no process needs them all at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lora.errors import briefly
from weightsync.errors import UpdateError
from weightsync.refs import TIMEOUT, or_lost
from weightsync.runtime import connected_ray, lent
from weightsync.versions import checked_version
from weightsync.weights import marks
from weightsync.weights.buckets import Bucket
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.packing import fill
from weightsync.weights.source import source_of
from weightsync.weights.total import Term, summed
from weightsync.weights.update import WeightsUpdate


class NoRoom(UpdateError):
    """The object store can neither hold some weights nor spill them."""


@dataclass(frozen=True)
class WeightsRefs:
    """An update of weights in Ray's object store, as `publish_weights` makes it, and small enough to pass anywhere.

    The bytes live while it does, and while the process that published it does.
    """

    manifest: bytes = field(repr=False)
    buckets: tuple[Any, ...] = field(repr=False)  # of ray.ObjectRef
    version: int
    digest: str
    owner: str | None  # the Ray worker id of the process that published it; None on a rank that only helped

    @classmethod
    def of(cls, manifest: WeightsManifest, buckets: Sequence[Any]) -> "WeightsRefs":
        """Of buckets that this process has put, or that outlive it."""
        owner = connected_ray().get_runtime_context().get_worker_id()
        return cls(manifest.encode(), tuple(buckets), manifest.version, manifest.digest, owner)


@briefly()
def publish_weights(source: Any, *, version: int, component: str | None = None) -> WeightsRefs:
    """As `pack_weights`, but each bucket goes into Ray's object store as soon as it is full.

    Under FSDP2 every rank must call this. The first alone uses Ray, and only its refs can be pushed.
    """
    version, found = checked_version(version), source_of(source, component)
    if not found.leads:
        manifest, _ = fill(found, version, lambda bucket: None)
        marks.leave(source, component, manifest)
        return WeightsRefs(manifest.encode(), (), version, manifest.digest, None)
    failures: list[Exception] = []

    def put_or_go_on(bucket: Bucket) -> Any:
        """Other ranks may be waiting for this one to gather the rest."""
        try:
            return None if failures else put(bucket)
        except Exception as error:
            failures.append(error)

    manifest, buckets = fill(found, version, put_or_go_on)
    if failures:
        buckets.clear()  # or the traceback would keep the store full
        raise failures.pop()
    marks.leave(source, component, manifest)
    return WeightsRefs.of(manifest, buckets)


def put(bucket: Bucket) -> Any:
    """Ray copies each array straight into the store, and hands it out without a copy."""
    ray = connected_ray()
    try:
        return lent(ray.put(bucket))
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise NoRoom(
            f"Ray's object store is full, and cannot spill these weights to disk ({type(error).__name__}). Drop older "
            "refs, or give Ray more object_store_memory or another object_spilling_directory"
        ) from None


class Fetched(Sequence[Bucket]):
    """Each bucket is fetched when it is asked for, within `timeout` seconds."""

    def __init__(self, refs: WeightsRefs, timeout: float) -> None:
        self._refs, self._timeout = refs, timeout

    def __len__(self) -> int:
        return len(self._refs.buckets)

    def __getitem__(self, number: Any) -> Any:
        with or_lost(f"version {self._refs.version} of the weights", self._timeout) as limit:
            return self._refs.buckets[number].future().result(limit)  # `ray.get` warns on any thread of an async actor


def as_refs(source: WeightsUpdate | WeightsRefs) -> WeightsRefs:
    """Put an update in Ray's object store. Refs are returned as they are."""
    if isinstance(source, WeightsRefs):
        return source
    manifest = WeightsManifest.decode(source.manifest)
    numbers = range(len(source.buckets))  # iterating would hold each bucket while it fetched the next
    return WeightsRefs.of(manifest, [put(source.buckets[number]) for number in numbers])


def as_update(source: WeightsUpdate | WeightsRefs, timeout: float = TIMEOUT) -> WeightsUpdate:
    """Nothing is fetched yet. An update is returned as it is."""
    return source if isinstance(source, WeightsUpdate) else WeightsUpdate(source.manifest, Fetched(source, timeout))


def added(total: WeightsRefs | None, later: WeightsRefs) -> WeightsRefs:
    """Their sum. Both are under the engine's names, and their buckets last as long as this process."""
    terms = [
        Term(WeightsManifest.decode(refs.manifest), refs.buckets, Fetched(refs, TIMEOUT))
        for refs in (total, later)
        if refs
    ]
    return WeightsRefs.of(*summed(terms, put))


def checked(source: Any) -> WeightsUpdate | WeightsRefs:
    if not isinstance(source, WeightsUpdate | WeightsRefs):
        raise TypeError(
            "expected what weightsync.pack_weights or weightsync.publish_weights returns, "
            f"got {type(source).__name__}; an adapter goes to update_lora"
        )
    if isinstance(source, WeightsRefs) and not source.buckets and source.owner is None:
        raise UpdateError("these refs hold no bytes: of a sharded model's ranks, push only those of the first")
    return source
