"""Reading how a trainer computes, for an engine's `like`. No collective is involved, and the trainer is not changed."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lora import fsdp, quantised
from lora.casts import NO_CASTS, Casts
from lora.errors import listing
from lora.names import DENOISERS, components_of
from lora.peft.layers import adapter_modules, lora_factors, lora_names, named_lora_layers
from rollout import families
from rollout.config import AUTO, DenoiserFormat, EngineConfig, Like, TensorFormat, dtype_named
from rollout.families import Denoisers
from rollout.result.base_weights import model_settings
from rollout.trainer import causes
from weightsync.base import BaseTensor, base_name, base_tensors, dtype_name, innermost, is_lora_name


def read_trainer(trainer: Any, config: EngineConfig) -> Like:
    """Describe a trainer, or raise `ValueError` if an engine with this config could not be exact for it."""
    if config.backend != "diffusers":
        raise ValueError("like= needs the diffusers back end: vllm-omni runs model code of its own. Give it a dtype")
    denoisers = _denoisers_of(trainer)
    formats = {name: _format_of(model, denoisers.dtype(name)) for name, model in denoisers.modules.items()}
    obstacles = [
        *causes.dropout(denoisers),
        *causes.merged(denoisers),
    ]
    for engine in filter(fsdp.is_deepspeed_engine, denoisers.layers):
        obstacles += fsdp.deepspeed_roundings(engine)
    if denoisers.compiled and config.batch_invariant is False:
        obstacles.append("the trainer goes through torch.compile. Leave batch_invariant=False out, or do not compile")
    if obstacles:
        raise ValueError(f"no engine can be exact for this trainer:{listing(obstacles)}")
    for name, format in formats.items():
        _check_dtype(config, name, format.dtype)
    modules = list(components_of(trainer).values())
    return Like(formats, _autocast(denoisers, config), denoisers.modules, modules)


def _denoisers_of(trainer: Any) -> Denoisers:
    """Find the denoisers as `replay` will. A lone one has the name "", as the model's family is not yet known."""
    names = ["", *DENOISERS, *families.denoiser_names()]
    try:
        return Denoisers(trainer, list(dict.fromkeys(names)))
    except ValueError:
        raise TypeError(
            f"like= takes the trainer's denoiser, or a pipeline or dict that has it, not a {type(trainer).__name__}"
        ) from None


def _format_of(model: nn.Module, dtype: torch.dtype) -> DenoiserFormat:
    inner = innermost(model)
    adapters, flattened, buffer_dtype = adapter_modules(model), fsdp.is_flattened(model), fsdp.buffer_dtype(model)
    tensors = {}
    for tensor in base_tensors({"": model}):
        if tensor.module not in adapters:
            tensors[tensor.name.removeprefix(".")] = _tensor_format(tensor, flattened, buffer_dtype)
    kept_wide = frozenset(getattr(inner, "_keep_in_fp32_modules", None) or ())
    return DenoiserFormat(dtype, tensors, _casts(model, inner), kept_wide, model_settings(model))


def _tensor_format(tensor: BaseTensor, flattened: bool, buffer_dtype: torch.dtype | None) -> TensorFormat:
    dtype = buffer_dtype if buffer_dtype and tensor.is_buffer and tensor.dtype.is_floating_point else tensor.dtype
    stored = tensor.stored
    if stored is None:
        # No file holds this buffer, and its values depend on the dtype in which the model was built.
        values = tensor.module.get_buffer(tensor.attribute)
        return TensorFormat(dtype, values=None if values.is_meta else values.detach().to("cpu", dtype, copy=True))
    if flattened:
        return TensorFormat(dtype)
    is_plain = type(stored) in (torch.Tensor, nn.Parameter)
    return TensorFormat(
        dtype,
        shape=fsdp.full_shape(stored),
        quantised=quantised.is_quantised(tensor.module, tensor.attribute),
        strides=torch.empty_like(stored, device="meta").stride() if is_plain and not stored.is_contiguous() else None,
    )


def _casts(model: nn.Module, inner: nn.Module) -> dict[str, Casts]:
    """Return what FSDP casts, by the path of each module on an engine."""
    policies = fsdp.policies_of(model)
    if not policies:
        return {}
    paths = {module: base_name(path) for path, module in inner.named_modules()}
    casts: dict[str, Casts] = {}
    for unit, policy in policies.items():
        path = paths.get(unit, "")  # a wrapper around the whole model stands for the model
        if not is_lora_name(path):  # an adapter casts its input to its own dtype anyway
            casts.setdefault(path, policy)
    shards = fsdp.shards_of(model)
    for path, layer in named_lora_layers(inner, []):
        for name in lora_names(layer):
            shard = shards.get((lora_factors(layer, name)[0], "weight"))
            if shard and shard.dtype != shard.local.dtype:
                casts[base_name(path)] = casts.get(base_name(path), NO_CASTS)._replace(parameters=shard.dtype)
    return casts


def _check_dtype(config: EngineConfig, name: str, dtype: torch.dtype) -> None:
    stated = config.dtype
    if isinstance(stated, Mapping):
        keys = [name] if name else DENOISERS
        stated = next((stated[key] for key in (*keys, "default") if key in stated), None)
    if stated is not None and stated != AUTO and dtype_named(stated) != dtype:
        raise ValueError(
            f"dtype asks for {dtype_name(dtype_named(stated))}, but the trainer given as like= reads the weights of "
            f"its {name or 'denoiser'} in {dtype_name(dtype)}. Leave dtype out, or let it name only other components, "
            'as in dtype={"vae": "float32"}'
        )


def _autocast(denoisers: Denoisers, config: EngineConfig) -> torch.dtype | None:
    """Return the engine's autocast. If the trainer sets none, it may have any, as `replay` then uses the engine's."""
    stated = None if config.autocast is None else dtype_named(config.autocast)
    found: set[torch.dtype | None] = set()
    for model in denoisers.modules.values():
        found.update(list(_autocasts(model))[-1:])  # the innermost one decides
    if len(found) > 1:
        raise ValueError("the trainer's denoisers autocast differently; prepare them with the same mixed precision")
    own = found.pop() if found else stated
    if stated and stated != own:
        raise ValueError(
            f"autocast asks for {dtype_name(stated)}, but the trainer given as like= sets its own to "
            f"{dtype_name(own) if own else 'off'}. Leave autocast out"
        )
    return own


def _autocasts(model: nn.Module) -> Iterator[torch.dtype | None]:
    """Yield each autocast that a call enters on its way to the diffusers model. None means that it is turned off."""
    inner = innermost(model)
    path = next(path for path, module in model.named_modules() if module is inner)
    parts = path.split(".") if path else []
    for depth in range(len(parts) + 1):
        wrapper = model.get_submodule(".".join(parts[:depth]))
        if fsdp.is_deepspeed_engine(wrapper):
            yield fsdp.deepspeed_autocast(wrapper)
        # accelerate uses torch's autocast as a decorator, which keeps it in the closure of the new `forward`.
        forward: Any = wrapper.forward
        while forward is not None:
            function = getattr(forward, "__func__", forward)
            captured = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
            for value in captured.values():
                if isinstance(value, torch.autocast):
                    yield value.fast_dtype if value._enabled else None
            forward = getattr(function, "__wrapped__", None)
