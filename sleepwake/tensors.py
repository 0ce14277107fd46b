"""Finding every tensor that a model holds, and those that a trainer changes."""

import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

# torch's own fields, and what other libraries hang on a module to move its tensors themselves.
_PASSED_OVER = frozenset((*vars(nn.Module()), "forward", "_hf_hook", "_diffusers_hook", "_hook_registry"))
_NOT_HELPERS = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, torch.optim.Optimizer)


class TensorRef(NamedTuple):
    """One tensor, and where the model holds it."""

    component: str
    module: nn.Module
    name: str
    tensor: torch.Tensor  # a plain one: for a quantised weight, each tensor inside it
    outer: torch.Tensor  # the one that the module holds
    weight: bool  # a parameter
    registered: bool  # a parameter or buffer, which `module.to` would move


def components_of(model: Any) -> dict[str, nn.Module]:
    """Return a pipeline's or a mapping's modules by name. A lone module has the name ""."""
    if isinstance(model, nn.Module):
        return {"": model}
    members = model if isinstance(model, Mapping) else getattr(model, "__dict__", {})
    components = {name: member for name, member in members.items() if isinstance(member, nn.Module)}
    if not components:
        raise TypeError(f"expected an nn.Module or a pipeline of them, got {type(model).__name__}")
    return components


def tensors_in(component: str, root: nn.Module) -> Iterator[TensorRef]:
    """Yield every plain tensor under `root`: parameters, buffers, and those in other attributes."""
    for path, module in root.named_modules(prefix=component):
        attributes = {name: value for name, value in vars(module).items() if name not in _PASSED_OVER}
        for table in (module._parameters, module._buffers, attributes):
            weight = table is module._parameters
            registered = table is not attributes
            for name, outer, tensor in _in_table(table):
                full_name = f"{path}.{name}".lstrip(".")
                yield TensorRef(component, module, full_name, tensor, outer, weight, registered)


def _in_table(table: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yield each plain tensor's name, the tensor that the table holds it in, and itself."""
    for name, value in table.items():
        for suffix, outer in _held(value, 3):
            for inner, tensor in _plain(outer):
                yield f"{name}{suffix}{inner}", outer, tensor


def _held(value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in `value`, through `depth` levels of containers, each with the suffix of its name."""
    if isinstance(value, torch.Tensor):
        yield "", value
    elif depth and isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            for suffix, tensor in _held(item, depth - 1):
                yield f"[{key}]{suffix}", tensor
    elif depth and type(value).__dictoffset__ and not isinstance(value, _NOT_HELPERS):
        # A helper object, such as Z-Image's rotary tables.
        for name, item in vars(value).items():
            for suffix, tensor in _held(item, depth - 1):
                yield f".{name}{suffix}", tensor


def _plain(tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            for suffix, inner in _plain(getattr(tensor, name)):
                yield f".{name}{suffix}", inner
    elif isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_meta and tensor.numel():
        yield "", tensor
        if tensor._base is not None:  # a view keeps its base, and so the memory, alive
            yield "._base", tensor._base


def is_recast(module: nn.Module) -> bool:
    """Tell whether diffusers' layerwise casting gives the layer's weights new storage on every forward pass."""
    registry = module.__dict__.get("_diffusers_hook")
    return registry is not None and "layerwise_casting" in registry.hooks


def clear_caches(root: nn.Module) -> None:
    """Clear the `lru_cache`s on the classes of the model's modules.

    Rotary embeddings memoise device tensors on their class, where no walk of the model finds them.
    """
    classes: set[type] = {type(module) for module in root.modules()}
    for cls in classes:
        for cache in _memoised(cls):
            cache.cache_clear()


@functools.cache
def _memoised(cls: type) -> list[Any]:
    caches = []
    for member in vars(cls).values():
        cells = getattr(member, "__closure__", None) or ()  # diffusers wraps its caches in a plain function
        for candidate in (member, *(cell.cell_contents for cell in cells)):
            if isinstance(candidate, functools._lru_cache_wrapper):
                caches.append(candidate)
    return caches


def trainable_in(roots: Mapping[str, nn.Module]) -> list[nn.Parameter]:
    """Return the parameters that require grad, and those of all PEFT's adapters.

    A frozen adapter may be an average, or be switched off for now.
    """
    trainable = []
    for root in roots.values():
        for module in root.modules():
            if hasattr(module, "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules:
                raise ValueError(
                    "FSDP holds this model's shards itself, so sleep cannot free them; give FSDP its own CPU offload"
                )
            trainable += [own for own in module._parameters.values() if own is not None and own.requires_grad]
            for name in getattr(type(module), "adapter_layer_names", ()):
                if name in module._modules:
                    trainable += module.get_submodule(name).parameters()
    return trainable


def move_to_device(parameters: list[nn.Parameter], device: torch.device) -> None:
    """Move the parameters that are on the host to the device, with their gradients. They stay the same objects."""
    for parameter in parameters:
        if parameter.is_cpu and device.type != "cpu":
            moved = parameter.data.to(device)
            gradient = None if parameter.grad is None else parameter.grad.to(device)
            parameter.data = moved
            parameter.grad = gradient
