"""What FSDP1, FSDP2 and DeepSpeed have done to a model. All that leans on their internals is here."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from lora.names import modules_in


class ShardedParameter(NamedTuple):
    """One parameter of a sharded model, whether or not it is gathered just now."""

    local: torch.Tensor  # this rank's part, perhaps empty
    distributed: Any  # FSDP2's DTensor; None under FSDP1
    dtype: torch.dtype  # the one that a forward pass sees
    trained: bool


Shards = dict[tuple[nn.Module, str], ShardedParameter]


class _Units(NamedTuple):
    """A model's sharded modules, outermost first."""

    fsdp1: list[Any]
    fsdp2: list[Any]


def shards_of(model: nn.Module) -> Shards:
    """Return each sharded parameter, by the module that owns it and its name there. No collective is involved."""
    shards: Shards = {}
    units = _units(model)
    for unit in units.fsdp2:
        for parameter in _parameters_of(unit):
            tensor, owner = parameter.sharded_param, parameter._module_info
            narrowed = param_dtype(unit) if tensor.is_floating_point() else None
            shard = ShardedParameter(tensor.detach().to_local(), tensor, narrowed or tensor.dtype, tensor.requires_grad)
            shards[owner.module, owner.param_name] = shard
            shards |= dict.fromkeys(zip(owner.shared_modules, owner.shared_param_names, strict=True), shard)
    for unit in units.fsdp1:
        if unit._handle is None:
            continue
        flat = unit._handle.flat_param
        local = getattr(flat, "_local_shard", flat).detach()  # it has that attribute from its first use
        for number, (owner, place) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            part = local.narrow(0, place.offset_in_shard, place.numel_in_shard) if place.in_shard else local[:0]
            trained = (flat._params[number] if flat._params else flat).requires_grad
            shards[owner.module, owner.param_name] = ShardedParameter(
                part, None, param_dtype(unit) or part.dtype, trained
            )
        for tied in flat._shared_param_infos:
            shards[tied.module, tied.param_name] = shards[tied.prim_module, tied.prim_param_name]
    return shards


def is_flattened(model: nn.Module) -> bool:
    """Return whether FSDP1 holds some of the model's parameters, and has not summoned them to this rank."""
    handles = [unit._handle for unit in _units(model).fsdp1 if unit._handle is not None]
    return any(
        handle._training_state.name != "SUMMON_FULL_PARAMS" or handle.is_sharded(handle.flat_param)
        for handle in handles
    )


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Return whether DeepSpeed's ZeRO-3 has split a parameter among the ranks, and has not gathered it just now."""
    return hasattr(parameter, "ds_shape") and parameter.shape != parameter.ds_shape


def is_distributed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a DTensor, without importing that class, which is slow."""
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "full_tensor")


def param_dtype(model: Any) -> torch.dtype | None:
    """Return the dtype to which the model's own mixed-precision policy casts its parameters, if it has one."""
    if hasattr(model, "_get_fsdp_state"):
        return model._get_fsdp_state()._mp_policy.param_dtype
    return model.mixed_precision.param_dtype if hasattr(model, "_fsdp_wrapped_module") else None


def compute_device(model: nn.Module) -> torch.device | None:
    """Return the device where a sharded model gathers its weights. With CPU offload, its shards are elsewhere."""
    units = _units(model)
    devices = [unit._get_fsdp_state()._device for unit in units.fsdp2]
    devices += [unit.compute_device for unit in units.fsdp1]
    return devices[0] if devices else None


def gather_full(tensor: Any) -> torch.Tensor:
    """Gather an FSDP2 shard on its mesh's device, as NCCL cannot gather one that is offloaded to the host."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def input_casts(model: nn.Module) -> set[str]:
    """Return the settings by which FSDP rounds the inputs of the model or of its blocks."""
    settings = set()
    units = _units(model)
    for unit in units.fsdp2:
        if _casts_to_16_bits(unit) and unit._get_fsdp_state()._mp_policy.cast_forward_inputs:
            settings.add("cast_forward_inputs")
    for number, unit in enumerate(units.fsdp1):
        if _casts_to_16_bits(unit) and unit.mixed_precision.cast_forward_inputs:
            settings.add("cast_forward_inputs")
        if _casts_to_16_bits(unit) and unit.mixed_precision.cast_root_forward_inputs and number == 0:
            settings.add("cast_root_forward_inputs")
    return settings


def process_groups(model: nn.Module) -> list[Any]:
    """Return the process groups in which a forward pass of the model gathers, or none if it is not sharded."""
    units = _units(model)
    for unit in units.fsdp2:
        for parameter in _parameters_of(unit):
            return parameter.sharded_param.device_mesh.get_all_groups()
    return [unit.process_group for unit in units.fsdp1[:1]]


@contextlib.contextmanager
def summoned(model: nn.Module) -> Iterator[None]:
    """Gather FSDP1's parameters into their own modules for the length of a block. Every rank must enter."""
    with contextlib.ExitStack() as stack:
        for unit in _units(model).fsdp1[:1]:
            stack.enter_context(unit.summon_full_params(model, writeback=False))
        yield


def reshard(model: nn.Module) -> None:
    """Free the parameters that FSDP2 has gathered.

    FSDP2 keeps the root's parameters gathered until a backward pass, and so past an optimiser step if none comes.
    """
    for unit in _units(model).fsdp2:
        unit.reshard()


def _units(model: nn.Module) -> _Units:
    units = _Units([], [])
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and torch.distributed.is_initialized():
        for module in modules_in(model):
            if isinstance(module, fsdp.FullyShardedDataParallel):
                units.fsdp1.append(module)
            elif isinstance(module, fsdp.FSDPModule):
                units.fsdp2.append(module)
    return units


def _parameters_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [parameter for group in groups if group for parameter in group.fsdp_params]


def _casts_to_16_bits(unit: Any) -> bool:
    return param_dtype(unit) in (torch.bfloat16, torch.float16)
