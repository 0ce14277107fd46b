"""Loading a frozen diffusers pipeline from what a user calls a model, in the dtypes that were asked for or stored.

"auto" is worked out here, from the files. diffusers loads float32 for it, and transformers believes the config,
which may not match the weights.
"""

import collections
import contextlib
import copy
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
from rollout.config import AUTO, DType, dtype_named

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

_FIRST_RANK_ONLY = "FSDP_CPU_RAM_EFFICIENT_LOADING"


class _StoredWeights(NamedTuple):
    dtype: torch.dtype
    nbytes: int


def load_pipeline(
    model: Any, dtype: DType | Mapping[str, DType] | None, *, overrides: Mapping[str, DType] | None = None
) -> Any:
    """Return a frozen pipeline from a hub id, a folder, a pipeline, or a function that makes one.

    `dtype` is one for all, or a mapping from component names, in which "default" stands for the rest.
    "auto" is the dtype that a component is stored in, or already has. `overrides` come before `dtype`, and may name
    components that the pipeline lacks.
    """
    wanted: Mapping[str, DType] = {}
    if dtype is not None:
        wanted = dtype if isinstance(dtype, Mapping) else {"default": dtype}
    chosen = {**wanted, **(overrides or {})}
    dtypes = {name: None if value == AUTO else dtype_named(value) for name, value in chosen.items()}
    from_disk = isinstance(model, str | os.PathLike)
    if from_disk:
        with _unsharded_loading():
            pipeline = _from_disk(os.fspath(model), dtypes)
    else:
        pipeline = made_pipeline(model)
    if isinstance(pipeline, nn.Module) and not hasattr(pipeline, "scheduler"):
        raise TypeError(f"an engine needs a whole pipeline, with its scheduler, not a lone {type(pipeline).__name__}")
    components = components_of(pipeline)
    if unknown := wanted.keys() - components.keys() - {"default"}:
        raise ValueError(f"dtype names {sorted(unknown)}, but the pipeline's components are {list(components)}")
    for name, module in components.items():
        target = dtypes.get(name, dtypes.get("default"))
        if not from_disk and target and getattr(module, "dtype", None) != target:
            _cast(module, target)
        module.eval().requires_grad_(False)
    if hasattr(pipeline, "set_progress_bar_config"):
        pipeline.set_progress_bar_config(disable=True)
    return pipeline


def is_factory(model: Any) -> bool:
    """Return whether a model is given as a function that makes a pipeline."""
    return callable(model) and not hasattr(model, "components") and not isinstance(model, nn.Module)


def made_pipeline(model: Any) -> Any:
    """Return the pipeline that a function makes, or `model` itself if it is not a function."""
    if not is_factory(model):
        return model
    with _unsharded_loading():
        return model()


def revive(model: Any) -> None:
    """Make a pipeline work that was pickled in another process. Anything else is left alone.

    transformers gives no hidden states for a class until it has made one in this process, so make an empty one of each.
    """
    from transformers import PreTrainedModel

    components = [member for member in getattr(model, "__dict__", {}).values() if isinstance(member, nn.Module)]
    modules = chain.from_iterable(component.modules() for component in components)
    configs = {type(module): module.config for module in modules if isinstance(module, PreTrainedModel)}
    with torch.device("meta"):
        for cls, config in configs.items():
            if cls.__module__.startswith("transformers."):
                cls(copy.deepcopy(config))


