"""The dtype in which each component of a pipeline's folder is stored.

diffusers has no "auto": it loads float32 for that. transformers' believes the config, which may not match the weights.
"""

import collections
import contextlib
import importlib
import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

# In the order that the libraries look for them. Files of a variant, such as `.fp16.safetensors`, are not loaded.
_WEIGHTS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class StoredDtypes(NamedTuple):
    dtype: torch.dtype
    nbytes: int


def stored_in(folder: Path) -> dict[str, StoredDtypes]:
    """For each component that has weights. It reads the files' headers alone."""
    from diffusers import DiffusionPipeline

    found = {}
    for name, entry in DiffusionPipeline.load_config(folder).items():
        if name.startswith("_") or not isinstance(entry, list | tuple) or len(entry) != 2 or None in entry:
            continue
        tensors = _headers(folder / name if (folder / name).is_dir() else folder)  # early pipelines have no subfolders
        if dtype := _main_dtype(tensors, _kept_wide(*entry)):
            found[name] = StoredDtypes(dtype, sum(tensor.nbytes for tensor in tensors.values()))
    return found


def widening(folder: Path, loaded: Mapping[str, nn.Module]) -> str | None:
    """What to tell the user, if any of these components is in a wider dtype than its files."""
    stored: dict[str, StoredDtypes] = {}
    with contextlib.suppress(Exception):  # the model has loaded, and must not fail for the sake of a warning
        stored = stored_in(folder) if loaded else {}
    lines = []
    for name, module in loaded.items():
        dtype = getattr(module, "dtype", None)
        if name in stored and isinstance(dtype, torch.dtype) and dtype.itemsize > stored[name].dtype.itemsize:
            nbytes = sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))
            lines.append(f"{name} takes {_amount(dtype, nbytes)}, but is stored as {_amount(*stored[name])}")
    if not lines:
        return None
    return f'{"; ".join(lines)}. Pass dtype="auto" to load weights as they are stored, or dtype="float32" to keep this'


def _headers(folder: Path) -> dict[str, torch.Tensor]:
    """Its tensors, without their values."""
    from transformers.modeling_utils import load_state_dict

    first = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if first is None:
        return {}
    files = set(json.loads(first.read_text())["weight_map"].values()) if first.suffix == ".json" else {first.name}
    tensors = {}
    for file in sorted(files):
        tensors.update(load_state_dict(str(folder / file), map_location="meta"))
    return tensors


def _kept_wide(library: str, class_name: str) -> set[str]:
    """The modules that this class may keep in float32, whatever the dtype of the rest."""
    if library not in ("diffusers", "transformers"):
        return set()
    model = getattr(importlib.import_module(library), class_name, None)
    lists = (getattr(model, name, None) or () for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return set(chain(*lists))


def _main_dtype(tensors: Mapping[str, torch.Tensor], wide: set[str]) -> torch.dtype | None:
    """That of most of its layers' values. Buffers, a quantiser's scales and what is kept wide say nothing of it."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    layers = {
        name: tensor
        for name, tensor in floats.items()
        if name.rpartition(".")[2] in ("weight", "bias") and wide.isdisjoint(name.split("."))
    }
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in (layers or floats).values():
        if tensor.dtype.itemsize > 1:
            counts[tensor.dtype] += tensor.numel()
    if not counts:
        return torch.bfloat16 if floats else None  # nothing computes in 8 bits, and this holds each such value
    return counts.most_common(1)[0][0]


def _amount(dtype: torch.dtype, nbytes: int) -> str:
    unit, size = next(((unit, size) for unit, size in (("GiB", 30), ("MiB", 20)) if nbytes >> size), ("KiB", 10))
    return f"{nbytes / (1 << size):.1f} {unit} of {str(dtype).removeprefix('torch.')}"
