"""Finding the first layer at which the outputs of two models differ."""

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
    """Run two models on one input, and return the first layer that they share whose outputs differ by over `atol`.

    `trainer` and `engine` are each called without gradients, on `args` and `kwargs` moved to that model's device.
    Returns None if they agree.
    """
    trainer_layers, engine_layers = _layers(trainer), _layers(engine)
    shared = trainer_layers.keys() & engine_layers.keys()
    engine_outputs = defaultdict(list)
    for name, tensors in _trace(engine, {name: engine_layers[name] for name in shared}, args, kwargs):
        engine_outputs[name].append(tensors)
    for name, tensors in _trace(trainer, {name: trainer_layers[name] for name in shared}, args, kwargs):
        counterparts = engine_outputs[name].pop(0) if engine_outputs[name] else []
        for tensor, counterpart in zip(tensors, counterparts, strict=False):
            largest = _gap(tensor, counterpart)
            if largest > atol:
                return Difference(name, largest)
    return None


def largest_gap(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return the largest absolute difference, left on the device. It is infinite where only one side has a NaN."""
    same = (one == other) | (one.isnan() & other.isnan())
    return (one - other).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max()


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = {unwrapped(path).removesuffix("base_model"): module for path, module in model.named_modules()}
    layers[""] = model
    return layers


def _trace(
    model: nn.Module, layers: Mapping[str, nn.Module], args: Any, kwargs: Any
) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """Run the model, and return each layer's output tensors on the host, in the order of the calls."""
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
