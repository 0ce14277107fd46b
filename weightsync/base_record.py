"""What a checkpoint says of the base weights that its adapter was trained on: enough to know them in any dtype."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from weightsync.base_tensors import dtype_name

_VALUES = 16
_STRIDE = 2654435761  # a prime, so that the values come from all over a tensor of any shape
_NARROW = (torch.bfloat16, torch.float16)
_DTYPES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Sketch(NamedTuple):
    dtype: str
    shape: list[int]
    digest: str
    values: list[float]  # a few, from fixed places; none if it is quantised, or not floating point

    @classmethod
    def of(cls, tensor: torch.Tensor, digest: str) -> Self:
        values = []
        if tensor.is_floating_point() and tensor.numel() and not hasattr(tensor, "__tensor_flatten__"):
            places = [number * _STRIDE % tensor.numel() for number in range(_VALUES)]
            values = tensor.detach().reshape(-1)[places].cpu().double().tolist()
        return cls(dtype_name(tensor.dtype), list(tensor.shape), digest, values)

    def matches(self, other: "Sketch") -> bool:
        """To the bit if both have one precision, and otherwise as far as the coarser can tell."""
        if self.digest == other.digest:
            return True
        if self.shape != other.shape or not (self.values and other.values) or self._precision() == other._precision():
            return False
        formats = [torch.finfo(dtype) for dtype in (*_NARROW, getattr(torch, self.dtype), getattr(torch, other.dtype))]
        relative, absolute = max(one.eps for one in formats), max(one.tiny * one.eps for one in formats)
        pairs = zip(self.values, other.values, strict=True)
        return all(math.isclose(*pair, rel_tol=relative, abs_tol=absolute) for pair in pairs)

    def _precision(self) -> tuple[object, ...]:
        """A float32 tensor may have been loaded from a narrower file."""
        values = torch.tensor(self.values, dtype=torch.float64, device="cpu")
        return self.dtype, *(values.to(dtype).double().equal(values) for dtype in _NARROW)


@dataclass(frozen=True)
class BaseRecord:
    layout: str  # back ends, and numbers of ranks, fuse and cut the same weights in different ways
    weights: Mapping[str, Sketch]

    def encode(self) -> dict[str, Any]:
        """The keys, and the order of each weight's values, are the format."""
        weights = {name: [one.dtype, one.shape, one.digest, one.values] for name, one in self.weights.items()}
        return {"layout": self.layout, "weights": weights}

    @classmethod
    def decode(cls, row: Mapping[str, Any]) -> Self:
        weights = {
            name: Sketch(dtype=dtype, shape=shape, digest=digest, values=values)
            for name, (dtype, shape, digest, values) in dict(row["weights"]).items()
        }
        if unknown := {one.dtype for one in weights.values() if one.values} - _DTYPES:
            raise ValueError(f"its base has the unknown dtype {min(unknown)!r}")
        return cls(row["layout"], weights)

    def differences(self, other: "BaseRecord") -> list[str]:
        """The weights that differ. Across layouts, only those that have one name and shape in both can be compared."""
        ours, theirs = self.weights, other.weights
        names = sorted(ours.keys() | theirs.keys())
        shared = [name for name in names if name in ours and name in theirs and ours[name].shape == theirs[name].shape]
        alike = {name for name in shared if ours[name].matches(theirs[name])}
        compared = shared if shared and self.layout != other.layout else names
        return [name for name in compared if name not in alike]
