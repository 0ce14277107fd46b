"""One step of a plan: which of an adapter's tensors go where, and how they are cut to fit."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from lora.buffer.layout import DENSE
from lora.buffer.weights import Selection
from lora.hooks.hook import LoraHook
from lora.hooks.parameter import ParameterHook
from lora.kinds.kind import LayerKind
from lora.packing import Span

HookKey = tuple[nn.Module, type[LoraHook]]


class BindError(Exception):
    """The reason why one layer does not bind."""


class Destination(NamedTuple):
    """A name in the model that an adapter's layer leads to."""

    name: str
    rows: Span | None = None  # of lora_B, where the adapter's layer is fused and the model's is not
    outputs: int | None = None  # how many rows lora_B then has in all
    halves_swapped: bool = False
    rivals: tuple[str, ...] = ()  # all that a flattened name could mean, if it is ambiguous


class HeldExperts(NamedTuple):
    """This rank's part of a stack, under expert parallelism."""

    numbers: tuple[int, ...]
    total: int  # on all the ranks


class Binding(NamedTuple):
    """The plan for one `LoraWeights`: which of the adapter's tensors, cut how, applied where."""

    layer: int
    component: str
    path: str
    module: nn.Module
    scale: float
    kind: LayerKind | None = None  # None for a change to a parameter
    parameter: str = ""
    role: str = ""  # the dense one, where that is the change
    span: Span | None = None
    halves_swapped: bool = False
    rows: tuple[Span, ...] = ()
    columns: Span | None = None
    sharded: bool = False
    expert: int | None = None  # where it changes one matrix of a stack
    held: HeldExperts | None = None  # where the factors are for a whole stack, and the rank has part of it
    padding: int = 0  # the layer's last inputs, for which lora_A has no columns
    hook_class: type[LoraHook] = ParameterHook
    peft_layer: nn.Module | None = None  # around the module, where the hook goes on that

    @property
    def hook_key(self) -> HookKey:
        return self.module if self.peft_layer is None else self.peft_layer, self.hook_class

    @property
    def selection(self) -> Selection:
        return Selection(self.halves_swapped, self.rows, self.columns)


def cut(binding: Binding, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the binding's own part of a layer's tensors, by the name that `LoraWeights` gives each."""
    if binding.role:
        return {"whole" if binding.role == "whole" else "diff": binding.selection.of_rows(tensors[binding.role])}
    parts = {role: tensor for role, tensor in tensors.items() if role not in DENSE}
    if "left" in parts:
        return parts  # a Kronecker product can be cut only once it is made
    if "magnitude" in parts:
        parts["magnitude"] = parts["magnitude"].flatten()
    if binding.held:
        # A is expert-major and B is rank-major, as `ParameterHook` reads them.
        numbers, total = list(binding.held.numbers), binding.held.total
        parts["down"] = parts["down"].unflatten(0, (total, -1))[numbers].flatten(0, 1)
        parts["up"] = parts["up"].unflatten(1, (-1, total))[:, :, numbers].flatten(1)
    for role in parts.keys() - {"down"}:
        parts[role] = binding.selection.of_rows(parts[role])
    if binding.padding:
        parts["down"] = functional.pad(parts["down"], (0, binding.padding))
    parts["down"] = binding.selection.of_columns(parts["down"])
    if binding.columns and binding.columns.start:
        parts.pop("bias", None)  # the ranks' outputs are summed, so the first alone adds it
    if binding.kind is not None:
        dims = len(binding.kind.shape(binding.module))
        if dims != parts["down"].dim():  # a linear layer's factors on a 1 × 1 convolution, or the reverse
            kernel = (1,) * (dims - 2)
            for role in ("down", "up"):
                parts[role] = parts[role].reshape(*parts[role].shape[:2], *kernel)
    return parts
