"""The tensors that a hook computes with."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from lora.packing import Span


@dataclass
class LoraWeights:
    """One adapter layer's contribution to one module."""

    device: torch.device
    scale: float
    gain: torch.Tensor  # scale times the active scale, for compiled code, which would recompile on a new Python number
    down: Any = None
    up: Any = None
    bias: Any = None
    magnitude: Any = None
    diff: Any = None
    span: Span | None = None
    parameter: str = ""
    expert: int | None = None

    def to(self, device: torch.device) -> "LoraWeights":
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, device=device, **moved)
