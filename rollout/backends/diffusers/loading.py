"""From what a user calls a model to a frozen diffusers pipeline, in the dtypes that were asked for or stored.

diffusers has no "auto": it loads float32 for that. transformers' believes the config, which may not match the weights.
"""

import collections
import contextlib
import importlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lora.names import components_of
from rollout.backends import executor
from rollout.config import AUTO, DType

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


_FIRST_RANK_ONLY = "FSDP_CPU_RAM_EFFICIENT_LOADING"
_ALIASES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def dtype_named(dtype: DType) -> torch.dtype:
    if isinstance(dtype, str):
        name = dtype.removeprefix("torch.")
        found = getattr(torch, _ALIASES.get(name, name), None)
    else:
        found = dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(f"{dtype!r} is not a floating-point dtype; try 'float32', 'bfloat16' or 'float16'")
    return found


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_pipeline(model: Any, dtype: DType | Mapping[str, DType] | None) -> Any:
    """`dtype` is one for all, or a mapping from component names, in which "default" stands for the rest.

    "auto" is the dtype that a component is stored in, or already has.
    """
    wanted = dtype if isinstance(dtype, Mapping) else {} if dtype is None else {"default": dtype}
    dtypes = {name: None if one == AUTO else dtype_named(one) for name, one in wanted.items()}
    from_disk = isinstance(model, str | os.PathLike)
    is_factory = callable(model) and not hasattr(model, "components") and not isinstance(model, nn.Module)
    with _whole_on_every_rank():
        pipeline = _from_disk(os.fspath(model), dtypes) if from_disk else model() if is_factory else model
    if isinstance(pipeline, nn.Module) and not hasattr(pipeline, "scheduler"):
        raise TypeError(f"an engine needs a whole pipeline, with its scheduler, not a lone {type(pipeline).__name__}")
    components = components_of(pipeline)
    if unknown := dtypes.keys() - components.keys() - {"default"}:
        raise ValueError(f"dtype names {sorted(unknown)}, but the pipeline's components are {list(components)}")
    for name, module in components.items():
        if not from_disk and (one := dtypes.get(name, dtypes.get("default"))) and getattr(module, "dtype", None) != one:
            _cast(module, one)
        module.eval().requires_grad_(False)
    if hasattr(pipeline, "set_progress_bar_config"):
        pipeline.set_progress_bar_config(disable=True)
    return pipeline


@contextlib.contextmanager
def _whole_on_every_rank() -> Iterator[None]:
    """Under accelerate's FSDP, transformers leaves zeros on all ranks but the first. Under ZeRO-3 it loads shards."""
    with contextlib.ExitStack() as stack:
        if setting := os.environ.get(_FIRST_RANK_ONLY):
            stack.callback(os.environ.__setitem__, _FIRST_RANK_ONLY, setting)
            os.environ[_FIRST_RANK_ONLY] = "false"
        deepspeed: Any = sys.modules.get("transformers.integrations.deepspeed")
        if deepspeed and deepspeed.is_deepspeed_zero3_enabled():
            stack.callback(deepspeed.set_hf_deepspeed_config, deepspeed._hf_deepspeed_config_weak_ref())
            deepspeed.unset_hf_deepspeed_config()
        yield


def _from_disk(source: str, dtypes: Mapping[str, torch.dtype | None]) -> Any:
    """None in `dtypes` is for as stored."""
    from diffusers import DiffusionPipeline

    is_path = source.startswith((".", "/", "~")) or source.endswith("/") or source.count("/") > 1
    if is_path and not os.path.isdir(source := os.path.expanduser(source)):
        raise FileNotFoundError(f"there is no model folder {source}")
    folder = Path(source if os.path.isdir(source) else DiffusionPipeline.download(source))
    chosen = {name: one for name, one in dtypes.items() if one}
    if None in dtypes.values():
        for name, stored in stored_in(folder).items():
            if dtypes.get(name, dtypes.get("default", torch.float32)) is None:
                chosen[name] = stored.dtype
    options = {"dtype": {"default": torch.float32, **chosen}} if dtypes else {}
    pipeline = DiffusionPipeline.from_pretrained(str(folder), **options)
    pipeline.register_to_config(_name_or_path=source)
    if "default" not in dtypes:
        unstated = {name: module for name, module in components_of(pipeline).items() if name not in dtypes}
        if message := widening(folder, unstated):
            executor.warn(message)
    return pipeline


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """As `from_pretrained` loads it: some modules stay in float32, and buffers that are never stored stay as built."""
    wide = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16 or not hasattr(model, "_keep_in_fp32_modules_strict"):  # transformers' rule; diffusers'
        wide.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    stored = set(model.state_dict(keep_vars=True))
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in stored}
    parameters: dict[str, torch.Tensor] = {}
    for kept, tensors in ((parameters, model.named_parameters()), (buffers, model.named_buffers())):
        for name, tensor in tensors:
            if name in stored and tensor.is_floating_point() and wide.intersection(name.split(".")):
                kept[name] = tensor.data.float()
    nn.Module.to(model, dtype)
    for name, data in parameters.items():
        model.get_parameter(name).data = data
    for name, buffer in buffers.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, buffer)
