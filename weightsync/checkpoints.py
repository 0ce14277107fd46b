"""Accepted versions on disk: for each name a folder, and in it a safetensors file and a manifest for each version.

The manifest is renamed into place last, and is the mark that a version is whole.
"""

import json
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from safetensors import SafetensorError

from lora import Adapter, wire
from weightsync.errors import UpdateError
from weightsync.update import Update, pack, unpack

FORMAT = 1
_PREFIX = "adapter-"


@dataclass(frozen=True)
class Checkpoints:
    root: Path
    keep: int = 3

    def __post_init__(self) -> None:
        if self.keep < 1:
            raise ValueError(f"keep_checkpoints must be at least 1, not {self.keep}")

    def names(self) -> list[str]:
        return sorted(
            {unquote(path.parent.name.removeprefix(_PREFIX)) for path in self.root.glob(f"{_PREFIX}*/v*.json")}
        )

    def save(self, update: Update) -> None:
        """Store `update` as its name's newest version. Any later ones, which a rewind has left behind, go."""
        (name, version, digest, _), adapter = unpack(update)
        folder = self._folder(name)
        tensors = folder / f"v{version:08}-{digest}.safetensors"
        partial = folder / "manifest.partial"
        try:
            wire.write_file(adapter, tensors)
            _flush(tensors)
            partial.write_text(json.dumps({"format": FORMAT, "name": name, "version": version, "digest": digest}))
            _flush(partial)
            partial.replace(folder / f"v{version:08}.json")
            _flush(folder)
        except (OSError, SafetensorError) as error:
            raise UpdateError(f"version {version} of {name!r} could not be stored in {folder}: {error}") from None
        manifests = self._manifests(name)
        kept = [number for number in manifests if number <= version][: self.keep]
        # Oldest first, so that a kill during a rewind leaves either the old newest version or the new one on top.
        for number in sorted(manifests.keys() - kept):
            manifests[number].unlink()
        earlier = tuple(f"v{number:08}-" for number in kept[1:])
        for path in folder.iterdir():
            unfinished = path.suffix == ".partial" or path.name.startswith(".tmp")  # a write that was killed
            if unfinished or (path.match("v*-*.safetensors") and path != tensors and not path.name.startswith(earlier)):
                path.unlink()
        _flush(folder)

    def newest(self, name: str) -> Update:
        for version, path in self._manifests(name).items():
            try:
                manifest = json.loads(path.read_bytes())
                if manifest["format"] != FORMAT:
                    raise UpdateError(f"{path} has format version {manifest['format']}; upgrade lorasync to read it")
                adapter = Adapter.load(path.with_name(f"{path.stem}-{manifest['digest']}.safetensors"))
                if adapter.digest != manifest["digest"]:
                    raise ValueError("its tensors do not have its digest")
                return pack(adapter, version=version, name=name)
            except (ValueError, KeyError, TypeError) as error:
                warnings.warn(f"passing over the damaged checkpoint {path}: {error}", stacklevel=2)
        raise UpdateError(f"every checkpoint in {self._folder(name)} is damaged; remove the folder to start afresh")

    def remove(self, name: str) -> None:
        for path in reversed(self._manifests(name).values()):
            path.unlink()
        shutil.rmtree(self._folder(name), ignore_errors=True)

    def _folder(self, name: str) -> Path:
        return self.root / f"{_PREFIX}{quote(name, safe='')}"

    def _manifests(self, name: str) -> dict[int, Path]:
        """Newest first."""
        paths = [path for path in self._folder(name).glob("v*.json") if path.stem[1:].isdigit()]
        return dict(sorted(((int(path.stem[1:]), path) for path in paths), reverse=True))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
