"""Finding and opening an adapter's files, in a folder or on the hub. Only safetensors and JSON are ever read."""

import base64
import contextlib
import glob
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from lora.buffer.layout import DTYPES, check_limits, decode_layout
from lora.errors import AdapterError, listing, quoted, warn_user
from lora.formats import state_dict
from lora.formats.config import Configs, Statement
from lora.formats.header import alphas_in
from lora.formats.keys import parse_key
from lora.formats.state_dict import Layers
from lora.formats.tensor_files import open_safetensors
from lora.formats.writing import (
    COMPONENT_ENTRY,
    CONFIG,
    DIFFUSERS_ENTRY,
    DIFFUSERS_FILE,
    FOLLOWS_ENTRY,
    FORMAT,
    PEFT_FILE,
)
from lora.names import COMPONENTS

MAX_CONFIG_BYTES = 64 << 20
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_TRAINING_STATE = re.compile("scheduler|optimizer|checkpoint")  # diffusers passes over these too


def read(
    source: str | os.PathLike[str], weight_name: str | None, adapter_name: str | None, component: str | None
) -> tuple[Layers, str]:
    """Return the layers of the adapter in a file, a folder or a hub repository, and their dialect."""
    layers: Layers = []
    try:
        folder, files = _find_files(os.fspath(source), weight_name, adapter_name)
        chosen = adapter_name is None or weight_name is not None or os.path.isfile(os.path.expanduser(source))
        for file in files:
            # A name that has not led to the file must be in its keys.
            by_keys = not chosen and not _is_place_of(adapter_name, folder, file, len(files) > 1)
            owner = file.parts[0] if len(files) > 1 else None
            if owner is None or _is_component(owner, folder / file):
                file_layers, dialect = _read_file(folder / file, adapter_name, by_keys, owner or component)
                layers += state_dict.assign_component(file_layers, owner)
    except OSError as error:
        raise AdapterError(f"cannot read {error.filename or source}: {error.strerror or error}") from error
    return state_dict.assign_component(layers, component), dialect


def left_by_save(folder: Path, components: set[str]) -> list[Path]:
    """Return the files that would still pass for the folder's adapter, or part of it, after saving `components`."""
    several = len(components) > 1
    on_top = [folder / name for name in (PEFT_FILE, DIFFUSERS_FILE) if several and os.path.isfile(folder / name)]
    inside = [folder / name for name in sorted(glob.glob(f"*/{PEFT_FILE}", root_dir=folder))]
    kept = [file for file in inside if not several or file.parent.name not in components]
    return [*on_top, *(file for file in kept if _is_component(file.parent.name, file))]


def _find_files(source: str, weight_name: str | None, adapter_name: str | None) -> tuple[Path, list[Path]]:
    """Return the folder, and the files' paths inside it. There are several only where each component has its own."""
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
    return path, _choose_files(str(path), present, weight_name, adapter_name)


def _refuse_pickle(name: str) -> None:
    if name.lower().endswith(_PICKLES):
        raise AdapterError(f"{name} is a pickle, which can run code and is never loaded; save it as safetensors")


def _choose_files(where: str, present: list[str], weight_name: str | None, adapter_name: str | None) -> list[Path]:
    """Choose the adapter's files among those `present`.

    PEFT keeps the adapter named "default" at the top, and each other one in a folder of its name.
    """
    if adapter_name:
        inside = [name.removeprefix(f"{adapter_name}/") for name in present if name.startswith(f"{adapter_name}/")]
        if weight_name in inside or (weight_name is None and _weights_among(inside)):
            return [adapter_name / name for name in _choose_files(f"{where}/{adapter_name}", inside, weight_name, None)]
        if weight_name is None:
            if parts := _by_component(present, f"{adapter_name}/{PEFT_FILE}"):
                return parts
        else:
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
    return _by_component(present, PEFT_FILE) or [Path(_only_weights_file(where, _weights_among(present)))]


def _by_component(present: list[str], file: str) -> list[Path]:
    found = sorted(Path(name) for name in present if name.partition("/")[2] == file)
    return found if any(path.parts[0] in COMPONENTS for path in found) else []


def _weights_among(present: list[str]) -> list[str]:
    return sorted(name for name in present if name.endswith((".safetensors", *_PICKLES)))


def _only_weights_file(where: str, candidates: list[str]) -> str:
    if not candidates:
        raise AdapterError(f"{where} has no .safetensors file")
    for preferred in (
        lambda name: name.endswith(".safetensors"),
        lambda name: not _TRAINING_STATE.search(name),
        lambda name: "/" not in name,
        lambda name: name.endswith(DIFFUSERS_FILE),
    ):
        candidates = list(filter(preferred, candidates)) or candidates
    _refuse_pickle(candidates[0])
    if len(candidates) > 1:
        raise AdapterError(
            f"{where} has several .safetensors files, {candidates[:8]}; "
            "say which with weight_name=, or with --weight-name in `lorasync inspect`"
        )
    return candidates[0]


def _download(repository: str, weight_name: str | None, adapter_name: str | None) -> tuple[Path, list[Path]]:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository) or repository.endswith((".safetensors", *_PICKLES)):
        raise AdapterError(f"there is no file or folder {repository}")
    from huggingface_hub import HfApi, snapshot_download

    try:
        try:
            files = _choose_files(repository, HfApi().list_repo_files(repository), weight_name, adapter_name)
            wanted = [glob.escape(str(needed)) for file in files for needed in (file, file.with_name(CONFIG))]
            folder = Path(snapshot_download(repository, allow_patterns=wanted))
        except AdapterError:
            raise
        except Exception:  # offline, in any of the client's ways: the cache may still have it
            folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
            cached = [str(file.relative_to(folder)) for file in folder.rglob("*")]
            files = _choose_files(repository, cached, weight_name, adapter_name)
    except AdapterError:
        raise
    except (OSError, ValueError) as error:  # the client refuses some ids
        raise AdapterError(f"{repository} is neither a path nor a hub repository within reach: {error}") from error
    return folder, files


