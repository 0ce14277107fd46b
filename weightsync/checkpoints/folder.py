"""A folder of versions, as each adapter and the weights have in a checkpoint directory.

Each version has safetensors files and a manifest. The manifest is renamed into place last, and is the mark that the
version is complete. A version that is rewound from or removed has its manifest renamed aside. Only `keep` deletes
versions.
"""

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from safetensors import SafetensorError

from lora.errors import brief, quoted, warn_user
from weightsync.base import BaseRecord
from weightsync.errors import UpdateError

logger = logging.getLogger(__name__)

_MANIFEST = re.compile(r"v[0-9]+\.json")
TENSORS = re.compile(r"v[0-9]+-[0-9a-f]{32}\.safetensors")
_ASIDE = re.compile(r"v([0-9]+)\.([0-9]+)\.aside")  # the version, and when it was set aside
# What a write that was killed leaves: ours, and the safetensors library's.
_UNFINISHED = re.compile(rf"manifest\.partial|{TENSORS.pattern}(\.[0-9]+)?\.partial|\.tmp[0-9A-Za-z]{{6}}")
_READ_ATTEMPTS = 5
DAMAGE = (ValueError, KeyError, TypeError, RecursionError, OSError)

T = TypeVar("T")


class Checkpoint(NamedTuple, Generic[T]):
    """A stored update of either kind, and the base that it was trained on."""

    update: T
    base: BaseRecord | None  # an adapter's format 1 recorded none


class Draft:
    """A version on its way to being its name's newest. A kill at any point leaves the old newest, or this.

    made (all is written; no reader sees it) -> published (it is the newest) -> tidied (older files have gone)
    Until it is tidied, `withdraw` leaves the folder's versions as they were found.
    """

    def __init__(self, folder: Path, keep: int, version: int, title: str) -> None:
        self.folder, self._keep, self._version, self._title = folder, keep, version, title
        self._manifest = manifest_path(folder, version)
        self._partial = folder / "manifest.partial"
        self._own: list[Path] = []  # the files that were not there before, the manifest first
        self._displaced: dict[Path, Path] = {}  # where each manifest that it has set aside is, the oldest first

    def publish(self) -> None:
        """Make this version the newest, and set aside any that it rewinds from."""
        with self._withdrawing_on_error():
            if self._manifest.exists():
                content = self._manifest.read_bytes()
                if content != self._partial.read_bytes():
                    copy = _aside(self._manifest)
                    self._own.append(copy)
                    copy.write_bytes(content)
                    self._displaced[self._manifest] = copy
            self._partial.replace(self._manifest)
            flush(self.folder)
            set_aside(self.folder, self._version, self._displaced)

    def withdraw(self) -> None:
        """Delete the draft's files, and put back what it set aside. A failure is only logged."""
        try:
            put_back(self._displaced)
            for path in (*self._own, self._partial):
                path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning(
                brief(f"the refused version {self._version} could not be cleared from {self.folder}: {error}")
            )

    def tidy(self, at_least: int = 1) -> None:
        """Delete all but the newest versions and, as room allows, those last set aside. A failure is only logged."""
        keep = max(self._keep, at_least)
        try:
            manifests = [*manifests_in(self.folder).values(), *_set_aside_in(self.folder)]
            for path in reversed(manifests[keep:]):
                path.unlink()
            present = listed(self.folder)
            tensors = [path for path in present if TENSORS.fullmatch(path.name)]
            written: dict[int, list[Path]] = {}
            for path in tensors:
                written.setdefault(version_in(path), []).append(path)
            needed = self.needed({path: written.get(version_in(path), []) for path in manifests[:keep]})
            unfinished = [path for path in present if _UNFINISHED.fullmatch(path.name)]
            unneeded = [path for path in tensors if path not in needed]
            for path in (*unfinished, *unneeded):
                path.unlink()
        except (OSError, UpdateError) as error:
            logger.warning("old checkpoints could not be cleared from %s: %s", self.folder, error)

    def needed(self, kept: Mapping[Path, Sequence[Path]]) -> set[Path]:
        """Return the tensor files that the `kept` manifests need. Each comes with the files that bear its version."""
        raise NotImplementedError

    @contextlib.contextmanager
    def making(self, tensors: Iterable[Path], fields: Mapping[str, Any]) -> Iterator[None]:
        """Wrap the writing of `tensors`, and then write the unpublished manifest, which has these `fields`."""
        self.tidy()  # what a killed push left may be what fills the disk
        with self._withdrawing_on_error():
            self._own = [path for path in (self._manifest, *tensors) if not path.exists()]
            yield
            self._partial.write_bytes(json.dumps(fields).encode())
            flush(self._partial)

    @contextlib.contextmanager
    def _withdrawing_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, UpdateError) as error:
            self.withdraw()
            raise UpdateError(f"{self._title} could not be stored in {self.folder}: {error}") from None


