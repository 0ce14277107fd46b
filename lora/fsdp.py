"""What FSDP1, FSDP2 and DeepSpeed have done to a model. All that leans on their internals is here."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from lora.casts import NO_CASTS, Casts, installed_on
from lora.names import modules_in


class ShardedParameter(NamedTuple):
    """One parameter of a sharded model, whether or not it is gathered just now."""

    local: torch.Tensor  # this rank's part, perhaps empty
    distributed: Any  # FSDP2's DTensor; None under FSDP1 and ZeRO-3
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
    for module, name, parameter in _zero3_parameters(model):
        local = parameter.ds_tensor.detach()
        shards[module, name] = ShardedParameter(local, None, parameter.dtype, parameter.requires_grad)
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


def full_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's shape, even while ZeRO-3 has partitioned it."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


@contextlib.contextmanager
def unpartitioned(tensors: Iterable[torch.Tensor]) -> Iterator[bool]:
    """Gather those that ZeRO-3 has partitioned, for the length of a block, and yield whether there were any.

    Every rank must enter. Their memory is freed as the block ends, so copy what must last.
    """
    partitioned = [tensor for tensor in tensors if is_partitioned(tensor)]
    with sys.modules["deepspeed"].zero.GatheredParameters(partitioned) if partitioned else contextlib.nullcontext():
        yield bool(partitioned)


def first_zero3_rank(tensor: Any) -> int:
    """Return the lowest of the ranks that ZeRO-3 has partitioned a tensor among."""
    return min(torch.distributed.get_process_group_ranks(_zero3_group(tensor)))


def is_deepspeed_engine(module: nn.Module) -> bool:
    """Return whether a module is the wrapper that `deepspeed.initialize` returns."""
    return isinstance(module, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def deepspeed_autocast(engine: Any) -> torch.dtype | None:
    """Return the autocast that a DeepSpeed engine sets for its forward pass, whatever its caller has set."""
    return engine.torch_autocast_dtype() if engine.torch_autocast_enabled() else None


def deepspeed_roundings(engine: Any) -> list[str]:
    """Say what a DeepSpeed engine rounds that its weights' dtypes do not show, and how to stop it."""
    found = []
    if engine.fp16_auto_cast():
        found.append("DeepSpeed rounds some of the model's inputs. Set fp16.auto_cast to false in its config")
    is_narrow = engine.bfloat16_enabled() or engine.fp16_enabled()
    if engine.zero_optimization_partition_weights() and engine.torch_autocast_enabled() and not is_narrow:
        found.append("ZeRO-3 with torch_autocast rounds weights as it gathers them. Set bf16.enabled, or use ZeRO-2")
    return found


def is_distributed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a DTensor, without importing that class, which is slow."""
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "full_tensor")


def param_dtype(model: Any) -> torch.dtype | None:
    """Return the dtype to which the model's own mixed-precision policy casts its parameters, if it has one."""
    if hasattr(model, "_get_fsdp_state"):
        return model._get_fsdp_state()._mp_policy.param_dtype
    if hasattr(model, "_fsdp_wrapped_module"):
        return model.mixed_precision.param_dtype
    return installed_on(model).parameters


def buffer_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the dtype to which FSDP1 casts the model's buffers at its first forward pass, if it does."""
    return next((unit.mixed_precision.buffer_dtype for unit in _units(model).fsdp1), None)


def policies_of(model: nn.Module) -> dict[nn.Module, Casts]:
    """Return what each sharded module's mixed-precision policy casts, outermost first, if it casts anything."""
    policies = {}
    units = _units(model)
    for unit in units.fsdp2:
        policy = unit._get_fsdp_state()._mp_policy
        inputs = policy.param_dtype if policy.cast_forward_inputs else None
        policies[unit] = Casts(policy.param_dtype, inputs, policy.output_dtype)
    for number, unit in enumerate(units.fsdp1):
        policy = unit.mixed_precision
        casts_inputs = policy.cast_forward_inputs or (number == 0 and policy.cast_root_forward_inputs)
        policies[unit] = Casts(policy.param_dtype, policy.param_dtype if casts_inputs else None)
    return {unit: casts for unit, casts in policies.items() if casts != NO_CASTS}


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
    for _, _, parameter in _zero3_parameters(model):
        return [_zero3_group(parameter)]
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


def _zero3_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield each parameter that ZeRO-3 manages, with the module that owns it and its name there."""
    for module in modules_in(model) if "deepspeed" in sys.modules else ():
        for name, parameter in module._parameters.items():
            if hasattr(parameter, "ds_tensor"):
                yield module, name, parameter


def _zero3_group(parameter: Any) -> Any:
    return parameter.ds_process_group or torch.distributed.group.WORLD


def _parameters_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [parameter for group in groups if group for parameter in group.fsdp_params]


def _casts_to_16_bits(unit: Any) -> bool:
    return param_dtype(unit) in (torch.bfloat16, torch.float16)
