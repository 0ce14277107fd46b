"""Where a model computes, and its weights there, whoever has offloaded them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lora import fsdp
from lora.names import modules_in
from lora.quantised import dequantised


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Return `device` as its tensors will report it, with its index.

    This makes no context, for which a card may be too full.
    """
    device = torch.device(device)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count():
        index = torch.accelerator.current_device_index() if device.index is None else device.index
        return torch.device(device.type, index)
    return torch.empty(0, device=device).device


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether a device ran out of memory. With no room even for a context, CUDA raises no `OutOfMemoryError`."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def execution_device(model: nn.Module, modules: Sequence[nn.Module] = ()) -> torch.device | None:
    """Return the device of the model's offload hook or of FSDP, else the accelerator that holds its weights, else None.

    A caller that has listed its `modules` saves another walk by giving them.
    """
    modules = modules or modules_in(model)
    for module in modules:
        if "_hf_hook" not in module.__dict__ and "_diffusers_hook" not in module.__dict__:
            continue
        for hook in _hooks(module):
            device = getattr(hook, "execution_device", None)
            if device is None:
                device = getattr(getattr(hook, "config", None), "onload_device", None)
            if device is not None:
                return resolve_device(device)
    device = fsdp.compute_device(model)
    if device and device.type != "cpu":
        return resolve_device(device)
    tables: list[Any] = [module._parameters for module in modules] + [module._buffers for module in modules]
    tensors = (tensor for table in tables if table for tensor in table.values() if tensor is not None)
    return next((tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)), None)


def base_tensor(module: nn.Module, name: str, device: torch.device) -> torch.Tensor | None:
    """Return a base weight or bias on `device`, in the layer's compute dtype, and dequantised if it can be."""
    tensor, dtype = _fetch(module, name)
    if tensor is None:
        return None
    return dequantised(module, name, tensor, _offloaded(module)).to(device=device, dtype=dtype)


def offloaded_tensor(module: nn.Module, name: str) -> torch.Tensor | None:
    """Return what an offload hook holds for a meta tensor, in the form for digests: bare codes stay codes."""
    tensor, dtype = _fetch(module, name)
    if tensor is None or tensor.is_meta:
        return tensor
    if hasattr(tensor, "__tensor_flatten__"):
        tensor = tensor.dequantize()
    return tensor.to(device="cpu", dtype=dtype)


def is_on_disk(model: nn.Module) -> bool:
    """Return whether diffusers' group offloading keeps weights in files, leaving arbitrary values in the tensors."""
    return any(_uses_disk(hook) for module in model.modules() for hook in _hooks(module))


def _uses_disk(hook: Any) -> bool:
    return bool(getattr(getattr(hook, "config", None), "offload_to_disk_path", None))


def _fetch(module: nn.Module, name: str) -> tuple[torch.Tensor | None, torch.dtype | None]:
    """Return the tensor as it is stored, and the dtype that a hook casts it to for each call."""
    tensor = module._parameters.get(name, module._buffers.get(name))
    if tensor is None:
        return None, None
    dtype = None
    for hook in _hooks(module):
        dtype = getattr(hook, "compute_dtype", dtype)
        if _uses_disk(hook):
            raise RuntimeError("this adapter needs base weights (DoRA, .diff or stacked experts) that are on disk")
    if tensor.is_meta:
        tensor = _offloaded(module).get(name, tensor)
    return tensor, dtype


def _offloaded(module: nn.Module) -> Mapping[str, torch.Tensor]:
    """Return what accelerate holds of the module's state dict."""
    for hook in _hooks(module):
        if getattr(hook, "weights_map", None) is not None:
            return hook.weights_map
    return {}


def _hooks(module: nn.Module) -> Iterator[Any]:
    """Yield accelerate's and diffusers' hooks on this module."""
    if (hook := module.__dict__.get("_hf_hook")) is not None:
        yield from getattr(hook, "hooks", [hook])
    if (registry := module.__dict__.get("_diffusers_hook")) is not None:
        yield from registry.hooks.values()
