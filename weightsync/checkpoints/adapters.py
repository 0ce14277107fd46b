"""Adapters' checkpoints: a folder for each name, with one safetensors file for each version."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from lora import Adapter
from lora.adapter import write_native
from lora.validation import check_int
from weightsync.base import BaseRecord
from weightsync.checkpoints.folder import (
    DAMAGE,
    Checkpoint,
    Draft,
    files_in,
    flush,
    has_versions,
    listed,
    manifest_path,
    newest_undamaged,
    read_manifest,
    set_aside,
    tensors_path,
    undamaged_versions,
    version_in,
)
from weightsync.update import Update, pack, unpack

FORMAT = 2
_PREFIX = "adapter-"


@dataclass(frozen=True)
class Checkpoints:
    """The adapters' checkpoints under `root`, with up to `keep` versions of each."""

    root: Path
    keep: int = 3

    def __post_init__(self) -> None:
        check_int("keep_checkpoints", self.keep, 1)

    def names(self) -> list[str]:
        folders = {path.parent for path in self.files()}
        return sorted(unquote(folder.name.removeprefix(_PREFIX)) for folder in folders if has_versions(folder))

    def files(self, name: str | None = None) -> set[Path]:
        """Return the manifests and tensor files of one adapter or of all. Their names hold each version and digest."""
        if name is None:
            folders = [path for path in listed(self.root) if path.name.startswith(_PREFIX) and not path.is_file()]
        else:
            folders = [self.folder(name)]
        return {path for folder in folders for path in files_in(folder)}

    def files_for(self, update: Update) -> tuple[Path, Path]:
        """Return the manifest and the tensor file that the update's draft would write."""
        folder = self.folder(update.name)
        return manifest_path(folder, update.version), tensors_path(folder, update.version, update.digest)

    def draft(self, update: Update, base: BaseRecord | None) -> "Draft":
        return _AdapterDraft(self.folder(update.name), self.keep, update, base)

    def save(self, update: Update, base: BaseRecord | None = None) -> None:
        """Draft, publish and tidy an update in one call."""
        draft = self.draft(update, base)
        draft.publish()
        draft.tidy()

    def newest(self, name: str) -> Update:
        return self.read(name).update

    def read(self, name: str) -> Checkpoint[Update]:
        """Return the adapter's newest undamaged checkpoint."""
        return newest_undamaged(self.folder(name), lambda: self.each_undamaged(name))

    def each_undamaged(self, name: str, among: Container[int] | None = None) -> Iterator[Checkpoint[Update]]:
        """Yield the adapter's undamaged checkpoints, newest first, of the versions `among` if given."""
        return undamaged_versions(self.folder(name), lambda path, version: _read(path, name, version), among)

    def remove(self, name: str) -> None:
        """Set all the adapter's versions aside. Its files stay, and none is read again."""
        set_aside(self.folder(name))

    def folder(self, name: str) -> Path:
        return self.root / f"{_PREFIX}{quote(name, safe='')}"


class _AdapterDraft(Draft):
    def __init__(self, folder: Path, keep: int, update: Update, base: BaseRecord | None) -> None:
        (name, version, digest, _), adapter = unpack(update)
        super().__init__(folder, keep, version, f"version {version} of {name!r}")
        tensors = tensors_path(folder, version, digest)
        fields = {"format": FORMAT, "name": name, "version": version, "digest": digest, "base": base and base.encode()}
        with self.making([tensors], fields):
            write_native(adapter, tensors)
            flush(tensors)

    def needed(self, kept: Mapping[Path, Sequence[Path]]) -> set[Path]:
        needed: set[Path] = set()
        for manifest, files in kept.items():
            if len(files) > 1:  # a version that was written twice
                with contextlib.suppress(*DAMAGE):
                    digest = read_manifest(manifest, FORMAT)["digest"]
                    files = [tensors_path(self.folder, version_in(manifest), digest)]
            needed.update(files)
        return needed


def _read(path: Path, name: str, version: int) -> Checkpoint[Update]:
    manifest = read_manifest(path, FORMAT)
    adapter = Adapter.load(path.with_name(f"{path.stem}-{manifest['digest']}.safetensors"))
    if adapter.digest != manifest["digest"]:
        raise ValueError("its tensors do not have its digest")
    base = manifest["base"] if manifest["format"] > 1 else None
    return Checkpoint(pack(adapter, version=version, name=name), base and BaseRecord.decode(base))
