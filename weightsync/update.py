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
    """Whether this is an update of weights rather than of an adapter."""

    owner: str | None = None
    """The Ray worker id of the process that published the update, or `None` if it is not in Ray's object store."""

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
        """The name by which requests select the adapter, or `"weights"` for an update of weights."""
        return self.header.name

    @property
    def version(self) -> int:
        """The version number that the update was packed with."""
        return self.header.version

    @property
    def digest(self) -> str:
        """The hash of the update's contents. For an adapter, it equals `Adapter.digest`."""
        return self.header.digest

    def fetched(self, timeout: float) -> "Update | WeightsUpdate":
        """Return the update in a form that this process can read.

        Args:
            timeout: The number of seconds to wait for the bytes before treating them as lost.
        """
        raise NotImplementedError

    def published(self) -> "AnyUpdate":
        """Return references to the update in Ray's object store, and put it there first if necessary."""
        return self

    def renamed(self, full_names: Sequence[str]) -> Self:
        """Return the update with its tensors named as an engine names them. An adapter's update is returned as it is.

        Args:
            full_names: The engine's name for each tensor, in the update's order.
        """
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
    """One version of a named adapter, held in this process's memory, as returned by `pack`.

    Pass it to an engine's `update_lora`, which verifies every byte before using it.

    Attributes:
        manifest: The encoded name, version and digest, and the layout of the tensors in `buffer`.
        buffer: The tensors' bytes, as a read-only `uint8` array.
    """

    manifest: bytes
    buffer: np.ndarray

    @functools.cached_property
    def header(self) -> Header:
        """The name, version and digest, decoded from the manifest."""
        manifest = Manifest.decode(self.manifest)
        return Header(manifest.name, manifest.version, manifest.digest)

    @property
    def nbytes(self) -> int:
        """The size of the adapter's buffer in bytes."""
        return self.buffer.nbytes

    def fetched(self, timeout: float) -> Self:
        """Return the update itself, because its bytes are already in this process.

        Args:
            timeout: Ignored, because there is nothing to wait for.
        """
        return self

    def published(self) -> "UpdateRefs":
        """Put the update in Ray's object store, and return references to it."""
        header = self.header
        return UpdateRefs(refs.put(self.manifest), refs.put(self.buffer), header, refs.worker_id())


@brief_errors
@dataclass(frozen=True)
class UpdateRefs(AnyUpdate):
    """References to one version of a named adapter in Ray's object store, as returned by `publish`.

    Pass it to an engine's `update_lora`. It holds no tensors, so it is cheap to send to another process of the cluster.
    The bytes stay in the store as long as you keep this object and the process that published it is alive.

    Attributes:
        manifest: A `ray.ObjectRef` to the update's manifest.
        buffer: A `ray.ObjectRef` to the tensors' bytes.
        header: The update's name, version and digest.
        owner: The Ray worker id of the process that published the update.
    """

    manifest: Any
    buffer: Any
    header: Header
    owner: str | None = None

    def fetched(self, timeout: float) -> Update:
        """Fetch the bytes from Ray's object store, and return them as an `Update`.

        Args:
            timeout: The number of seconds to wait for the bytes.

        Raises:
            UpdateError: The bytes did not arrive in time, are lost, or belong to a different update.
        """
        update = Update(*refs.get([self.manifest, self.buffer], self.header.title, timeout))
        if update.header != self.header:  # the version is checked before the fetch, by the header
            raise UpdateError(f"{self.header.title} is corrupt: its refs lead to {update.header.title}")
        return update


@brief_errors
def pack(adapter: Adapter, *, version: int, name: str = "policy") -> Update:
    """Give an adapter a name and a version, ready for an engine's `update_lora`.

    This does not copy the adapter's tensors, and does not need Ray. For a group of engines, use `publish`.

    An engine holds one version of each name, and a request selects adapters by these names. A request uses `"policy"`
    unless you set its `adapter`, so keep the default name for the adapter that you train. To serve several adapters,
    either separately or as a stack, push each under its own name:

    ```python
    engine.update_lora(weightsync.pack(turbo, version=0, name="turbo"))
    engine.update_lora(weightsync.pack(trained, version=step))
    request = rollout.Request(["a cat"], steps=4, seed=0, adapter={"turbo": 1.0, "policy": 1.0})
    ```

    Args:
        adapter: The adapter to send, such as the result of `lora.Adapter.from_peft(model)`.
        version: A whole number from 0, usually the training step. Each name has its own sequence of versions. Unless
            you pass `rewind=True` to `update_lora`, an engine refuses a version that is older than its latest for that
            name, or that reuses the latest number for different values.
        name: The name by which requests select this adapter. Pushing it replaces the engine's adapter of the same name
            and leaves the others in place. It need not match the adapter's name in PEFT.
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
    """Pack an adapter and put it in Ray's object store, where every replica of a group can fetch it.

    Pass the result to `update_lora`, and keep this process alive until that call returns.

    If this process is not connected to Ray, it joins the cluster at `RAY_ADDRESS`, or starts a private Ray if that is
    not set. So call `rollout.launch` or `rollout.connect` first, to publish to the group's cluster.

    Args:
        adapter: The adapter to send, such as the result of `lora.Adapter.from_peft(model)`.
        version: A whole number from 0 that rises with each update. Each name has its own sequence, as in `pack`.
        name: The name by which requests select this adapter. They use `"policy"` by default. To serve several adapters,
            either separately or as a stack, give each its own name, as in `pack`.

    Raises:
        UpdateError: Ray's object store is full and cannot spill to disk.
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
