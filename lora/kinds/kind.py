"""What the package needs to know about a kind of layer: the public `LayerKind`, and the internal `Traits`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.nn import functional

from lora.buffer.weights import LoraWeights
from lora.packing import Span


class LayerKind(ABC):
    """The base class for adding LoRA support to a new kind of layer.

    Linear layers and 1-D to 3-D convolutions are already supported, including DoRA and `lora_B.bias`. So are vLLM's
    layers, and mixture-of-experts layers whose experts are modules or PEFT's `target_parameters`.

    For any other layer, write a subclass that implements `matches` and `shape`, and pass an instance to
    `register_kind`. Also override `delta` unless the layer is linear in the last dimension of its input.
    """

    manages_placement = False
    """Whether an adapter's tensors stay on the device where the model computes, even if the layer is offloaded.

    By default they are kept wherever the layer's own weights are.
    """

    @abstractmethod
    def matches(self, module: nn.Module) -> bool:
        """Return whether a module is a layer of this kind.

        Args:
            module: Any module of the model, so do not assume its type.
        """

    @abstractmethod
    def shape(self, module: Any) -> tuple[int, ...]:
        """Return the shape of a layer's weight: `(outputs, inputs)`, followed by any kernel dimensions.

        Args:
            module: A module for which `matches` returned `True`.
        """

    def delta(
        self, module: Any, x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the LoRA's output `B(A(x))` before scaling. The default applies two linear maps.

        Return a new tensor, because the caller scales it in place.

        Args:
            module: The layer that is being called.
            x: The layer's input.
            down: The LoRA's A matrix.
            up: The LoRA's B matrix.
            bias: The bias of B, or `None` if it has none.
        """
        return functional.linear(functional.linear(foldable(x), down), up, bias)


def foldable(x: torch.Tensor) -> torch.Tensor:
    """Return `x` in strides that `linear` folds into a matrix, as it does any input if its weight requires grad.

    PEFT's trained factors do. For others, a strided input would get a batched kernel that rounds differently. It keeps
    its shape, so that a batch-invariant pass can tell its samples apart.
    """
    return x.reshape(-1, x.shape[-1]).view(x.shape) if x.dim() > 2 else x


class Shard(NamedTuple):
    """One logical weight of which a layer holds all or part."""

    name: str  # relative to the layer's parent
    shape: tuple[int, ...]  # of the whole logical weight
    span: Span | None = None  # its place in the layer's output, unless it fills it
    rows: Span | None = None  # this rank's outputs, under tensor parallelism
    columns: Span | None = None  # this rank's inputs


class OutputHook(Protocol):
    """What adds LoRA to a layer's output: `after` is a forward hook, and `adapt` is for when there are `loras`."""

    loras: tuple[LoraWeights, ...]
    was_called: bool  # set it before the layer runs, so that the layer's own read of its weight is left alone

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any: ...

    def adapt(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor: ...

    def wrap_forward(self) -> Callable[[], None]: ...


class Traits:
    """What binding and hooks know of a kind beyond `LayerKind`. The defaults suit a linear layer."""

    features_last = True
    supports_dora = False

    def __init__(self, kind: LayerKind) -> None:
        self.kind = kind

    def up_shape(self, module: Any, outputs: int, rank: int) -> tuple[int, ...]:
        """Return the shape that lora_B must have."""
        kernel = self.kind.shape(module)[2:]
        return (outputs, rank) + (1,) * len(kernel)

    def shards(self, module: Any, name: str, declared: dict[str, list[str]]) -> list[Shard]:
        """Return the logical weights in the layer `name`. `declared` has the members of the model's fused layers."""
        return [Shard(name, tuple(self.kind.shape(module)))]

    def dora_norms(
        self, module: Any, x: torch.Tensor, weight: torch.Tensor, lora: LoraWeights, scale: float | torch.Tensor
    ) -> torch.Tensor:
        """Return the row norms of the adapted weight, if `supports_dora`."""
        raise NotImplementedError

    def weight_names(self, module: nn.Module) -> tuple[str, ...]:
        """Return the parameters that stand for the weight. A kind of the user's own may call it anything."""
        matrices = (name for name, value in module._parameters.items() if value is not None and value.dim() > 1)
        return ("weight", *matrices) if type(self) is Traits else ("weight",)

    def takes_dense(self, module: Any) -> bool:
        """Return whether the layer is known to be `product` with a weight of its `shape`, plus a bias."""
        return False

    def product(self, module: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return what the layer would give with this weight and no bias, if it `takes_dense`."""
        return functional.linear(x, weight.flatten(1))

    def intercept(self, module: Any, hook: OutputHook) -> Callable[[], None]:
        """Have the hook see every forward pass; return how to stop."""
        if inner := vars(module).get("_omni_original_forward"):  # vLLM-Omni's wrapper can gather the ranks' outputs
            module._omni_original_forward = functools.partial(_adapted_call, inner, module, hook)
            return lambda: setattr(module, "_omni_original_forward", inner)
        if "forward" not in vars(module):  # as under PEFT, a call of `forward` itself then has the adapters too
            return hook.wrap_forward()
        # accelerate and diffusers would drop a wrapper of ours when they take off their own.
        return module.register_forward_hook(hook.after, with_kwargs=True, prepend=True).remove


def _adapted_call(forward: Any, module: Any, hook: OutputHook, *args: Any, **kwargs: Any) -> Any:
    hook.was_called = True
    return hook.after(module, args, kwargs, forward(*args, **kwargs))


@functools.singledispatch
def traits_of(kind: LayerKind) -> Traits:
    """Return a kind's traits.

    A built-in kind gives itself and its subclasses other traits with `traits_of.register`.
    """
    return Traits(kind)
