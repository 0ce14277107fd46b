"""Which files of a folder or a hub repository hold an adapter."""

import glob
import os
import re
from pathlib import Path

from lora.errors import AdapterError
from lora.formats.writing import CONFIG, DIFFUSERS_FILE, PEFT_FILE
from lora.names import COMPONENTS

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_TRAINING_STATE = re.compile("scheduler|optimizer|checkpoint")  # diffusers passes over these too


def find(source: str, weight_name: str | None, adapter_name: str | None) -> tuple[Path, list[Path]]:
    """The folder, and the files' paths inside it. There are several only where each component has its own."""
    path = Path(os.path.expanduser(source))
    if path.is_file():
        if not adapter_name or not os.path.isdir(path.parent / adapter_name):
            return path.parent, [Path(path.name)]
        path, weight_name = path.parent, path.name
    if not path.is_dir():
        return _download(source, weight_name, adapter_name)
    nearby = [*path.glob("*"), *path.glob("*/*"), *path.glob(f"*/*/{PEFT_FILE}")]
    if weight_name is not None and os.path.isfile(path / weight_name):
        nearby.append(path / weight_name)
    present = [os.path.relpath(file, path) for file in nearby]
    return path, _choose(str(path), present, weight_name, adapter_name)


def refuse_pickle(name: str) -> None:
    if name.lower().endswith(_PICKLES):
        raise AdapterError(f"{name} is a pickle, which can run code and is never loaded; save it as safetensors")


def _choose(where: str, present: list[str], weight_name: str | None, adapter_name: str | None) -> list[Path]:
    """PEFT keeps the adapter named "default" at the top, and each other one in a folder of its name."""
    if adapter_name:
        inside = [name.removeprefix(f"{adapter_name}/") for name in present if name.startswith(f"{adapter_name}/")]
        if weight_name in inside or (weight_name is None and _weights_among(inside)):
            return [adapter_name / name for name in _choose(f"{where}/{adapter_name}", inside, weight_name, None)]
        if weight_name is None and (parts := _by_component(present, f"{adapter_name}/{PEFT_FILE}")):
            return parts
        if weight_name is not None:
            above, name = os.path.split(os.path.normpath(weight_name))
            beside = os.path.join(above, adapter_name, "")
            if any(file.startswith(beside) for file in _weights_among(present)):
                weight_name = beside + name
    if weight_name is not None:
        if os.path.normpath(weight_name) not in present:
            raise AdapterError(f"{where} has no file {weight_name}")
        return [Path(weight_name)]
    for usual in (PEFT_FILE, DIFFUSERS_FILE):
        if usual in present:
            return [Path(usual)]
    return _by_component(present, PEFT_FILE) or [Path(_only(where, _weights_among(present)))]


def _by_component(present: list[str], file: str) -> list[Path]:
    found = sorted(Path(name) for name in present if name.partition("/")[2] == file)
    return found if any(path.parts[0] in COMPONENTS for path in found) else []


def _weights_among(present: list[str]) -> list[str]:
    return sorted(name for name in present if name.endswith((".safetensors", *_PICKLES)))


def _only(where: str, candidates: list[str]) -> str:
    if not candidates:
        raise AdapterError(f"{where} has no .safetensors file")
    for preferred in (
        lambda name: name.endswith(".safetensors"),
        lambda name: not _TRAINING_STATE.search(name),
        lambda name: "/" not in name,
        lambda name: name.endswith(DIFFUSERS_FILE),
    ):
        candidates = list(filter(preferred, candidates)) or candidates
    refuse_pickle(candidates[0])
    if len(candidates) > 1:
        raise AdapterError(f"{where} has several .safetensors files, {candidates[:8]}; say which with weight_name=")
    return candidates[0]


def _download(repository: str, weight_name: str | None, adapter_name: str | None) -> tuple[Path, list[Path]]:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository) or repository.endswith((".safetensors", *_PICKLES)):
        raise AdapterError(f"there is no file or folder {repository}")
    from huggingface_hub import HfApi, snapshot_download

    try:
        try:
            files = _choose(repository, HfApi().list_repo_files(repository), weight_name, adapter_name)
            wanted = [glob.escape(str(one)) for file in files for one in (file, file.with_name(CONFIG))]
            folder = Path(snapshot_download(repository, allow_patterns=wanted))
        except AdapterError:
            raise
        except Exception:  # offline, in any of the client's ways: the cache may still have it
            folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
            cached = [str(file.relative_to(folder)) for file in folder.rglob("*")]
            files = _choose(repository, cached, weight_name, adapter_name)
    except AdapterError:
        raise
    except (OSError, ValueError) as error:  # the client refuses some ids
        raise AdapterError(f"{repository} is neither a path nor a hub repository within reach: {error}") from error
    return folder, files
