"""Opening adapter files. Only safetensors and JSON are ever read."""

import base64
import contextlib
import glob
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from lora.errors import AdapterError, listing, quoted, warn_user
from lora.formats import finding, state_dict
from lora.formats.header import alphas_in
from lora.formats.keys import parse_key
from lora.formats.state_dict import Layers
from lora.formats.statements import Configs, Statement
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


def read(
    source: str | os.PathLike[str], weight_name: str | None, adapter_name: str | None, component: str | None
) -> tuple[Layers, str]:
    layers: Layers = []
    try:
        folder, files = finding.find(os.fspath(source), weight_name, adapter_name)
        chosen = adapter_name is None or weight_name is not None or os.path.isfile(os.path.expanduser(source))
        for file in files:
            # A name that has not led to the file must be in its keys.
            by_keys = not chosen and not _is_place_of(adapter_name, folder, file, len(files) > 1)
            owner = file.parts[0] if len(files) > 1 else None
            if owner is None or _is_component(owner, folder / file):
                found, dialect = _read_file(folder / file, adapter_name, by_keys, owner or component)
                layers += state_dict.assign_component(found, owner)
    except OSError as error:
        raise AdapterError(f"cannot read {error.filename or source}: {error.strerror or error}") from error
    return state_dict.assign_component(layers, component), dialect


def left_by_save(folder: Path, components: set[str]) -> list[Path]:
    """The files that would still pass for the folder's adapter, or part of it, once these components are saved."""
    several = len(components) > 1
    on_top = [folder / name for name in (PEFT_FILE, DIFFUSERS_FILE) if several and os.path.isfile(folder / name)]
    inside = [folder / name for name in sorted(glob.glob(f"*/{PEFT_FILE}", root_dir=folder))]
    kept = [file for file in inside if not several or file.parent.name not in components]
    return [*on_top, *(file for file in kept if _is_component(file.parent.name, file))]


def _is_component(subfolder: str, file: Path) -> bool:
    """Rather than an adapter's name, as PEFT keeps those in subfolders too."""
    return subfolder in COMPONENTS or _header_of(file).get(COMPONENT_ENTRY) == subfolder


def _is_place_of(adapter_name: str | None, folder: Path, file: Path, several: bool) -> bool:
    if adapter_name == "default" and (several or all(part in COMPONENTS for part in file.parts[:-1])):
        return True
    return f"/{adapter_name}/" in f"/{folder.resolve().name}/{file}"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    finding.refuse_pickle(str(path))
    check_limits(str(path), 0, _size_of(path))
    try:
        with opened(path) as file:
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
        tensors = {name: _tensor(file, path, name) for name in names}
    if by_keys and not any((key := parse_key(name)) and key.adapter for name in names):
        raise AdapterError(
            f"there is no adapter named {adapter_name!r}: no folder has that name, and nor do the keys of {path}. "
            "Leave out adapter_name to load that file"
        )
    if header.get("lorasync.format", "1") not in map(str, range(1, FORMAT + 1)):
        raise AdapterError(f"{path} has format version {header['lorasync.format']}; upgrade lorasync to read it")
    if "lorasync.layout" in header:
        return _native(path, header["lorasync.layout"], tensors), "lorasync"
    loose, alphas = alphas_in(f"the header of {path}", header, tensors)
    configs = Configs([*_configs_of(path, header, names), *loose], component, adapter_name)
    layers, dialect = state_dict.layers_of(tensors | alphas, configs, adapter_name, "lorasync.format" in header)
    layers = state_dict.assign_component(layers, header.get(COMPONENT_ENTRY))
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


def _configs_of(path: Path, header: dict[str, str], keys: list[str]) -> list[Statement]:
    """From the file's header, and from beside it unless that config is another file's."""
    found = []
    if DIFFUSERS_ENTRY in header:
        where = f"the header of {path}"
        found.append(Statement(where, _json(where, header[DIFFUSERS_ENTRY]), stored=True))
        if "lorasync.format" in header:
            return found
    beside = path.with_name(CONFIG)
    if os.path.lexists(beside) and (path.name == PEFT_FILE or not path.with_name(PEFT_FILE).exists()):
        if (size := _size_of(beside)) > MAX_CONFIG_BYTES:
            raise AdapterError(f"{beside} has {size:,} bytes, past the size limit of {MAX_CONFIG_BYTES >> 20} MiB")
        found.append(Statement(str(beside), _json(str(beside), beside.read_bytes()), stored=True))
        if path.name != PEFT_FILE and not any("base_model.model." in key for key in keys):
            warn_user(
                f"taking {beside} for the config of {path.name}, though diffusers would ignore it; "
                "move it away if it is another adapter's"
            )
    return found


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
