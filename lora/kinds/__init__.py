"""The kinds of layer that take LoRA. A new kind is one class and one call to `register_kind`."""

import sys

from torch import nn

from lora.errors import brief_errors, quoted
from lora.kinds.dense import Convolution, Linear
from lora.kinds.kind import LayerKind

_kinds: list[LayerKind] = [Linear(), Convolution()]


@brief_errors
def register_kind(kind: LayerKind) -> None:
    """Let every `Manager` in this process apply adapters to another kind of layer.

    Call it before you add an adapter for such layers. If several kinds match a module, the kind that was registered
    last is used, so you can also override a built-in kind.

    Args:
        kind: An instance of your `LayerKind` subclass.
    """
    if not isinstance(kind, LayerKind):
        raise TypeError(f"expected an instance of a LayerKind subclass, got {quoted(kind)}")
    _kinds.insert(0, kind)


def known_kinds() -> list[LayerKind]:
    """Return the registered kinds, and vLLM's if its layers have been imported."""
    if "vllm.model_executor.layers.linear" not in sys.modules:  # then no model has its layers
        return list(_kinds)
    from lora.kinds.vllm_linear import VllmLinear

    return [*_kinds, VllmLinear()]


def kind_of(module: nn.Module, kinds: list[LayerKind]) -> LayerKind | None:
    """Return the first of `kinds` that matches the module, or None."""
    return next((kind for kind in kinds if kind.matches(module)), None)
