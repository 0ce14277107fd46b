"""One step of a plan: which of an adapter's tensors go where."""

from typing import NamedTuple

from torch import nn

from lora.hooks.hook import LoraHook
from lora.hooks.parameter import ParameterHook
from lora.kinds.kind import LayerKind
from lora.packing import Span
from lora.weights import Selection

HookKey = tuple[nn.Module, type[LoraHook]]


class BindError(Exception):
    """Why one layer does not bind."""


class Destination(NamedTuple):
    name: str
    rows: Span | None = None  # of lora_B, where the adapter's layer is fused and the model's is not
    outputs: int | None = None  # how many rows lora_B then has in all
    halves_swapped: bool = False
    rivals: tuple[str, ...] = ()


class HeldExperts(NamedTuple):
    """This rank's part of a stack, under expert parallelism."""

    numbers: tuple[int, ...]
    among: int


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
