"""What every update has in common, and an adapter's update: a manifest and one flat buffer.

The other kind, an update of weights, is in `weights/update.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgpack
import numpy as np
import xxhash

from lora import Adapter, AdapterError
from lora.adapter import from_bytes, layout_in, to_bytes
from lora.errors import brief_errors, quoted
from weightsync.errors import UpdateError
from weightsync.on_ray import refs
from weightsync.versions import Header, checked_version

if TYPE_CHECKING:
    from weightsync.weights.update import WeightsUpdate

FORMAT = 2  # the newest; an update has the oldest that can hold its layout


@brief_errors
class AnyUpdate:
    """An update of an adapter or of weights, whose bytes are in this process or in Ray's object store."""

    is_weights = False
    owner: str | None = None  # the Ray worker id of the process that published it

    if TYPE_CHECKING:  # refs to an adapter have it as a field, which a real property here would hide

        @property
        def header(self) -> Header: ...

    def __repr__(self) -> str:
        try:
            return f"<{type(self).__name__}: {self.header.title}>"
        except UpdateError:
            return f"<{type(self).__name__}: damaged>"

    @property
    def name(self) -> str:
        """The name under which the adapter is served, or "weights"."""
        return self.header.name

    @property
    def version(self) -> int:
        """The number that orders the updates of this adapter, or of the weights."""
        return self.header.version

    @property
    def digest(self) -> str:
        """The hash of the adapter, or of the tensors' names, dtypes, shapes and values, as the manifest states it."""
        return self.header.digest

    def fetched(self, timeout: float) -> "Update | WeightsUpdate":
        """Return the update in a form that this process can read. Bytes that take over `timeout` seconds are lost."""
        raise NotImplementedError

    def published(self) -> "AnyUpdate":
        """Return refs to the update in Ray's object store, putting it there if need be."""
        return self

    def renamed(self, full_names: Sequence[str]) -> Self:
        """Return the update under the name that each of its tensors has on an engine. An adapter keeps its own."""
        return self


def sealed(format: int, fields: dict[str, Any], covered: bytes) -> bytes:
    """Encode a manifest of either kind: its format version, its `fields`, and a checksum of `covered`."""
    return msgpack.packb({"format": format, **fields, "checksum": xxhash.xxh3_64_hexdigest(covered)})


@contextlib.contextmanager
def unsealed(encoded: bytes, newest_format: int, covered: Callable[[Any], bytes]) -> Iterator[dict[str, Any]]:
    """Yield the fields of what `sealed` wrote. Any fault in them, here or in the block, raises `UpdateError`."""
    try:
        fields = msgpack.unpackb(encoded)
        if fields["format"] not in range(1, newest_format + 1):
            raise UpdateError(
                f"the update has format version {fields['format']!r}, and this lorasync reads up to {newest_format}: "
                "it is corrupt, or from a newer release"
            )
        if fields["checksum"] != xxhash.xxh3_64_hexdigest(covered(fields)):
            raise ValueError("its checksum does not match")
        yield fields
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise UpdateError(f"the update's manifest is corrupt: {error!r}") from None


class Manifest(NamedTuple):
    """What an adapter's update says of itself. The fields and their order are the format."""

    name: str
    version: int
    digest: str  # of the adapter; the checksum covers the name and the version too
    layout: bytes  # describes the tensors in the buffer

    def encode(self, format: int = 1) -> bytes:
        """Return the bytes that `decode` reads."""
        fields = self._asdict()
        return sealed(format, fields, _checksummed(fields))

    @classmethod
    def decode(cls, encoded: bytes) -> "Manifest":
        """Read what `encode` wrote. Raises `UpdateError` if it is corrupt or of another format."""
        with unsealed(encoded, FORMAT, _checksummed) as fields:
            return cls(*(fields[key] for key in cls._fields))


def _checksummed(fields: dict[str, Any]) -> bytes:
    return msgpack.packb([fields[key] for key in Manifest._fields])


