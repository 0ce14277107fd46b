"""Which tensors a source means, under which names, and whether they can be sent. No collective is involved."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora import fsdp, placement, quantised
from lora.errors import listing, quoted
from lora.names import COMPONENTS, components_of, joined
from lora.peft.layers import active_copies, adapter_modules, idle_versions, merged_modules
from weightsync.base import BaseTensor, base_name, base_tensors, dtype_name, innermost, is_lora_name
from weightsync.errors import UpdateError
from weightsync.weights.manifest import DTYPES

_QUANTISED = "it is quantised, and only plain values can be sent"


class ChosenTensor(NamedTuple):
    """A tensor to send, under its name on an engine."""

    component: str
    name: str
    tensor: Tensor  # perhaps a DTensor
    dtype: torch.dtype  # in which it is sent
    label: str  # what the user calls it


class TensorChoice(NamedTuple):
    """All the tensors that a source means."""

    tensors: list[ChosenTensor]
    copies: list[nn.Module]  # PEFT's modules_to_save that are among them


def choose(source: Any, component: str | None) -> TensorChoice:
    """Return the tensors that `source` means, as `pack_weights` describes, or raise if any cannot be sent."""
    if component is not None and not isinstance(component, str):
        raise TypeError(f"component must be a name such as 'text_encoder', got {quoted(component)}")
    if isinstance(source, Mapping):
        source = dict(source)
        others = [quoted(key) for key in source if not isinstance(key, str)]
        if others:
            raise TypeError(f"the mapping's keys must be strings, and these are not:{listing(others)}")
    if isinstance(source, dict) and not _is_of_modules(source):
        choice = TensorChoice(_from_mapping(source, component or ""), [])
    else:
        choice = _from_modules(_roots(source, component))
    faults = []
    for chosen in choice.tensors:
        fault = _fault(chosen)
        if fault:
            faults.append(f"{chosen.label}: {fault}")
    _refuse(faults)
    return choice._replace(tensors=_distinct(choice.tensors))


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        raise UpdateError(f"these weights cannot be sent:{listing(faults)}")


def _is_of_modules(mapping: dict[str, Any]) -> bool:
    """Tell whether the mapping has modules and no tensors. A pipeline's `components` has tokenizers and more too."""
    values = mapping.values()
    return any(isinstance(one, nn.Module) for one in values) and not any(isinstance(one, Tensor) for one in values)


def _from_mapping(mapping: dict[str, Any], component: str) -> list[ChosenTensor]:
    if not mapping:
        raise UpdateError("the mapping is empty, so there are no weights to send")
    others = [f"{key}: {type(value).__name__}" for key, value in mapping.items() if not isinstance(value, Tensor)]
    if others:
        raise TypeError(f"the mapping's values must be tensors, and these are not:{listing(others)}")
    chosen = [ChosenTensor(component, _name_of(key, component), one, one.dtype, key) for key, one in mapping.items()]
    copied = {one.name for one in chosen if "modules_to_save" in one.label.split(".")}
    return [one for one in chosen if one.name not in copied or "original_module" not in one.label.split(".")]


def _name_of(key: str, component: str) -> str:
    """Return a key without wrappers' prefixes, which may come before a component's name or after it.

    The component's name stays, as it may be a part's too.
    """
    name = base_name(key)
    head, _, rest = name.partition(".")
    return joined(head, base_name(rest)) if head in (component, *COMPONENTS) else name


def _roots(source: Any, component: str | None) -> dict[str, nn.Module]:
    try:
        roots = components_of(source)
    except TypeError:
        kind = type(source).__name__
        raise TypeError(f"expected a module, a pipeline, or a mapping of names to tensors, got {kind}") from None
    if list(roots) == [""]:
        return {component or "": roots[""]}
    if component is None:
        members = source._parameters if isinstance(source, nn.Module) else getattr(source, "__dict__", {})
        loose = [name for name, one in members.items() if isinstance(one, Tensor) and one.requires_grad]
        _refuse([f"{name}: it is trained, but is in no component; pick one with component=" for name in loose])
        return roots
    if component not in roots:
        raise UpdateError(f"the source has no component {quoted(component)}, only {', '.join(roots)}")
    return {component: roots[component]}


def _from_modules(roots: Mapping[str, nn.Module]) -> TensorChoice:
    choices = [_from_module(component, root) for component, root in roots.items()]
    tensors = [tensor for choice in choices for tensor in choice.tensors]
    if not tensors:
        raise UpdateError(
            "no parameter requires grad, LoRA's aside, so there are no weights to send. An adapter goes to "
            "weightsync.pack; to send frozen weights, pass a mapping such as model.state_dict()"
        )
    return TensorChoice(tensors, [copy for choice in choices for copy in choice.copies])


