"""The sum of the updates of weights on disk: a manifest for each version, and safetensors files that versions share.

A version uses all of each file that it lists. All but two of them hold at least half a bucket.
"""

import contextlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from lora.errors import listing
from weightsync.base import BaseRecord
from weightsync.checkpoints.folder import (
    DAMAGE,
    TENSORS,
    Checkpoint,
    Draft,
    files_in,
    flush,
    has_versions,
    manifest_path,
    manifests_in,
    newest_undamaged,
    read_manifest,
    tensors_path,
    undamaged_versions,
)
from weightsync.checkpoints.tensor_files import Stored, bucketed, laid_out, offsets_in, write_at
from weightsync.errors import UpdateError
from weightsync.weights import buckets
from weightsync.weights.manifest import Entry, WeightsManifest
from weightsync.weights.update import Reader, WeightsUpdate

FORMAT = 1

Files = dict[Path, list[Entry]]


class Sum(NamedTuple):
    """Each tensor's newest values, under the `version` and the `digest` of the last update."""

    version: int
    digest: str
    files: Files

    def opened(self) -> WeightsUpdate:
        """Return the sum as an update that reads its files when asked. Only their headers are read now."""
        tensors = []
        for path, entries in self.files.items():
            offsets = offsets_in(path, entries)
            tensors += [Stored(entry, path, offsets[entry.full_name]) for entry in entries]
        placed, held = bucketed(tensors)
        return WeightsUpdate(WeightsManifest(self.version, self.digest, placed).encode(), held)

    def verified(self) -> WeightsUpdate:
        """Return the sum as an update, having read every byte. Raises `ValueError` if any is wrong."""
        update = self.opened()
        manifest = WeightsManifest.decode(update.manifest)
        reader = Reader(manifest, update.buckets)
        try:
            for entry in manifest.entries:
                reader.verify(entry)
        except UpdateError as error:
            raise ValueError(str(error)) from error.__cause__
        return update


class WeightsCheckpoints:
    """The checkpoints of the weights under `root`, for one writer with one draft at a time."""

    def __init__(self, root: Path, keep: int) -> None:
        self.folder, self.keep = root / "weights", keep
        self.current: Sum | None = None  # what it resumed from or last published, on which the next sum builds
        self._resumed = False
        self._listings: dict[tuple[Path, int, int], set[Path]] = {}  # each manifest's files

    def files(self) -> set[Path]:
        return set() if self.folder.is_file() else files_in(self.folder)

    def files_for(self, update: WeightsUpdate) -> set[Path]:
        """Return the files that the update's draft would write."""
        plan = _plan_files(self.folder, self._current(), WeightsManifest.decode(update.manifest))
        return {manifest_path(self.folder, update.version), *plan.fresh, *plan.carried}

    def versions(self) -> list[int]:
        """Return the stored versions, newest first."""
        return list(manifests_in(self.folder)) if self.files() and has_versions(self.folder) else []

    def resume(self) -> Checkpoint[WeightsUpdate] | None:
        """Return the newest undamaged checkpoint, or None if there are no checkpoints."""
        self.current = None
        checkpoint = newest_undamaged(self.folder, self.each_undamaged) if self.versions() else None
        self._resumed = True
        return checkpoint

    def each_undamaged(self, among: Container[int] | None = None) -> Iterator[Checkpoint[WeightsUpdate]]:
        """Yield the undamaged checkpoints, newest first, with every byte read. Later sums build on the last taken."""
        for total, checkpoint in undamaged_versions(self.folder, _read, among):
            self.current, self._resumed = total, True
            yield checkpoint

    def needed(self, kept: Mapping[Path, Sequence[Path]]) -> set[Path]:
        """Return what `Draft.needed` does. A manifest is as long as the model has tensors, so each is read once."""
        listings = {}
        for path, own in kept.items():
            status = path.stat()
            key = path, status.st_ino, status.st_mtime_ns
            listings[key] = self._listings.get(key) or _listed_in(path) or set(own)
        self._listings = listings
        return set(self.current.files if self.current else ()).union(*listings.values())

    def newest(self) -> WeightsUpdate | None:
        """Return the sum last resumed or published, verified. It never falls back from that to an older one."""
        if not self._resumed:
            checkpoint = self.resume()
            return checkpoint.update if checkpoint else None
        try:
            return self.current.verified() if self.current else None
        except DAMAGE as error:
            raise UpdateError(f"the newest checkpoint in {self.folder} cannot be used: {error}") from None

    def draft(self, update: WeightsUpdate, base: BaseRecord | None) -> "WeightsDraft":
        """Write a draft of the sum with `update`, whose tensors have the engine's own names."""
        return WeightsDraft(self, self._current(), update, base)

    def _current(self) -> Sum | None:
        if not self._resumed:
            self.resume()
        return self.current