@brief_errors
@dataclass(frozen=True, eq=False, repr=False)
class Update(AnyUpdate):
    """One version of one named adapter, as `pack` makes it. Whoever receives it verifies every byte.

    `buffer` holds the tensors' bytes, and `manifest` describes them.
    """

    manifest: bytes
    buffer: np.ndarray  # uint8

    @functools.cached_property
    def header(self) -> Header:
        """The name, version and digest in the manifest."""
        manifest = Manifest.decode(self.manifest)
        return Header(manifest.name, manifest.version, manifest.digest)

    @property
    def nbytes(self) -> int:
        """The size of the adapter's tensors."""
        return self.buffer.nbytes

    def fetched(self, timeout: float) -> Self:
        """Return the update itself."""
        return self

    def published(self) -> "UpdateRefs":
        """Put the update in Ray's object store."""
        header = self.header
        return UpdateRefs(refs.put(self.manifest), refs.put(self.buffer), header, refs.worker_id())


@brief_errors
@dataclass(frozen=True)
class UpdateRefs(AnyUpdate):
    """An update in Ray's object store, as `publish` makes it, and small enough to pass anywhere.

    `manifest` and `buffer` are refs to those of an `Update`, and `header` has its name, version and digest. The bytes
    live while this object does, and while the process that published it does, whose Ray worker id is `owner`.
    """

    manifest: Any  # ray.ObjectRef
    buffer: Any  # ray.ObjectRef
    header: Header
    owner: str | None = None

    def fetched(self, timeout: float) -> Update:
        """Fetch the bytes within `timeout` seconds, or raise `UpdateError`."""
        update = Update(*refs.get([self.manifest, self.buffer], self.header.title, timeout))
        if update.header != self.header:  # the version is checked before the fetch, by the header
            raise UpdateError(f"{self.header.title} is corrupt: its refs lead to {update.header.title}")
        return update


@brief_errors
def pack(adapter: Adapter, *, version: int, name: str = "policy") -> Update:
    """Make an update that shares the buffer of `adapter`, read-only.

    An engine serves the adapter under `name`. `version` is an integer from 0, and should rise with each update of the
    same `name`.
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"expected a lora.Adapter, got {type(adapter).__name__}; see Adapter.from_peft")
    version = checked_version(version)
    if not isinstance(name, str) or not name:
        raise ValueError(f"name must be a non-empty string, not {quoted(name)}")
    layout, buffer = to_bytes(adapter)
    return Update(Manifest(name, version, adapter.digest, layout).encode(layout_in(adapter).format), buffer)


@brief_errors
def publish(adapter: Adapter, *, version: int, name: str = "policy") -> UpdateRefs:
    """Pack `adapter` and put it in Ray's object store, where any process of the cluster can fetch it.

    `version` and `name` are as for `pack`.
    """
    return pack(adapter, version=version, name=name).published()


def checked_adapter(source: Any) -> Update | UpdateRefs:
    """Return what a caller gave `update_lora`, or raise `TypeError` if it is no adapter's update."""
    if isinstance(source, Update | UpdateRefs):
        return source
    hint = "; that is for update_weights" if isinstance(source, AnyUpdate) else ""
    raise TypeError(f"expected what weightsync.pack or weightsync.publish returns, got {type(source).__name__}{hint}")


def unpack(update: Update) -> tuple[Manifest, Adapter]:
    """Verify every byte of an update, or raise `UpdateError`. The adapter reads from the update's buffer."""
    manifest = Manifest.decode(update.manifest)
    try:
        return manifest, from_bytes(manifest.layout, _as_bytes(update.buffer), manifest.digest)
    except AdapterError as error:
        raise UpdateError(f"{update.header.title} is corrupt: {error}") from None


def _as_bytes(buffer: Any) -> np.ndarray:
    try:
        return np.frombuffer(buffer, dtype=np.uint8)
    except (TypeError, ValueError) as error:
        raise AdapterError(f"its buffer is not flat bytes ({error})") from None
