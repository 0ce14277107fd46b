"""Inputs that are given once for all of a request's prompts, or once for each."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def of_group(value: Any, group: int) -> Any:
    """One prompt's entry, of a value that is given either for each prompt or once for all."""
    if value is None or isinstance(value, str):
        return value
    return value[group if len(value) > 1 else 0]


def check_texts(name: str, value: Any, groups: int) -> None:
    if isinstance(value, str):
        return
    if not isinstance(value, Sequence) or not all(isinstance(text, str) for text in value):
        raise ValueError(f"{name} must be a string or a list of them, not {value!r}")
    check_count(name, value, groups)


def check_embeddings(name: str, value: Any, groups: int, width: int | None) -> None:
    dims = 2 if "pooled" in name or "mask" in name else 3
    if not isinstance(value, Tensor) or value.dim() != dims:
        raise ValueError(f"{name} must be a tensor of {dims} dimensions, the first for the prompts")
    if width not in (None, value.shape[-1]):
        raise ValueError(f"{name} must be {width} wide for this model, not {value.shape[-1]}")
    check_count(name, value, groups)


def check_count(name: str, value: Any, groups: int) -> None:
    if len(value) not in (1, groups):
        raise ValueError(f"{name} has {len(value)} entries for {groups} prompts")
