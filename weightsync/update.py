"""One version of one adapter, as a manifest and a flat buffer. Nothing else crosses the wire."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from lora import Adapter, AdapterError, wire
from lora.errors import quoted
from weightsync.errors import UpdateError
from weightsync.versions import checked_version

FORMAT = 2  # the newest; an update has the oldest that can hold its layout


class Manifest(NamedTuple):
    """What an update says of itself. `layout` describes the tensors in its buffer."""

    name: str
    version: int
    digest: str
    layout: bytes

    def encode(self, format: int = 1) -> bytes:
        """The bytes that `decode` reads. These keys are the format, as is the order of the values in the checksum."""
        fields = {"name": self.name, "version": self.version, "digest": self.digest, "layout": self.layout}
        return msgpack.packb({"format": format, **fields, "checksum": self._checksum()})

    def _checksum(self) -> str:
        """The digest covers the adapter; this covers the name and version too."""
        return xxhash.xxh3_64_hexdigest(msgpack.packb([self.name, self.version, self.digest, self.layout]))

    @classmethod
    def decode(cls, encoded: bytes) -> "Manifest":
        """Read what `encode` wrote. Raises `UpdateError` if it is corrupt or of another format."""
        try:
            fields = msgpack.unpackb(encoded)
            if fields["format"] not in range(1, FORMAT + 1):
                raise UpdateError(
                    f"the update has format version {fields['format']!r}, and this lorasync reads up to {FORMAT}: "
                    "it is corrupt, or from a newer release"
                )
            manifest = cls(
                name=fields["name"], version=fields["version"], digest=fields["digest"], layout=fields["layout"]
            )
            if fields["checksum"] != manifest._checksum():
                raise ValueError("its checksum does not match")
        except (ValueError, TypeError, KeyError) as error:
            raise UpdateError(f"the update's manifest is corrupt: {error!r}") from None
        return manifest


@dataclass(frozen=True, eq=False)
class Update:
    """One version of one named adapter, as `pack` makes it. Whoever receives it verifies every byte."""

    manifest: bytes = field(repr=False)
    buffer: np.ndarray = field(repr=False)  # uint8

    @property
    def name(self) -> str:
        """The name under which the adapter is served."""
        return Manifest.decode(self.manifest).name

    @property
    def version(self) -> int:
        """The number that orders the updates of this name."""
        return Manifest.decode(self.manifest).version

    @property
    def digest(self) -> str:
        """The packed adapter's `digest`, as the manifest states it."""
        return Manifest.decode(self.manifest).digest


def pack(adapter: Adapter, *, version: int, name: str = "policy") -> Update:
    """An update that shares the adapter's buffer, read-only.

    `version` is a whole number from 0, and should rise with each update of the same `name`.
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"expected a lora.Adapter, got {type(adapter).__name__}; see Adapter.from_peft")
    version = checked_version(version)
    if not isinstance(name, str) or not name:
        raise ValueError(f"name must be a non-empty string, not {quoted(name)}")
    layout, buffer = wire.to_bytes(adapter)
    return Update(Manifest(name, version, adapter.digest, layout).encode(wire.format_of(adapter)), buffer)


def unpack(update: Update) -> tuple[Manifest, Adapter]:
    """Verify every byte, or raise `UpdateError`. The adapter reads from the update's buffer."""
    manifest = Manifest.decode(update.manifest)
    try:
        return manifest, wire.from_bytes(manifest.layout, _as_bytes(update.buffer), manifest.digest)
    except AdapterError as error:
        raise UpdateError(f"version {manifest.version} of {manifest.name!r} is corrupt: {error}") from None


def _as_bytes(buffer: Any) -> np.ndarray:
    try:
        return np.frombuffer(buffer, dtype=np.uint8)
    except (TypeError, ValueError) as error:
        raise AdapterError(f"its buffer is not flat bytes ({error})") from None
