"""Finding where two models that should agree first part ways."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lora.errors import brief_errors
from lora.names import unwrapped
from lora.placement import execution_device


@dataclass(frozen=True)
class Difference:
    """What `first_difference` found: the layer's name, and the largest gap between its two outputs."""

    layer: str  # "" for the model's own output
    largest: float  # absolute; infinite where shapes differ or only one side has a NaN

    def __str__(self) -> str:
        return f"the outputs first differ at {self.layer or 'the end of the model'}, by up to {self.largest:.3g}"


@brief_errors
def first_difference(
    trainer: nn.Module, engine: nn.Module, /, *args: Any, atol: float = 0.0, **kwargs: Any
) -> Difference | None:
    """Run both models on one input, and name the first layer that they share whose outputs differ by over `atol`.

    Each is called with `args` and `kwargs`, moved to its device, and without gradients. Returns None if they agree.
    """
    ours, theirs = _layers(trainer), _layers(engine)
    shared = ours.keys() & theirs.keys()
    others = defaultdict(list)
    for name, tensors in _trace(engine, {name: theirs[name] for name in shared}, args, kwargs):
        others[name].append(tensors)
    for name, tensors in _trace(trainer, {name: ours[name] for name in shared}, args, kwargs):
        counterparts = others[name].pop(0) if others[name] else []
        for one, other in zip(tensors, counterparts, strict=False):
            largest = _gap(one, other)
            if largest > atol:
                return Difference(name, largest)
    return None


def largest_gap(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The largest absolute difference, left on the device. It is infinite where only one side has a NaN."""
    same = (one == other) | (one.isnan() & other.isnan())
    return (one - other).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max()


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = {unwrapped(path).removesuffix("base_model"): module for path, module in model.named_modules()}
    layers[""] = model
    return layers


def _trace(
    model: nn.Module, layers: Mapping[str, nn.Module], args: Any, kwargs: Any
) -> Iterator[tuple[str, list[torch.Tensor]]]:
    outputs = []

    def record(name: str, output: Any) -> None:
        leaves = tree_leaves(list(output.values()) if isinstance(output, Mapping) else output)
        outputs.append((name, [leaf.to("cpu", copy=True) for leaf in leaves if isinstance(leaf, torch.Tensor)]))

    device = execution_device(model) or torch.device("cpu")
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    with ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for name, layer in layers.items():
            if name:
                handle = layer.register_forward_hook(lambda _, __, out, name=name: record(name, out))
                stack.callback(handle.remove)
        record("", model(*args, **kwargs))
    return iter(outputs)


def _gap(one: torch.Tensor, other: torch.Tensor) -> float:
    if one.shape != other.shape:
        return float("inf")
    if torch.equal(one, other):
        return 0.0
    wide = torch.complex128 if one.is_complex() else torch.float64
    return largest_gap(one.to(wide), other.to(wide)).item()