def undamaged_versions(folder: Path, read: Callable[[Path, int], T], among: Container[int] | None) -> Iterator[T]:
    """Yield `read(manifest, version)` for each version that it does not find damaged, newest first.

    One that is only out of reach is not passed over, as a push would then displace it.
    """
    for version, path in manifests_in(folder).items():
        if among is not None and version not in among:
            continue
        try:
            checkpoint = read(path, version)
        except DAMAGE as error:
            cause = error.__cause__ or error
            if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
                raise UpdateError(f"the checkpoint {path} cannot be read: {cause}") from None
            if path.exists():  # or else a writer has tidied it away
                warn_user(f"passing over the damaged checkpoint {path}: {error}")
        else:
            yield checkpoint


def newest_undamaged(folder: Path, each_undamaged: Callable[[], Iterator[T]]) -> T:
    """Return the first checkpoint that `each_undamaged` yields, or raise `UpdateError` if all are damaged."""

    def first() -> T:
        for checkpoint in each_undamaged():
            return checkpoint
        raise all_damaged(folder)

    return retry_if_files_vanish(first, lambda: files_in(folder))


def all_damaged(folder: Path) -> UpdateError:
    return UpdateError(f"every checkpoint in {folder} is damaged; move the folder away to start afresh")


def retry_if_files_vanish(read: Callable[[], T], files: Callable[[], set[Path]]) -> T:
    """Return `read()`, and try again if it fails while a writer has deleted some of the files."""
    for _ in range(_READ_ATTEMPTS):
        before = files()
        try:
            return read()
        except UpdateError:
            gone = before - files()
            if not gone:
                raise
    raise UpdateError(
        f"another engine replaces the checkpoints in {max(gone).parent} faster than they can be read. "
        "Try again, or give that engine a higher keep_checkpoints"
    )


def set_aside(folder: Path, after: int = -1, moved: dict[Path, Path] | None = None) -> None:
    """Rename the manifests of later versions, the newest last. `moved` gains each one, for `put_back`."""
    later = [path for version, path in manifests_in(folder).items() if version > after]
    for path in reversed(later):
        aside = path.replace(_aside(path))
        if moved is not None:
            moved[path] = aside
    if later:
        flush(folder)


def put_back(moved: dict[Path, Path]) -> None:
    """Undo `set_aside`."""
    while moved:
        path, aside = moved.popitem()
        aside.replace(path)


def read_manifest(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a JSON manifest, and refuse one of a newer format."""
    manifest = json.loads(path.read_bytes())
    if manifest["format"] not in range(1, newest_format + 1):
        raise UpdateError(f"{path} has format version {quoted(manifest['format'])}; upgrade lorasync to read it")
    return manifest


def files_in(folder: Path) -> set[Path]:
    """Return the folder's manifests and tensor files."""
    return {path for path in listed(folder) if _MANIFEST.fullmatch(path.name) or TENSORS.fullmatch(path.name)}


def has_versions(folder: Path) -> bool:
    """Tell whether a folder that has files has any version, and warn if it has lost its manifests."""
    manifests = manifests_in(folder)
    if not (manifests or _set_aside_in(folder)):
        warn_user(f"passing over {folder}, which has tensors but no manifest")
    return bool(manifests)


def manifests_in(folder: Path) -> dict[int, Path]:
    """Return the folder's manifests by version, newest first."""
    paths = [path for path in listed(folder) if _MANIFEST.fullmatch(path.name)]
    return dict(sorted(((version_in(path), path) for path in paths), reverse=True))


def manifest_path(folder: Path, version: int) -> Path:
    return folder / f"v{version:08}.json"


def tensors_path(folder: Path, version: int, digest: str) -> Path:
    return folder / f"v{version:08}-{digest}.safetensors"


def flush(path: Path) -> None:
    """Sync a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def listed(folder: Path) -> list[Path]:
    """List the folder. `glob` would take one that it may not read for an empty one."""
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UpdateError(f"checkpoints cannot be read from {folder}, or stored there: {error.strerror}") from None


def version_in(path: Path) -> int:
    return int(re.split("[-.]", path.name)[0].removeprefix("v"))


def _aside(manifest: Path) -> Path:
    return manifest.with_suffix(f".{time.time_ns()}.aside")


def _set_aside_in(folder: Path) -> list[Path]:
    """Return the manifests that were set aside, the last first."""
    matches = filter(None, (_ASIDE.fullmatch(path.name) for path in listed(folder)))
    ordered = sorted(matches, key=lambda match: (int(match[2]), int(match[1])), reverse=True)
    return [folder / match[0] for match in ordered]
