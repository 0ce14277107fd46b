"""Reading one LoRA adapter out of a live PEFT model, with the scales that its layers compute with.

Every snapshot reads the tree, the scales and the tensors afresh. What is remembered is only what follows from names,
scales, dtypes and shapes, and is looked up by those. So nothing can be stale, and no model is kept alive.
"""

import functools
from typing import Any

import torch
from torch import nn

from lora import fsdp
from lora.buffer.layout import Layer, Part
from lora.errors import AdapterError, listing
from lora.formats.config import Config, refuse_unsupported
from lora.formats.state_dict import Layers, assign_component, plain_tensor
from lora.names import chosen_components, unwrapped
from lora.peft.layers import lora_names, named_lora_layers, unpacked_copies

_REMEMBERED = 1 << 14  # layers
_name_of = functools.lru_cache(_REMEMBERED)(unwrapped)


def snapshot(
    model: Any,
    adapter_name: str,
    component: str | None,
    dtype: torch.dtype | None,
    *,
    to_push: bool = False,
    must_be_on: bool = False,
) -> Layers:
    """Return the adapter's layers with their tensors, which may be the model's own. Sharded ones are gathered.

    Any `modules_to_save` are left out. `to_push` refuses them unless they have been packed as weights.
    `must_be_on` refuses an adapter that the model does not compute with.
    """
    layers: Layers = []
    present: set[str] = set()
    for owner, root in chosen_components(model, component).items():
        shards = fsdp.shards_of(root)
        peft_configs: list[Any] = []
        lora_modules = list(named_lora_layers(root, peft_configs))
        configs = [vars(by_name[adapter_name]) for by_name in peft_configs if adapter_name in by_name]
        has_copies = any(config.get("modules_to_save") for config in configs)
        configs = [config | {"modules_to_save": None} for config in configs]
        for config in configs:
            refuse_unsupported(config)
        if to_push and has_copies:
            _refuse_unpacked(root, adapter_name)
        stacked = Config(configs[0]) if configs and configs[0].get("target_parameters") else None
        for path, module in lora_modules:
            if adapter_name in module._modules["lora_embedding_A"]._parameters:
                raise AdapterError(f"{unwrapped(path)}: lora_embedding (LoRA on an embedding table) is not supported")
            names = lora_names(module)
            present.update(names)
            if adapter_name in names:
                if must_be_on:
                    _refuse_switched_off(module, adapter_name)
                layers.append(_read(owner, _name_of(path), module, adapter_name, stacked, dtype, shards))
    if not layers:
        advice = f"it has {sorted(present)}" if present else "add one with PEFT first"
        raise AdapterError(f"the model has no LoRA adapter named {adapter_name!r}; {advice}")
    return assign_component(layers, component)


def _refuse_switched_off(layer: Any, adapter_name: str) -> None:
    if layer.disable_adapters or adapter_name not in layer.active_adapters:
        state = "its adapters are disabled" if layer.disable_adapters else f"it has {layer.active_adapters} on"
        raise AdapterError(
            f"the model does not compute with its adapter {adapter_name!r}, as {state}. Switch that one on, "
            f"or name the one that you mean, as in from_peft(model, {adapter_name!r})"
        )


def _refuse_unpacked(model: nn.Module, adapter_name: str) -> None:
    if paths := unpacked_copies(model, adapter_name):
        raise AdapterError(
            f"the adapter {adapter_name!r} has modules_to_save, which a LoRA cannot carry:{listing(paths)}\n"
            "While it is active, give the model to weightsync.pack_weights or publish_weights first, and push that "
            "with update_weights. Then from_peft takes the rest"
        )


def _parameter(factor: Any, name: str, shards: fsdp.Shards) -> Any:
    """Return a factor's parameter as the optimiser has it.

    After a pass with no backward, FSDP2's modules hold gathered copies, which are cast and can be stale.
    """
    shard = shards.get((factor, name)) if shards else None
    if shard and shard.distributed is not None:
        return shard.distributed
    found = factor._parameters.get(name)  # without the failed lookup that nn.Module goes through first
    return getattr(factor, name) if found is None else found


def _read(
    component: str,
    name: str,
    module: Any,
    adapter: str,
    stacked: Config | None,
    dtype: torch.dtype | None,
    shards: fsdp.Shards,
) -> tuple[Layer, dict[str, torch.Tensor]]:
    """Return the description and the tensors of one adapter in one of PEFT's layers."""
    children = module._modules
    if isinstance(children["base_layer"], nn.MultiheadAttention):
        raise AdapterError(f"{name}: LoRA on nn.MultiheadAttention is not supported")
    up = children["lora_B"]._modules[adapter]
    down = children["lora_A"]._modules[adapter]
    parts = {"down": _parameter(down, "weight", shards), "up": _parameter(up, "weight", shards)}
    if len(fsdp.full_shape(parts["down"])) < 2:
        raise AdapterError(f"{name} is flattened by FSDP; call from_peft inside summon_full_params, or use FSDP2")
    if up._parameters.get("bias") is not None:
        parts["bias"] = _parameter(up, "bias", shards)
    if module.use_dora.get(adapter):
        parts["magnitude"] = _parameter(module.lora_magnitude_vector[adapter], "weight", shards)
    with fsdp.unpartitioned(parts.values()) as gathered:
        if gathered:
            parts = {role: tensor.detach().clone() for role, tensor in parts.items()}
    forms = []
    for role, tensor in parts.items():
        tensor = plain_tensor(name, tensor)
        if dtype is not None and dtype != tensor.dtype:
            tensor = tensor.detach().to(dtype)
        parts[role] = tensor
        forms.append((role, tensor.dtype, tensor.shape))
    layer = _described(component, name, float(module.scaling[adapter]), *forms)
    targets = stacked.targets(name) if stacked else ()
    if stacked and targets:
        own = module.__dict__.get("parameter_name")
        targets = tuple(target._replace(scale=layer.scale) if target.name == own else target for target in targets)
        layer = layer._replace(scale=stacked.plain_scale(name) if own else layer.scale, targets=targets)
    return layer, parts


@functools.lru_cache(_REMEMBERED)
def _described(component: str, name: str, scale: float, *forms: tuple[str, torch.dtype, torch.Size]) -> Layer:
    return Layer(component, name, scale, tuple(Part.of(*form) for form in forms))