def default_device() -> torch.device:
    """Return the accelerator if there is one, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@contextlib.contextmanager
def _unsharded_loading() -> Iterator[None]:
    """Make transformers load all the weights on every rank.

    Under accelerate's FSDP, transformers leaves zeros on all ranks but the first. Under ZeRO-3 it loads shards.
    """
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
    """Load a pipeline from a folder or a hub id. None in `dtypes` means as stored."""
    from diffusers import DiffusionPipeline

    is_path = source.startswith((".", "/", "~")) or source.endswith("/") or source.count("/") > 1
    if is_path:
        source = os.path.expanduser(source)
        if not os.path.isdir(source):
            raise FileNotFoundError(f"there is no model folder {source}")
    folder = Path(source if os.path.isdir(source) else DiffusionPipeline.download(source))
    chosen = {name: dtype for name, dtype in dtypes.items() if dtype}
    if None in dtypes.values():
        for name, stored in _stored_weights(folder).items():
            if dtypes.get(name, dtypes.get("default", torch.float32)) is None:
                chosen[name] = stored.dtype
    options = {"dtype": {"default": torch.float32, **chosen}} if dtypes else {}
    pipeline = DiffusionPipeline.from_pretrained(str(folder), **options)
    pipeline.register_to_config(_name_or_path=source)
    if "default" not in dtypes:
        unstated = {name: module for name, module in components_of(pipeline).items() if name not in dtypes}
        if message := _widening_warning(folder, unstated):
            executor.warn(message)
    return pipeline


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast a model as `from_pretrained` would: some modules stay in float32, and unstored buffers stay as built."""
    wide = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    # transformers keeps these wide only in float16. diffusers, which has no strict list, always does.
    if dtype == torch.float16 or not hasattr(model, "_keep_in_fp32_modules_strict"):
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


def _stored_weights(folder: Path) -> dict[str, _StoredWeights]:
    """Return the stored dtype and size of each component that has weights. It reads only the files' headers."""
    from diffusers import DiffusionPipeline

    stored = {}
    for name, entry in DiffusionPipeline.load_config(folder).items():
        if name.startswith("_") or not isinstance(entry, list | tuple) or len(entry) != 2 or None in entry:
            continue
        tensors = _headers(folder / name if (folder / name).is_dir() else folder)  # early pipelines have no subfolders
        if dtype := _main_dtype(tensors, _kept_wide(*entry)):
            stored[name] = _StoredWeights(dtype, sum(tensor.nbytes for tensor in tensors.values()))
    return stored


def _widening_warning(folder: Path, loaded: Mapping[str, nn.Module]) -> str | None:
    """Return a warning for the user, if any of these components is in a wider dtype than its files."""
    stored: dict[str, _StoredWeights] = {}
    with contextlib.suppress(Exception):  # the model has loaded, and must not fail for the sake of a warning
        stored = _stored_weights(folder) if loaded else {}
    lines = []
    for name, module in loaded.items():
        dtype = getattr(module, "dtype", None)
        if name in stored and isinstance(dtype, torch.dtype) and dtype.itemsize > stored[name].dtype.itemsize:
            nbytes = sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))
            lines.append(
                f"{name} takes {_describe_size(dtype, nbytes)}, but is stored as {_describe_size(*stored[name])}"
            )
    if not lines:
        return None
    return f'{"; ".join(lines)}. Pass dtype="auto" to load weights as they are stored, or dtype="float32" to keep this'


def _headers(folder: Path) -> dict[str, torch.Tensor]:
    """Return the tensors that are stored in a folder, without their values."""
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
    """Return the modules that this class may keep in float32, whatever the dtype of the rest."""
    if library not in ("diffusers", "transformers"):
        return set()
    model = getattr(importlib.import_module(library), class_name, None)
    lists = (getattr(model, name, None) or () for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return set(chain(*lists))


def _main_dtype(tensors: Mapping[str, torch.Tensor], wide: set[str]) -> torch.dtype | None:
    """Return the dtype of most of the layers' values, ignoring buffers, a quantiser's scales and what is kept wide."""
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


def _describe_size(dtype: torch.dtype, nbytes: int) -> str:
    unit, shift = "KiB", 10
    if nbytes >> 30:
        unit, shift = "GiB", 30
    elif nbytes >> 20:
        unit, shift = "MiB", 20
    return f"{nbytes / (1 << shift):.1f} {unit} of {str(dtype).removeprefix('torch.')}"
