"""Finding and opening adapter files. Only safetensors and JSON are ever read."""

import base64
import json
import os
import re
import stat
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from lora.errors import AdapterError, listing, quoted
from lora.formats import state_dict
from lora.formats.state_dict import Layers
from lora.formats.writing import (
    COMPONENT_ENTRY,
    CONFIG,
    DIFFUSERS_ENTRY,
    DIFFUSERS_FILE,
    FOLLOWS_ENTRY,
    FORMAT,
    PEFT_FILE,
)
from lora.layout import DTYPES, check_limits, decode_layout
from lora.names import COMPONENTS
from lora.tensor_files import opened

MAX_CONFIG_BYTES = 64 << 20
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def read(
    source: str | os.PathLike[str], weight_name: str | None, adapter_name: str | None, component: str | None
) -> tuple[Layers, str]:
    layers: Layers = []
    try:
        files = _find(os.fspath(source), weight_name)
        for file in files:
            found, dialect = _read_file(file, adapter_name)
            layers += state_dict.assign_component(found, file.parent.name if len(files) > 1 else None)
    except OSError as error:
        raise AdapterError(f"cannot read {error.filename or source}: {error.strerror or error}") from error
    return state_dict.assign_component(layers, component), dialect


def _find(source: str, weight_name: str | None) -> list[Path]:
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return [path]
    if not path.is_dir():
        return _download(source, weight_name)
    nearby = [*path.glob("*"), *path.glob("*/*")]
    present = [str(file.relative_to(path)) for file in nearby]
    return [path / name for name in _choose(str(path), present, weight_name)]


def _choose(where: str, present: list[str], weight_name: str | None) -> list[str]:
    if weight_name is not None:
        if weight_name not in present:
            raise AdapterError(f"{where} has no file {weight_name}")
        return [weight_name]
    for usual in (PEFT_FILE, DIFFUSERS_FILE):
        if usual in present:
            return [usual]
    by_component = [f"{component}/{PEFT_FILE}" for component in COMPONENTS]
    if parts := [name for name in by_component if name in present]:
        return parts
    candidates = sorted(name for name in present if name.endswith(".safetensors"))
    if len(candidates) > 1:
        raise AdapterError(f"{where} has several .safetensors files, {candidates[:8]}; say which with weight_name=")
    candidates = candidates or sorted(name for name in present if name.endswith(_PICKLES))[:1]
    if not candidates:
        raise AdapterError(f"{where} has no .safetensors file")
    _refuse_pickle(candidates[0])
    return candidates


def _refuse_pickle(name: str) -> None:
    if name.lower().endswith(_PICKLES):
        raise AdapterError(f"{name} is a pickle, which can run code and is never loaded; save it as safetensors")


def _download(repository: str, weight_name: str | None) -> list[Path]:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository) or repository.endswith((".safetensors", *_PICKLES)):
        raise AdapterError(f"there is no file or folder {repository}")
    from huggingface_hub import HfApi, snapshot_download

    try:
        try:
            names = _choose(repository, HfApi().list_repo_files(repository), weight_name)
            configs = [str(Path(name).with_name(CONFIG)) for name in names]
            folder = Path(snapshot_download(repository, allow_patterns=names + configs))
        except AdapterError:
            raise
        except Exception:  # offline, in any of the client's ways: the cache may still have it
            folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
            names = _choose(repository, [str(file.relative_to(folder)) for file in folder.rglob("*")], weight_name)
    except AdapterError:
        raise
    except (OSError, ValueError) as error:  # the client refuses some ids
        raise AdapterError(f"{repository} is neither a path nor a hub repository within reach: {error}") from error
    return [folder / name for name in names]


def _read_file(path: Path, adapter_name: str | None) -> tuple[Layers, str]:
    _refuse_pickle(str(path))
    check_limits(str(path), 0, _size_of(path))
    try:
        with opened(path) as file:
            names = file.keys()
            check_limits(str(path), len(names), 0)
            header = file.metadata() or {}
            tensors = {name: _tensor(file, path, name) for name in names}
    except SafetensorError as error:
        raise AdapterError(f"{path} is truncated, corrupt or not a safetensors file: {error}") from None
    if header.get("lorasync.format", "1") not in map(str, range(1, FORMAT + 1)):
        raise AdapterError(f"{path} has format version {header['lorasync.format']}; upgrade lorasync to read it")
    if "lorasync.layout" in header:
        return _native(path, header["lorasync.layout"], tensors), "lorasync"
    config = _config_of(path, header)
    layers, dialect = state_dict.parse(tensors, config, adapter_name, header.get(COMPONENT_ENTRY))
    return _as_saved(path, header, layers) if "lorasync.format" in header else layers, dialect


def _as_saved(path: Path, header: dict[str, str], layers: Layers) -> Layers:
    following = _json(f"{FOLLOWS_ENTRY} in {path}", header.get(FOLLOWS_ENTRY, "[]"), list)
    return [(layer._replace(follows=layer.follows and layer.component in following), parts) for layer, parts in layers]


def _size_of(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise AdapterError(f"{path} is not a regular file")
    return status.st_size


def _tensor(file: Any, path: Path, name: str) -> torch.Tensor:
    try:
        return file.get_tensor(name)
    except (RuntimeError, TypeError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise AdapterError(f"{path}: {name} has a shape or dtype that torch cannot hold: {cause}") from None


def _config_of(path: Path, header: dict[str, str]) -> Any:
    """From the file's header, or else from beside it, unless that config is another file's."""
    if DIFFUSERS_ENTRY in header:
        return _json(f"the header of {path}", header[DIFFUSERS_ENTRY])
    beside = path.with_name(CONFIG)
    if os.path.lexists(beside) and (path.name == PEFT_FILE or not path.with_name(PEFT_FILE).exists()):
        if (size := _size_of(beside)) > MAX_CONFIG_BYTES:
            raise AdapterError(f"{beside} has {size:,} bytes, past the size limit of {MAX_CONFIG_BYTES >> 20} MiB")
        return _json(str(beside), beside.read_bytes())
    return None


def _native(path: Path, encoded: str, tensors: dict[str, Any]) -> Layers:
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


def _json(where: str, text: str | bytes, kind: type = dict) -> Any:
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
