"""What the package needs to know about one kind of layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from lora.packing import Span


class Shard(NamedTuple):
    """One logical weight of which a layer holds all or part."""

    name: str  # relative to the layer's parent
    shape: tuple[int, ...]  # of the whole logical weight
    span: Span | None = None  # its place in the layer's output, unless it fills it
    rows: Span | None = None  # this rank's outputs, under tensor parallelism
    columns: Span | None = None  # this rank's inputs


class LayerKind(ABC):
    """Subclass with `matches` and `shape`. The defaults suit a layer that is linear in its input's last dimension."""

    #: True keeps the buffers on the execution device. False keeps them wherever the layer's own weights are.
    manages_placement = False

    @abstractmethod
    def matches(self, module: nn.Module) -> bool: ...

    @abstractmethod
    def shape(self, module: Any) -> tuple[int, ...]:
        """(outputs, inputs), and then any kernel dimensions."""

    def delta(
        self, module: Any, x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """B(A(x)) as a new tensor, before scaling."""
        # PEFT's factors require grad, which makes `linear` fold any input into a matrix. Ours do not, and a strided
        # input would get a batched kernel that rounds differently.
        # It keeps its shape, so that a batch-invariant pass can tell its samples apart.
        if x.dim() > 2:
            x = x.reshape(-1, x.shape[-1]).view(x.shape)
        return functional.linear(functional.linear(x, down), up, bias)

    # The rest serves the package's own kinds, and is not public.

    _features_last = True

    def _up_shape(self, module: Any, outputs: int, rank: int) -> tuple[int, ...]:
        return (outputs, rank, *(1 for _ in self.shape(module)[2:]))

    def _shards(self, module: Any, name: str, declared: dict[str, list[str]]) -> list[Shard]:
        return [Shard(name, tuple(self.shape(module)))]

    def _dora(self, module: Any, x: torch.Tensor, weight: torch.Tensor, lora: Any, scale: Any) -> torch.Tensor:
        """The row norms of the adapted weight."""
        raise NotImplementedError

    def _intercept(self, module: Any, hook: Any) -> Callable[[], None]:
        """Have `hook.adapt(x, output)` called on every forward pass; return how to stop."""
        # A hook runs outside accelerate's and diffusers' wrappers of `forward`, whichever came first.
        return module.register_forward_hook(hook.after, with_kwargs=True, prepend=True).remove