def _is_component(subfolder: str, file: Path) -> bool:
    """Return whether a subfolder is named for a component, rather than for one of PEFT's adapters."""
    return subfolder in COMPONENTS or _header_of(file).get(COMPONENT_ENTRY) == subfolder


def _is_place_of(adapter_name: str | None, folder: Path, file: Path, several: bool) -> bool:
    """Return whether the file lies where PEFT would keep the adapter of that name."""
    if adapter_name == "default" and (several or all(part in COMPONENTS for part in file.parts[:-1])):
        return True
    return f"/{adapter_name}/" in f"/{folder.resolve().name}/{file}"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    _refuse_pickle(str(path))
    check_limits(str(path), 0, _size_of(path))
    try:
        with open_safetensors(path) as file:
            yield file
    except SafetensorError as error:
        raise AdapterError(f"{path} is truncated, corrupt or not a safetensors file: {error}") from None


def _header_of(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def _read_file(path: Path, adapter_name: str | None, by_keys: bool, component: str | None) -> tuple[Layers, str]:
    with _opened(path) as file:
        names = file.keys()
        check_limits(str(path), len(names), 0)
        header = file.metadata() or {}
        tensors = {name: _read_tensor(file, path, name) for name in names}
    if by_keys and not any(key and key.adapter for key in map(parse_key, names)):
        raise AdapterError(
            f"there is no adapter named {adapter_name!r}: no folder has that name, and nor do the keys of {path}. "
            "Leave out adapter_name to load that file"
        )
    if header.get("lorasync.format", "1") not in map(str, range(1, FORMAT + 1)):
        raise AdapterError(f"{path} has format version {header['lorasync.format']}; upgrade lorasync to read it")
    if "lorasync.layout" in header:
        return _read_native(path, header["lorasync.layout"], tensors), "lorasync"
    loose, alphas = alphas_in(f"the header of {path}", header, tensors)
    configs = Configs([*_configs_of(path, header, names), *loose], component, adapter_name)
    layers, dialect = state_dict.layers_of(tensors | alphas, configs, adapter_name, "lorasync.format" in header)
    layers = state_dict.assign_component(layers, header.get(COMPONENT_ENTRY))
    if "lorasync.format" in header:
        layers = _as_saved(path, header, layers)
    return layers, dialect


def _as_saved(path: Path, header: dict[str, str], layers: Layers) -> Layers:
    """Clear `follows` on the layers of our own file, but for the components that its header lists."""
    following = _parse_json(f"{FOLLOWS_ENTRY} in {path}", header.get(FOLLOWS_ENTRY, "[]"), list)
    return [(layer._replace(follows=layer.follows and layer.component in following), parts) for layer, parts in layers]


def _size_of(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise AdapterError(f"{path} is not a regular file")
    return status.st_size


def _read_tensor(file: Any, path: Path, name: str) -> torch.Tensor:
    try:
        return file.get_tensor(name)
    except (RuntimeError, TypeError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise AdapterError(f"{path}: {name} has a shape or dtype that torch cannot hold: {cause}") from None


def _configs_of(path: Path, header: dict[str, str], keys: list[str]) -> list[Statement]:
    """Return the configs in the file's header, and beside the file unless that config is another file's."""
    statements = []
    if DIFFUSERS_ENTRY in header:
        where = f"the header of {path}"
        statements.append(Statement(where, _parse_json(where, header[DIFFUSERS_ENTRY]), stored=True))
        if "lorasync.format" in header:
            return statements
    beside = path.with_name(CONFIG)
    if os.path.lexists(beside) and (path.name == PEFT_FILE or not path.with_name(PEFT_FILE).exists()):
        size = _size_of(beside)
        if size > MAX_CONFIG_BYTES:
            raise AdapterError(f"{beside} has {size:,} bytes, past the size limit of {MAX_CONFIG_BYTES >> 20} MiB")
        statements.append(Statement(str(beside), _parse_json(str(beside), beside.read_bytes()), stored=True))
        if path.name != PEFT_FILE and not any("base_model.model." in key for key in keys):
            warn_user(
                f"taking {beside} for the config of {path.name}, though diffusers would ignore it; "
                "move it away if it is another adapter's"
            )
    return statements


def _read_native(path: Path, encoded: str, tensors: dict[str, Any]) -> Layers:
    try:
        layout = decode_layout(base64.b64decode(encoded))
    except ValueError as error:
        raise AdapterError(f"{path} has a corrupt header: {error}") from None
    layers: Layers = [(layer, {}) for layer in layout.layers]
    for extent in layout.extents:
        tensor = tensors.get(layout.key(extent))
        if tensor is None or (tensor.shape, tensor.dtype) != (extent.part.shape, DTYPES[extent.part.dtype]):
            raise AdapterError(f"{path}: {layout.key(extent)} is missing, or not as its header describes")
        layers[extent.layer][1][extent.part.role] = tensor
    if strays := sorted(tensors.keys() - map(layout.key, layout.extents)):
        raise AdapterError(f"{path} has tensors that its header does not describe:{listing(strays)}")
    return layers


def _parse_json(where: str, text: str | bytes, kind: type = dict) -> Any:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise AdapterError(f"{where} is not valid JSON: {error}") from None
    except RecursionError:
        raise AdapterError(f"{where} is nested too deeply to be a config") from None
    if not isinstance(config, kind):
        wanted = "a mapping of fields to values" if kind is dict else "a list"
        raise AdapterError(f"{where} must be {wanted}, not {quoted(config)}")
    return config
