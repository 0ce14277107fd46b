"""How several logical layers share one fused layer's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lora.errors import brief_errors


@brief_errors
@dataclass(frozen=True)
class Packing:
    """A fused layer's name, `fused`, and the names that its `members` have beside it in an unfused model.

    `sizes` are the members' output sizes; leave them out only where the members exist as modules. With `groups=n` the
    rows are interleaved: the first n-th of every member, then the second, as in a QKV laid out head by head.
    """

    fused: str
    members: Sequence[str]
    sizes: Sequence[int] | None = None
    groups: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.members, str) or not self.members:
            raise ValueError(f"the packing of {self.fused} needs a list of member names")
        if self.sizes is not None and len(self.sizes) != len(self.members):
            raise ValueError(f"the packing of {self.fused} has {len(self.members)} members but {len(self.sizes)} sizes")
        if self.groups < 1 or any(size < 1 or size % self.groups for size in self.sizes or ()):
            raise ValueError(f"the sizes of {self.fused}, {self.sizes}, must be multiples of groups={self.groups}")


# What `fuse_qkv_projections()` makes.
DIFFUSERS = (
    Packing("to_qkv", ("to_q", "to_k", "to_v")),
    Packing("to_kv", ("to_k", "to_v")),
    Packing("to_added_qkv", ("add_q_proj", "add_k_proj", "add_v_proj")),
    Packing("to_added_kv", ("add_k_proj", "add_v_proj")),
)


class Span(NamedTuple):
    """One member's place along a fused axis: `size` entries from `start`, in each of `groups` equal stretches."""

    start: int
    size: int
    groups: int = 1

    def of(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Return a view of the member. `dim` is not negative, and becomes two dimensions if there are groups."""
        if self.groups == 1:
            return tensor.narrow(dim, self.start, self.size)
        return tensor.unflatten(dim, (self.groups, -1)).narrow(dim + 1, self.start, self.size)

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the member's rows, with any groups joined."""
        return self.of(tensor, 0).reshape(-1, *tensor.shape[1:])


def spans(sizes: Sequence[int], groups: int = 1) -> Iterator[Span]:
    """Yield the span of each member of a fused axis, given their sizes."""
    start = 0
    for size in sizes:
        yield Span(start, size // groups, groups)
        start += size // groups
