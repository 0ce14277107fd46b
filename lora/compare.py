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
    """The first layer at which two models disagree, as returned by `first_difference`.

    Attributes:
        layer: The layer's name, or `""` if only the models' final outputs differ.
        largest: The largest absolute difference between the two outputs. It is infinite if their shapes differ, or if
            only one of them has a NaN at some position.
    """

    layer: str
    largest: float

    def __str__(self) -> str:
        return f"the outputs first differ at {self.layer or 'the end of the model'}, by up to {self.largest:.3g}"


@brief_errors
def first_difference(
    trainer: nn.Module, engine: nn.Module, /, *args: Any, atol: float = 0.0, **kwargs: Any
) -> Difference | None:
    """Run two models on the same input, and return the first layer whose outputs differ.

    Use it to find out why a trainer and an engine disagree. Layers are matched by name, ignoring wrappers such as
    PEFT's and DDP's, and a layer that only one model has is skipped. Each model runs once, without gradients or
    compilation. Every layer's output is copied to the host, so use a small input.

    Args:
        trainer: The first model. Layers are compared in the order in which they finish in this model.
        engine: The second model, such as a pipeline's `transformer`. It is a module, not a `rollout.Engine`.
        *args: The positional arguments for both models. Tensors are moved to each model's device.
        atol: The largest absolute difference that still counts as agreement.
        **kwargs: The keyword arguments for both models. Tensors are moved to each model's device.

    Returns:
        The first difference, or `None` if the models agree.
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
