"""Accepted versions on disk: for each name a folder, and in it a safetensors file and a manifest for each version.

The manifest is renamed into place last, and is the mark that a version is whole.
"""

import contextlib
import json
import logging
import numbers
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from safetensors import SafetensorError

from lora import Adapter, wire
from lora.errors import brief, quoted
from weightsync.base_record import BaseRecord
from weightsync.errors import UpdateError
from weightsync.update import Update, pack, unpack

logger = logging.getLogger(__name__)

FORMAT = 2
_PREFIX = "adapter-"
_MANIFEST = re.compile(r"v[0-9]+\.json")
TENSORS = re.compile(r"v[0-9]+-[0-9a-f]{32}\.safetensors")
DAMAGE = (ValueError, KeyError, TypeError, RecursionError, OSError)

T = TypeVar("T")


class Checkpoint(NamedTuple):
    update: Update
    base: BaseRecord | None  # format 1 recorded none


@dataclass(frozen=True)
class Checkpoints:
    root: Path
    keep: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.keep, numbers.Integral) or self.keep < 1:
            raise ValueError(f"keep_checkpoints must be at least 1, and a whole number, not {quoted(self.keep)}")

    def names(self) -> list[str]:
        folders = {path.parent for path in self.files()}
        return sorted(unquote(folder.name.removeprefix(_PREFIX)) for folder in folders if has_versions(folder))

    def files(self, name: str | None = None) -> set[Path]:
        """The manifests and tensors of one adapter or of all. Their names hold each version and digest."""
        if name is None:
            folders = [path for path in _listed(self.root) if path.name.startswith(_PREFIX) and not path.is_file()]
        else:
            folders = [self.folder(name)]
        return {path for folder in folders for path in files_in(folder)}

    def files_for(self, update: Update) -> tuple[Path, Path]:
        folder = self.folder(update.name)
        return manifest_path(folder, update.version), tensors_path(folder, update.version, update.digest)

    def draft(self, update: Update, base: BaseRecord | None) -> "Draft":
        return _AdapterDraft(self.folder(update.name), self.keep, update, base)

    def save(self, update: Update, base: BaseRecord | None = None) -> None:
        """All of a draft's steps."""
        draft = self.draft(update, base)
        draft.publish()
        draft.tidy()

    def newest(self, name: str) -> Update:
        return self.read(name).update

    def read(self, name: str) -> Checkpoint:
        return newest_whole(self.folder(name), lambda path, version: _read(path, name, version))

    def remove(self, name: str) -> None:
        for path in reversed(_manifests(self.folder(name)).values()):
            path.unlink()
        shutil.rmtree(self.folder(name), ignore_errors=True)

    def folder(self, name: str) -> Path:
        return self.root / f"{_PREFIX}{quote(name, safe='')}"


class Draft:
    """A version on its way to being its name's newest. A kill at any point leaves the old newest, or this.

    made (all is written; no reader sees it) -> published (it is the newest) -> tidied (older files have gone)
    Until it is tidied, `withdraw` leaves the folder as it was found.
    """

    def __init__(self, folder: Path, keep: int, version: int, title: str) -> None:
        self.folder, self._keep, self._version, self._title = folder, keep, version, title
        self._manifest = manifest_path(folder, version)
        self._partial = folder / "manifest.partial"
        self._own: list[Path] = []  # the files that were not there before, the manifest first
        self._displaced: dict[Path, bytes] = {}  # manifests, the newest first

    def publish(self) -> None:
        """Any later versions, which a rewind has left behind, go."""
        with self._or_withdrawn():
            manifests = _manifests(self.folder).items()
            self._displaced = {path: path.read_bytes() for number, path in manifests if number >= self._version}
            self._partial.replace(self._manifest)
            flush(self.folder)
            for path in reversed(self._displaced):
                if path != self._manifest:
                    path.unlink()
            flush(self.folder)

    def withdraw(self) -> None:
        try:
            for path, content in self._displaced.items():
                if not path.exists() or path.read_bytes() != content:
                    self._write_partial(content)
                    self._partial.replace(path)
            for path in (*self._own, self._partial):
                path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning(
                brief(f"the refused version {self._version} could not be cleared from {self.folder}: {error}")
            )

    def tidy(self) -> None:
        """The version stands, whatever becomes of this."""
        try:
            manifests = list(_manifests(self.folder).values())
            for path in reversed(manifests[self._keep :]):
                path.unlink()
            needed = self.needed(manifests[1 : self._keep])
            for path in self.folder.iterdir():
                unfinished = path.suffix == ".partial" or path.name.startswith(".tmp")  # a write that was killed
                if unfinished or (TENSORS.fullmatch(path.name) and path not in needed):
                    path.unlink()
        except (OSError, UpdateError) as error:
            logger.warning("old checkpoints could not be cleared from %s: %s", self.folder, error)

    def needed(self, earlier: Sequence[Path]) -> set[Path]:
        """The files of tensors that this version has, and that those with these manifests have."""
        raise NotImplementedError

    @contextlib.contextmanager
    def making(self, tensors: Iterable[Path], fields: Mapping[str, Any]) -> Iterator[None]:
        """Around the writing of `tensors`. `fields` are the manifest's."""
        with self._or_withdrawn():
            self._own = [path for path in (self._manifest, *tensors) if not path.exists()]
            yield
            self._write_partial(json.dumps(fields).encode())

    def _write_partial(self, content: bytes) -> None:
        self._partial.write_bytes(content)
        flush(self._partial)

    @contextlib.contextmanager
    def _or_withdrawn(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, UpdateError) as error:
            self.withdraw()
            raise UpdateError(f"{self._title} could not be stored in {self.folder}: {error}") from None


