"""What a live PEFT model has beside its LoRA: retrained copies of modules, other kinds of adapter, and merged ones."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from lora.errors import AdapterError, listing
from lora.names import unwrapped

_packed: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def idle_versions(module: nn.Module) -> list[str]:
    """If it is a `modules_to_save` wrapper, the paths in it of the original and the copies that a call does not use."""
    if not _has_copies(module):
        return []
    active = _active_name(module)
    idle = [f"modules_to_save.{name}" for name in _copies_in(module) if name != active]
    return idle if active is None else [*idle, "original_module"]


def active_copies(model: nn.Module) -> list[nn.Module]:
    """The `modules_to_save` that a forward pass uses."""
    wrappers = filter(_has_copies, model.modules())
    return [_copies_in(wrapper)[name] for wrapper in wrappers if (name := _active_name(wrapper)) is not None]


def note_packed(copies: Iterable[nn.Module]) -> None:
    """These travel as weights, so an adapter may leave them out."""
    _packed.update(copies)


def refuse_unpacked(model: nn.Module, adapter_name: str) -> None:
    left = []
    for path, module in model.named_modules():
        copy = _copies_in(module).get(adapter_name) if _has_copies(module) else None
        if copy is not None and copy not in _packed and any(True for _ in (*copy.parameters(), *copy.buffers())):
            left.append(unwrapped(path))
    if left:
        raise AdapterError(
            f"the adapter {adapter_name!r} has modules_to_save, which a LoRA cannot carry:{listing(left)}\n"
            "While it is active, give the model to weightsync.pack_weights or publish_weights first, and push that "
            "with update_weights. Then from_peft takes the rest"
        )


def adapters_modules(model: nn.Module) -> set[nn.Module]:
    """Those that hold adapters' own tensors, of any kind."""
    found: set[nn.Module] = set()
    for layer in _tuner_layers(model):
        found |= set(layer.modules()) - set(layer.get_base_layer().modules())
    return found


def merged_modules(model: nn.Module) -> set[nn.Module]:
    """Those whose weights have an adapter added in."""
    return {module for layer in _tuner_layers(model) if layer.merged for module in layer.get_base_layer().modules()}


def _tuner_layers(model: nn.Module) -> Iterator[Any]:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return (module for module in model.modules() if tuners and isinstance(module, tuners.BaseTunerLayer))


def _has_copies(module: nn.Module) -> bool:
    return "modules_to_save" in module._modules and "original_module" in module._modules


def _copies_in(wrapper: Any) -> dict[str, nn.Module]:
    return wrapper.modules_to_save._modules


def _active_name(wrapper: Any) -> str | None:
    names = [] if wrapper.disable_adapters else wrapper.active_adapters
    return names[0] if names and names[0] in _copies_in(wrapper) else None
