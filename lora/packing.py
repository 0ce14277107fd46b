"""How several logical layers share one fused layer's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lora.errors import brief_errors


@brief_errors
@dataclass(frozen=True)
class Packing:
    """A description of a fused layer, such as a QKV projection, and of the separate layers that it replaces.

    With it, an adapter for the separate layers can be applied to a model with the fused layer, and the reverse. Pass it
    in `Manager(packing=...)`, or list it in a `lora_packing` attribute on the fused layer's parent. Layers made by
    diffusers' `fuse_qkv_projections()` need no `Packing`, whether you fuse before or after `Manager.add`.

    ```python
    import torch
    import lora

    attention = torch.nn.ModuleDict({"qkv": torch.nn.Linear(8, 16)})
    attention.lora_packing = [lora.Packing("qkv", ["q", "k", "v"], sizes=[8, 4, 4])]
    tensors = {"v.lora_A.weight": torch.ones(2, 8), "v.lora_B.weight": torch.ones(4, 2)}
    adapter = lora.Adapter.from_state_dict(tensors)
    assert lora.Manager(attention).plan(adapter) == {"v": ["qkv"]}
    ```

    Args:
        fused: The fused layer's name within its parent module.
        members: The separate layers' names within the same parent, in the order of their rows in the fused layer.
        sizes: The output size of each member. You may leave it out only if the members exist as modules in the model.
        groups: The number of groups in which the members' rows are interleaved. With 1, each member's rows are
            contiguous. With `n`, the fused layer holds the first `n`-th of every member, then the second, and so on, as
            in a QKV projection that is laid out head by head. Every size must be a multiple of `groups`.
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
