"""Tensors in safetensors files, written and read a piece at a time, which the library cannot do."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from weightsync.errors import UpdateError
from weightsync.weights.buckets import Bucket, BucketWriter
from weightsync.weights.manifest import DTYPES, Entry

_CODES = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
}
_LENGTH_BYTES = 8  # the bytes that give a header's length
_LONGEST_HEADER = 100_000_000  # as the library has it


class Stored(NamedTuple):
    """A tensor, and where its bytes begin in a file."""

    entry: Entry  # its pieces mean nothing
    path: Path
    offset: int


class FileRange(NamedTuple):
    """A stretch of a file."""

    path: str
    offset: int
    nbytes: int

    def read(self) -> np.ndarray:
        """Read the bytes, which are fewer than `nbytes` if the file is short."""
        data = np.empty(self.nbytes, np.uint8)
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                return data[: file.readinto(data.data)]
        except OSError as error:
            raise UpdateError(f"the checkpoint {self.path} cannot be read: {error.strerror}") from error


class FileBuckets(Sequence[Bucket]):
    """Buckets whose arrays are stretches of files. Any thread may read them."""

    def __init__(self, spans: Iterable[Sequence[FileRange]]) -> None:
        self._spans = list(spans)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: Any) -> Any:
        return _FileBucket(self._spans[number])


class _FileBucket(Sequence[np.ndarray]):
    """A bucket that reads each array when asked, so that taking tensors in any order reads each byte once."""

    def __init__(self, spans: Sequence[FileRange]) -> None:
        self._spans = spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, slot: Any) -> Any:
        return self._spans[slot].read()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it with its bytes, as any bucket is."""
        return list, (list(self),)


def bucketed(tensors: Iterable[Stored]) -> tuple[tuple[Entry, ...], FileBuckets]:
    """Cut stored tensors into buckets, and return their entries and those buckets. Nothing is read."""
    writer = BucketWriter(len)
    entries = []
    spans: dict[int, list[FileRange]] = {}
    for entry, path, offset in tensors:
        pieces = writer.add(np.broadcast_to(np.uint8(0), entry.nbytes))  # of its size, in no memory
        entries.append(entry._replace(pieces=tuple(pieces)))
        for piece in pieces:
            spans.setdefault(piece.bucket, []).append(FileRange(str(path), offset, piece.nbytes))
            offset += piece.nbytes
    return tuple(entries), FileBuckets(spans.values())


def laid_out(entries: Iterable[Entry]) -> tuple[bytes, dict[str, int]]:
    """Return a new file's header, and each tensor's offset in it. The widest dtypes go first, which aligns all."""
    rows, end = {}, 0
    for entry in sorted(entries, key=lambda entry: -DTYPES[entry.dtype].itemsize):
        rows[entry.full_name] = _row(entry, end)
        end += entry.nbytes
    text = json.dumps({"__metadata__": {"format": "pt"}, **rows}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: len(header) + row["data_offsets"][0] for name, row in rows.items()}


def offsets_in(path: Path, entries: Sequence[Entry]) -> dict[str, int]:
    """Return each tensor's offset, from the file's header. Raise `ValueError` unless it holds these and no more."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _LONGEST_HEADER or size != _LENGTH_BYTES + length + sum(entry.nbytes for entry in entries):
            raise ValueError(f"{path.name} is not of the size that its tensors have")
        rows = json.loads(file.read(length))
    offsets = {}
    for entry in entries:
        start, _ = rows[entry.full_name]["data_offsets"]
        if rows[entry.full_name] != _row(entry, start) or not 0 <= start <= size:
            raise ValueError(f"the header of {path.name} is wrong about {entry.full_name}")
        offsets[entry.full_name] = _LENGTH_BYTES + length + start
    return offsets


def write_at(path: Path, offset: int, blocks: Iterable[np.ndarray]) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        for block in blocks:
            file.write(block.data)


def _row(entry: Entry, start: int) -> Mapping[str, Any]:
    return {"dtype": _CODES[entry.dtype], "shape": list(entry.shape), "data_offsets": [start, start + entry.nbytes]}
