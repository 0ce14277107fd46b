"""Module names with the trainer's wrappers taken off, and the names of pipeline components."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

DENOISERS = ("transformer", "unet", "dit")
TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
COMPONENTS = (*DENOISERS, "transformer_2", "transformer_ref", *TEXT_ENCODERS, "connectors", "text_conditioner")
# Where an adapter's layers may go in a pipeline that lacks the component that it names.
STAND_INS = {
    **dict.fromkeys(DENOISERS, (*DENOISERS, "transformer_ref")),  # MiniMax-H3 can be loaded with the last alone
    "text_encoder_3": ("text_encoder_2", "text_encoder"),  # kohya's T5, which is Flux's second and Chroma's first
}

_INNER_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?:\.|$)")
_OUTER_WRAPPERS = re.compile(r"^(?:(?:module|base_model\.model)(?:\.|$))+")


def unwrapped(path: str) -> str:
    """Return `path` as it reads without torch.compile, DDP, FSDP, activation checkpointing and PeftModel."""
    if "_mod" in path:
        path = _INNER_WRAPPERS.sub("", path)
    return _OUTER_WRAPPERS.sub("", path).removesuffix(".")


def joined(*parts: str | None) -> str:
    """Join the parts of a module path with dots, leaving out the empty ones."""
    return ".".join(part for part in parts if part)


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` in a fraction of the time, as no name is made. `replay` calls this every time."""
    found: dict[nn.Module, None] = {}
    waiting: list[nn.Module | None] = [model]
    while waiting:
        module = waiting.pop()
        if module is not None and module not in found:
            found[module] = None
            if children := module._modules:
                waiting += reversed(children.values())
    return list(found)


def components_of(model: Any) -> dict[str, nn.Module]:
    """Return a pipeline's modules by name. A lone module is the one component, named ""."""
    if isinstance(model, nn.Module):
        children = {name for name, _ in model.named_children() if name in COMPONENTS}
        is_holder = isinstance(model, nn.ModuleDict) or "transformer_2" in children
        # A pipeline can itself be a module; a language model with a `transformer` and a head is not one.
        if children and (is_holder or "Pipeline" in type(model).__name__):
            return dict(model.named_children())
        return {"": model}
    members = model if isinstance(model, Mapping) else getattr(model, "__dict__", {})
    modules = {name: member for name, member in members.items() if isinstance(member, nn.Module)}
    if not modules:
        raise TypeError(f"expected an nn.Module or a pipeline of them, got {type(model).__name__}")
    return modules


def chosen_components(model: Any, component: str | None) -> dict[str, nn.Module]:
    """Return the one component of that name if the model has it, and otherwise all of them."""
    components = components_of(model)
    return {component: components[component]} if component in components else components


def denoisers_of(pipeline: Any) -> dict[str, nn.Module]:
    """Return the components that are named as denoisers are, such as "transformer_2"; failing that, all of them."""
    components = components_of(pipeline)
    return {name: module for name, module in components.items() if name.startswith(DENOISERS)} or components