def _from_module(component: str, root: nn.Module) -> TensorChoice:
    """Choose what requires grad, and all of any active `modules_to_save`, which the engine lacks even if it is frozen.

    If there is any of that, the buffers that a checkpoint would hold go with it.
    """
    fsdp.reshard(root)  # or the next replay could use what it gathered before the optimiser's step
    copies = active_copies(root)
    copied = {module for copy in copies for module in copy.modules()}
    adapters, merged = adapter_modules(root), merged_modules(root)
    stored = [tensor for tensor in base_tensors({component: root}, aliases=True) if tensor.stored is not None]
    wanted = {tensor.name for tensor in stored if tensor.trained or tensor.module in copied}
    if wanted:
        wanted |= {tensor.name for tensor in stored if _is_plain_buffer(tensor) and tensor.module not in adapters}
    chosen, faults, seen = [], [], set()
    for tensor in stored:
        if tensor.name not in wanted:
            continue
        name = tensor.name.removeprefix(f"{component}.")
        label = joined(component, name)
        attribute = tensor.attribute
        chosen.append(ChosenTensor(component, name, tensor.stored, tensor.dtype, label))
        seen.add((tensor.module, attribute))
        if tensor.module in adapters:
            faults.append(f"{label}: it is a PEFT adapter's, not a base weight; pass a mapping of those that you mean")
        elif tensor.module in merged:
            faults.append(f"{label}: an adapter is merged into it; unmerge that, or unload it to send the sum")
        elif attribute in tensor.module._parameters and quantised.is_quantised(tensor.module, attribute):
            faults.append(f"{label}: {_QUANTISED}")
    if chosen:
        _check_readable(root)
    _refuse([*faults, *_passed_over(component, root, seen)])
    return TensorChoice(chosen, copies)


def _is_plain_buffer(tensor: BaseTensor) -> bool:
    """Tell whether it is a buffer, other than the codes and scales of a quantised layer's frozen weight."""
    return tensor.is_buffer and not quantised.is_quantised(tensor.module, "weight")


def _check_readable(root: nn.Module) -> None:
    if fsdp.is_flattened(root):
        raise UpdateError(
            "FSDP1 has flattened these weights. Make this call inside FullyShardedDataParallel.summon_full_params("
            "model, writeback=False), on a rank that it gathers to; or use FSDP2, which needs only a bucket at a time"
        )
    if placement.is_on_disk(root):
        raise UpdateError("group offloading has put these weights on disk, where they cannot be read; send a mapping")


def _passed_over(component: str, root: nn.Module, seen: set[tuple[nn.Module, str]]) -> Iterator[str]:
    """Yield a fault for each trained parameter that has no name on an engine."""
    inner = innermost(root)
    inside = set(inner.modules())
    idle: set[nn.Module] = set()
    for wrapper in inside:
        for path in idle_versions(wrapper):
            idle.update(wrapper.get_submodule(path).modules())
    for path, module in root.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad or (module, name) in seen or module in idle or is_lora_name(base_name(path)):
                continue
            label = joined(component, base_name(path), name)
            if module in inside:
                yield f"{label}: it is trained, but its layer saves it in another form"
            else:
                yield f"{label}: it is trained, but is outside the {type(inner).__name__}; pass that, or a mapping"


def _fault(chosen: ChosenTensor) -> str | None:
    tensor: Any = chosen.tensor
    if not chosen.name:
        return "it has no name"
    if hasattr(tensor, "local_shards"):
        return "it is a ShardedTensor; take a full state dict, or one of DTensors"
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "it has no values: it is on the meta device, or not yet initialised"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "it is sparse or nested, and only dense tensors can be sent"
    if quantised.holds_codes(tensor):
        return _QUANTISED
    if chosen.dtype not in DTYPES.values():
        return f"it is {dtype_name(chosen.dtype)}, which is none of {', '.join(DTYPES)}"
    if fsdp.is_distributed(tensor) and tensor.device_mesh.get_coordinate() is None:
        return "this rank is not in its device mesh"
    return None


def _distinct(tensors: Sequence[ChosenTensor]) -> list[ChosenTensor]:
    first: dict[tuple[str, str], ChosenTensor] = {}
    faults = []
    for chosen in tensors:
        other = first.setdefault((chosen.component, chosen.name), chosen)
        if not _alike(chosen.tensor, other.tensor):
            faults.append(
                f"{chosen.label}: it and {other.label} both mean {chosen.name}, and are not the same; keep one"
            )
    _refuse(faults)
    return list(first.values())


def _alike(one: Tensor, other: Tensor) -> bool:
    """Tell whether two tensors are equal. Shards are not compared, as the ranks might disagree."""
    if one is other or fsdp.is_distributed(one) or fsdp.is_distributed(other):
        return one is other
    return one.dtype == other.dtype and one.detach().cpu().equal(other.detach().cpu())
