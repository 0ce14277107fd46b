"""What the package needs to know about one kind of layer."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class LayerKind(ABC):
    """Subclass with `matches` and `shape`. The defaults suit a layer that is linear in its input's last dimension."""

    #: True keeps the buffers on the execution device. False keeps them wherever the layer's own weights are.
    manages_placement = False

    @abstractmethod
    def matches(self, module: nn.Module) -> bool:
        """Whether `module` is a layer of this kind. It may be asked about any module of a model."""

    @abstractmethod
    def shape(self, module: Any) -> tuple[int, ...]:
        """The shape of a matching module's weight: (outputs, inputs), and then any kernel dimensions."""

    def delta(
        self, module: Any, x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """B(A(x)) as a new tensor, before scaling. `down` is A, `up` is B, and `bias` is B's, if it has one."""
        return functional.linear(functional.linear(foldable(x), down), up, bias)


def foldable(x: torch.Tensor) -> torch.Tensor:
    """`x` in strides that `linear` folds into a matrix, as it does any input if its weight requires grad.

    PEFT's trained factors do. For others, a strided input would get a batched kernel that rounds differently. It keeps
    its shape, so that a batch-invariant pass can tell its samples apart.
    """
    return x.reshape(-1, x.shape[-1]).view(x.shape) if x.dim() > 2 else x