class _AdapterDraft(Draft):
    def __init__(self, folder: Path, keep: int, update: Update, base: BaseRecord | None) -> None:
        (name, version, digest, _), adapter = unpack(update)
        super().__init__(folder, keep, version, f"version {version} of {name!r}")
        self._tensors = tensors_path(folder, version, digest)
        fields = {"format": FORMAT, "name": name, "version": version, "digest": digest, "base": base and base.encode()}
        with self.making([self._tensors], fields):
            wire.write_file(adapter, self._tensors)
            flush(self._tensors)

    def needed(self, earlier: Sequence[Path]) -> set[Path]:
        prefixes = tuple(f"{path.stem}-" for path in earlier)
        return {self._tensors, *(path for path in self.folder.iterdir() if path.name.startswith(prefixes))}


def newest_whole(folder: Path, read: Callable[[Path, int], T]) -> T:
    """What `read` makes of the newest manifest and version that it does not find damaged.

    One that is only out of reach is not passed over, as a push would delete it.
    """
    for version, path in _manifests(folder).items():
        try:
            return read(path, version)
        except DAMAGE as error:
            cause = error.__cause__ or error
            if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
                raise UpdateError(f"the checkpoint {path} cannot be read: {cause}") from None
            warnings.warn(f"passing over the damaged checkpoint {path}: {error!s:.500}", stacklevel=2)
    raise UpdateError(f"every checkpoint in {folder} is damaged; remove the folder to start afresh")


def read_manifest(path: Path, newest_format: int) -> dict[str, Any]:
    manifest = json.loads(path.read_bytes())
    if manifest["format"] not in range(1, newest_format + 1):
        raise UpdateError(f"{path} has format version {quoted(manifest['format'])}; upgrade lorasync to read it")
    return manifest


def files_in(folder: Path) -> set[Path]:
    return {path for path in _listed(folder) if _MANIFEST.fullmatch(path.name) or TENSORS.fullmatch(path.name)}


def has_versions(folder: Path) -> bool:
    """Of a folder that has files, so that there is a warning if it has none."""
    if not (manifests := _manifests(folder)):
        warnings.warn(brief(f"passing over {folder}, which has tensors but no manifest"), stacklevel=3)
    return bool(manifests)


def manifest_path(folder: Path, version: int) -> Path:
    return folder / f"v{version:08}.json"


def tensors_path(folder: Path, version: int, digest: str) -> Path:
    return folder / f"v{version:08}-{digest}.safetensors"


def _read(path: Path, name: str, version: int) -> Checkpoint:
    manifest = read_manifest(path, FORMAT)
    adapter = Adapter.load(path.with_name(f"{path.stem}-{manifest['digest']}.safetensors"))
    if adapter.digest != manifest["digest"]:
        raise ValueError("its tensors do not have its digest")
    base = manifest["base"] if manifest["format"] > 1 else None
    return Checkpoint(pack(adapter, version=version, name=name), base and BaseRecord.decode(base))


def _listed(folder: Path) -> list[Path]:
    """Not `glob`, which takes a folder that it may not read for an empty one."""
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UpdateError(f"checkpoints cannot be read from {folder}, or stored there: {error.strerror}") from None


def _manifests(folder: Path) -> dict[int, Path]:
    """Newest first."""
    paths = [path for path in _listed(folder) if _MANIFEST.fullmatch(path.name)]
    return dict(sorted(((int(path.stem[1:]), path) for path in paths), reverse=True))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
