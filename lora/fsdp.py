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


def shards_of(model: nn.Module) -> Shards:
    """By the module that owns each parameter, and its name there. No collective is involved."""
    shards: Shards = {}
    first, second = _units(model)
    for unit in second:
        for parameter in _parameters_of(unit):
            tensor, owner = parameter.sharded_param, parameter._module_info
            narrowed = param_dtype(unit) if tensor.is_floating_point() else None
            shard = ShardedParameter(tensor.detach().to_local(), tensor, narrowed or tensor.dtype, tensor.requires_grad)
            shards[owner.module, owner.param_name] = shard
            shards |= dict.fromkeys(zip(owner.shared_modules, owner.shared_param_names, strict=True), shard)
    for unit in first:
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
    """Whether FSDP1 holds some of its parameters, and has not summoned them to this rank."""
    handles = [unit._handle for unit in _units(model).first if unit._handle is not None]
    return any(one._training_state.name != "SUMMON_FULL_PARAMS" or one.is_sharded(one.flat_param) for one in handles)


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Whether DeepSpeed's ZeRO-3 has dealt it out among the ranks, and has not gathered it just now."""
    return hasattr(parameter, "ds_shape") and parameter.shape != parameter.ds_shape


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor. That class is slow to import."""
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "full_tensor")


def param_dtype(model: Any) -> torch.dtype | None:
    """The dtype to which the model's own mixed-precision policy casts its parameters, if it has one."""
    if hasattr(model, "_get_fsdp_state"):
        return model._get_fsdp_state()._mp_policy.param_dtype
    return model.mixed_precision.param_dtype if hasattr(model, "_fsdp_wrapped_module") else None


def compute_device(model: nn.Module) -> torch.device | None:
    """Where a sharded model gathers its weights. With CPU offload, that is not where its shards are."""
    units = _units(model)
    devices = [*(unit._get_fsdp_state()._device for unit in units.second), *(one.compute_device for one in units.first)]
    return devices[0] if devices else None


def whole(tensor: Any) -> torch.Tensor:
    """FSDP2's shard gathered, on its mesh's device: NCCL cannot gather one that is offloaded to the host."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def input_casts(model: nn.Module) -> set[str]:
    """The settings by which FSDP rounds the inputs of the model or of its blocks."""
    found, units = set(), _units(model)
    for unit in units.second:
        if _narrows(unit) and unit._get_fsdp_state()._mp_policy.cast_forward_inputs:
            found.add("cast_forward_inputs")
    for number, unit in enumerate(units.first):
        if _narrows(unit) and unit.mixed_precision.cast_forward_inputs:
            found.add("cast_forward_inputs")
        if _narrows(unit) and unit.mixed_precision.cast_root_forward_inputs and number == 0:
            found.add("cast_root_forward_inputs")
    return found


def process_groups(model: nn.Module) -> list[Any]:
    """Those in which a forward pass of the model gathers. Empty if it is not sharded."""
    units = _units(model)
    for unit in units.second:
        for parameter in _parameters_of(unit):
            return parameter.sharded_param.device_mesh.get_all_groups()
    return [unit.process_group for unit in units.first[:1]]


@contextlib.contextmanager
def summoned(model: nn.Module) -> Iterator[None]:
    """FSDP1's parameters, whole and in their own modules. Every rank must enter."""
    with contextlib.ExitStack() as stack:
        for unit in _units(model).first[:1]:
            stack.enter_context(unit.summon_full_params(model, writeback=False))
        yield


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps the root's parameters gathered until a backward pass, and so past an optimiser step if none comes."""
    for unit in _units(model).second:
        unit.reshard()


class _Units(NamedTuple):
    """A model's sharded modules, outermost first."""

    first: list[Any]  # FSDP1's
    second: list[Any]


def _units(model: nn.Module) -> _Units:
    units = _Units([], [])
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and torch.distributed.is_initialized():
        for module in modules_in(model):
            if isinstance(module, fsdp.FullyShardedDataParallel):
                units.first.append(module)
            elif isinstance(module, fsdp.FSDPModule):
                units.second.append(module)
    return units


def _parameters_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [parameter for group in groups if group for parameter in group.fsdp_params]


def _narrows(unit: Any) -> bool:
    return param_dtype(unit) in (torch.bfloat16, torch.float16)
