"""A request's inputs, made fit to leave the process.

A pickled tensor names its device, which the receiver may not have, and takes along all of the storage that it views.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def for_travel(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The same values, with each tensor detached, on the host and alone in its storage."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # with the original, so that its id stays its own

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            raise ValueError(
                f"a request cannot take a torch.Generator on {value.device} to another process; "
                "remove it from inputs, as noise comes from the request's seed, or pass `latents`"
            )
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in made:
            made[id(value)] = value, _compact(value)
        return made[id(value)][1]

    return {name: map_nested(convert, value) for name, value in inputs.items()}


def map_nested(convert: Callable[[Any], Any], value: Any) -> Any:
    """`convert` applied through lists, tuples and mappings, which keep their types where they can.

    Lists and dicts are always new ones.
    """
    if not isinstance(value, Mapping | list | tuple):
        return convert(value)
    before = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    after = {key: map_nested(convert, item) for key, item in before.items()}
    if not isinstance(value, dict | list) and all(after[key] is item for key, item in before.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(after.values())
    if not isinstance(value, MutableMapping | list):
        return after
    rebuilt = copy.copy(value)
    for key, item in after.items():
        rebuilt[key] = item
    return rebuilt


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Its dimensions keep their order in memory, on which a kernel's rounding can depend."""
    is_view = tensor.layout is torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.detach().to("cpu", copy=is_view)