class WeightsDraft(Draft):
    """A draft of the earlier sum with one more update."""

    def __init__(
        self, store: WeightsCheckpoints, earlier: Sum | None, update: WeightsUpdate, base: BaseRecord | None
    ) -> None:
        manifest = WeightsManifest.decode(update.manifest)
        super().__init__(store.folder, store.keep, manifest.version, manifest.title)
        plan = _plan_files(store.folder, earlier, manifest)
        self._store, self._earlier = store, earlier
        self._sum = Sum(manifest.version, manifest.digest, {**plan.kept, **plan.carried, **plan.fresh})
        with self.making([*plan.fresh, *plan.carried], _fields(self._sum, base)):
            self.folder.mkdir(parents=True, exist_ok=True)
            if earlier:
                self._carry_over(earlier, plan)
            self._write(plan.fresh, update)
            for path in (*plan.carried, *plan.fresh):
                flush(_partial(path))
                _partial(path).replace(path)
            flush(self.folder)

    def publish(self) -> None:
        super().publish()
        self._store.current = self._sum

    def withdraw(self) -> None:
        self._store.current = self._earlier
        with contextlib.suppress(OSError):
            self._clear_partials()
        super().withdraw()

    def needed(self, kept: Mapping[Path, Sequence[Path]]) -> set[Path]:
        return self._store.needed(kept)

    def _carry_over(self, earlier: Sum, plan: "_FilePlan") -> None:
        """Copy the earlier tensors that change files. Refuse if any is lost, so as not to displace older versions."""
        wanted = {entry.full_name for entry in _entries(plan.kept) + _entries(plan.carried)}
        sources: Files = {}
        for path, entries in earlier.files.items():
            names = [entry.full_name for entry in entries if entry.full_name in wanted]
            try:
                if names:
                    offsets_in(path, entries)
                    sources[path] = entries
            except DAMAGE as error:
                raise UpdateError(
                    f"its earlier file {path.name} is lost ({error}). Push these with it:{listing(names, 4)}"
                ) from None
        self._write(plan.carried, earlier._replace(files=sources).opened())

    def _write(self, files: Files, source: WeightsUpdate) -> None:
        """Write the files in the order of the source's tensors, so that each of its buckets is fetched once."""
        places = {}
        for path, entries in files.items():
            header, offsets = laid_out(entries)
            _partial(path).write_bytes(header)
            places.update({name: (_partial(path), offset) for name, offset in offsets.items()})
        manifest = WeightsManifest.decode(source.manifest)
        reader = Reader(manifest, source.buckets)
        for entry in _distinct(manifest.entries):
            if place := places.get(entry.full_name):
                write_at(*place, reader.read(entry))

    def _clear_partials(self) -> None:
        for path in self.folder.glob("v*.safetensors.partial"):
            path.unlink()


class _FilePlan(NamedTuple):
    """The files of a new version."""

    kept: Files  # as they are
    carried: Files  # new files of earlier tensors
    fresh: Files  # the update's, apart from those, since the next update is likely to have the same names


