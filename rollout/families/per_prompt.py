"""Inputs that are given once for all of a request's prompts, or once for each."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image
from torch import Tensor

from rollout.request import Request


def of_group(value: Any, group: int) -> Any:
    """One prompt's entry, of a value that is given either for each prompt or once for all."""
    if value is None or isinstance(value, str):
        return value
    return value[group if len(value) > 1 else 0]


def images(request: Request, name: str = "image", *, several: bool = False) -> list[list[Image]]:
    """See `TextFamily.images`."""
    given: Any = (request.inputs or {}).get(name)
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not several:
        found = [[one] for one in listed]
    elif listed and all(isinstance(one, list | tuple) for one in listed):
        found = [list(one) for one in listed]
    else:
        found = [listed]
    if not all(own and all(isinstance(one, Image) for one in own) for own in found):
        each = "a list for all the prompts, or a list of lists" if several else "one for all the prompts, or a list"
        raise ValueError(f"this model needs PIL images under inputs[{name!r}]: {each} with one for each")
    check_count(name, found, request.groups)
    return [of_group(found, group) for group in range(request.groups)]


def check_texts(name: str, value: Any, groups: int) -> None:
    if isinstance(value, str):
        return
    if not isinstance(value, Sequence) or not all(isinstance(text, str) for text in value):
        raise ValueError(f"{name} must be a string or a list of them, not {value!r}")
    check_count(name, value, groups)


def check_embeddings(name: str, value: Any, groups: int) -> None:
    dims = 2 if "pooled" in name or "mask" in name else 3
    if not isinstance(value, Tensor) or value.dim() != dims:
        raise ValueError(f"{name} must be a tensor of {dims} dimensions, the first for the prompts")
    check_count(name, value, groups)


def check_count(name: str, value: Any, groups: int) -> None:
    if len(value) not in (1, groups):
        raise ValueError(f"{name} has {len(value)} entries for {groups} prompts")
