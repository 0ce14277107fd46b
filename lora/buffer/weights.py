"""The tensors that a hook computes with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lora.packing import Span

_VALUES = ("down", "up", "bias", "magnitude", "left", "right", "diff", "whole")


@dataclass
class Strength:
    """The scale at which an adapter is active. All its `LoraWeights` share one."""

    value: float = 1.0


class Selection(NamedTuple):
    """The part of an adapter's layer that goes to one module."""

    halves_swapped: bool = False
    rows: tuple[Span, ...] = ()
    columns: Span | None = None

    def of_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.halves_swapped:
            tensor = tensor.roll(len(tensor) // 2, 0)
        for span in self.rows:
            tensor = span.rows(tensor)
        return tensor

    def of_columns(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.columns.of(tensor, 1) if self.columns else tensor


@dataclass
class LoraWeights:
    """One adapter layer's contribution to one module: factors, a Kronecker pair, a difference or a new value."""

    device: torch.device
    dtype: torch.dtype
    scale: float
    strength: Strength
    gain: torch.Tensor  # scale times strength, for compiled code, which would recompile on a new Python number
    down: Any = None
    up: Any = None
    bias: Any = None
    magnitude: Any = None
    left: Any = None
    right: Any = None
    diff: Any = None
    whole: Any = None
    selection: Selection = Selection()  # noqa: RUF009  Of the Kronecker product; the other tensors come ready cut.
    follows: bool = False  # it computes in the module's dtype, rather than in its own
    span: Span | None = None
    parameter: str = ""
    expert: int | None = None

    @property
    def multiplier(self) -> Any:
        """The layer's scale times the adapter's strength: a tensor under compilation, and otherwise a float."""
        return self.gain if torch.compiler.is_compiling() else self.scale * self.strength.value

    def change(self) -> torch.Tensor:
        """Return what this adds to the weight, before scaling. It may need reshaping to the kernel's dimensions."""
        if self.diff is not None:
            return self.diff
        if self.left is None:
            return self.up.flatten(1) @ self.down.flatten(1)
        left = self.left.view(*self.left.shape, *(1,) * (self.right.dim() - 2))
        return self.selection.of_columns(self.selection.of_rows(torch.kron(left, self.right)))

    def to(self, device: torch.device) -> "LoraWeights":
        if device == self.device:
            return self
        return self._mapped(lambda tensor: tensor.to(device), device=device, gain=self.gain.to(device))

    def following(self, dtype: torch.dtype) -> "LoraWeights":
        """Return these weights as they compute on a module of this dtype."""
        return self.cast(dtype) if self.follows else self

    def cast(self, dtype: torch.dtype) -> "LoraWeights":
        """Return these weights in that dtype."""
        return self if dtype == self.dtype else self._mapped(lambda tensor: tensor.to(dtype), dtype=dtype)

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor], **fields: Any) -> "LoraWeights":
        for name in _VALUES:
            if (tensor := getattr(self, name)) is not None:
                fields[name] = function(tensor)
        return replace(self, **fields)