def _plan_files(folder: Path, earlier: Sum | None, manifest: WeightsManifest) -> _FilePlan:
    names = {entry.full_name for entry in manifest.entries}
    kept: Files = {}
    small: Files = {}
    loose: list[Entry] = []
    for path, entries in earlier.files.items() if earlier else ():
        live = [entry for entry in entries if entry.full_name not in names]
        if len(live) < len(entries):
            loose += live
        elif _fills_a_file(sum(entry.nbytes for entry in entries)):
            kept[path] = entries
        else:
            small[path] = entries
    if loose or len(small) > 1:
        loose += _entries(small)
    else:
        kept.update(small)
    fresh = _distinct(manifest.entries)
    return _FilePlan(
        kept, _group_into_files(folder, manifest.version, loose), _group_into_files(folder, manifest.version, fresh)
    )


def _group_into_files(folder: Path, version: int, entries: Iterable[Entry]) -> Files:
    """Assign the tensors to files, each named by its contents. A large one is alone, and so is never carried over."""
    groups: list[list[Entry]] = []
    joined: list[Entry] = []
    nbytes = 0
    for entry in entries:
        if _fills_a_file(entry.nbytes):
            groups.append([entry])
            continue
        if not joined or _fills_a_file(nbytes):
            joined, nbytes = [], 0
            groups.append(joined)
        joined.append(entry)
        nbytes += entry.nbytes
    files = {}
    for group in groups:
        digest = _checksum([[entry.full_name, entry.dtype, entry.digest] for entry in group])
        files[tensors_path(folder, version, digest)] = group
    return files


def _fills_a_file(nbytes: int) -> bool:
    return nbytes >= buckets.BUCKET_BYTES // 2


def _distinct(entries: Iterable[Entry]) -> list[Entry]:
    """Return the first entry of each name. Tied tensors come under one name."""
    first: dict[str, Entry] = {}
    for entry in entries:
        first.setdefault(entry.full_name, entry)
    return list(first.values())


def _entries(files: Files) -> list[Entry]:
    return [entry for entries in files.values() for entry in entries]


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _fields(total: Sum, base: BaseRecord | None) -> dict[str, Any]:
    """Return the fields of a sum's manifest. The keys are the format."""
    tensors = {}
    for path, entries in total.files.items():
        for entry in entries:
            row = {"dtype": entry.dtype, "shape": entry.shape, "digest": entry.digest, "file": path.name}
            tensors[entry.full_name] = row
    fields = {"format": FORMAT, "version": total.version, "digest": total.digest, "tensors": tensors}
    fields["base"] = base and base.encode()
    return {**fields, "checksum": _checksum(fields)}


def _sum_of(path: Path, fields: Mapping[str, Any]) -> Sum:
    if fields["checksum"] != _checksum({key: value for key, value in fields.items() if key != "checksum"}):
        raise ValueError("its checksum does not match")
    files: Files = {}
    for name, row in fields["tensors"].items():
        if not TENSORS.fullmatch(row["file"]):
            raise ValueError(f"{row['file']!r} is no name for one of its files")
        entry = Entry("", "", row["dtype"], tuple(row["shape"]), row["digest"], ()).renamed(name)
        files.setdefault(path.with_name(row["file"]), []).append(entry)
    return Sum(fields["version"], fields["digest"], files)


def _listed_in(manifest: Path) -> set[Path]:
    """Return the tensor files that a manifest lists, or none if it is damaged."""
    try:
        return set(_sum_of(manifest, read_manifest(manifest, FORMAT)).files)
    except OSError:
        raise
    except DAMAGE:
        return set()


def _read(path: Path, version: int) -> tuple[Sum, Checkpoint[WeightsUpdate]]:
    fields = read_manifest(path, FORMAT)
    total = _sum_of(path, fields)
    if total.version != version:
        raise ValueError(f"it is the manifest of version {total.version}")
    return total, Checkpoint(total.verified(), fields["base"] and BaseRecord.decode(fields["base"]))


def _checksum(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
