"""What an update of weights says of itself: each tensor's name, form and hash, and where its bytes are."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import msgpack
import torch
import xxhash

from lora.names import joined
from weightsync.update import sealed, unsealed
from weightsync.versions import WEIGHTS, Header, WeightsReceipt

FORMAT = 1
FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
DTYPES = {name: getattr(torch, name) for name in (*FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64")}


class Piece(NamedTuple):
    """A stretch of one tensor's bytes: the array at `slot` in a bucket."""

    bucket: int
    slot: int
    nbytes: int


class Entry(NamedTuple):
    """One tensor of an update."""

    component: str  # empty where the source did not say
    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str  # as a rollout's base has it
    pieces: tuple[Piece, ...]

    @property
    def full_name(self) -> str:
        return joined(self.component, self.name)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def renamed(self, full_name: str) -> Self:
        component, _, name = full_name.partition(".")
        return self._replace(component=component, name=name)


class WeightsManifest(NamedTuple):
    """The description of an update of weights. A sum of several has the `version` and the `digest` of the last."""

    version: int
    digest: str
    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, version: int, entries: Iterable[Entry]) -> Self:
        """Make the manifest of these entries. Its digest depends on neither their order nor how they were cut."""
        entries = tuple(entries)
        rows = sorted((entry.full_name, entry.dtype, entry.digest) for entry in entries)
        return cls(version, xxhash.xxh3_128_hexdigest(msgpack.packb(rows)), entries)

    @property
    def header(self) -> Header:
        return Header(WEIGHTS, self.version, self.digest, is_weights=True)

    @property
    def title(self) -> str:
        return self.header.title

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def receipt(self) -> WeightsReceipt:
        return WeightsReceipt(WEIGHTS, self.version, self.digest, len(self.entries))

    def renamed(self, full_names: Iterable[str]) -> Self:
        """Return the manifest with the name that each entry has on an engine."""
        pairs = zip(self.entries, full_names, strict=True)
        return self._replace(entries=tuple(entry.renamed(name) for entry, name in pairs))

    def encode(self) -> bytes:
        """Return the bytes that `decode` reads. The keys, and the order of the values in the body, are the format."""
        rows = []
        for entry in self.entries:
            pieces = [list(piece) for piece in entry.pieces]
            rows.append([entry.component, entry.name, entry.dtype, entry.shape, entry.digest, pieces])
        body = msgpack.packb([self.version, self.digest, rows])
        return sealed(FORMAT, {"weights": body}, body)

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """Read what `encode` wrote. Raises `UpdateError` if it is corrupt or of another format."""
        with unsealed(encoded, FORMAT, lambda fields: fields["weights"]) as fields:
            version, digest, rows = msgpack.unpackb(fields["weights"], use_list=False)
            entries = tuple(Entry._make([*row, tuple(map(Piece._make, pieces))]) for *row, pieces in rows)
            for entry in entries:
                if sum(piece.nbytes for piece in entry.pieces) != entry.nbytes:
                    raise ValueError(f"the pieces of {entry.full_name} are not of its size")
        return cls(version, digest, entries)
