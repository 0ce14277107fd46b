"""Users' own values for each sample of a rollout, such as rewards: taking them in, picking rows and joining them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora.errors import quoted
from weightsync.base import dtype_name

Column = Tensor | list[str]

# Those that torch can index and join, and that safetensors can store.
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


@torch.inference_mode(False)  # a reward is often computed in that mode, whose tensors a loss cannot use
def as_column(name: str, values: Any, size: int) -> Column:
    """Return a copy of `values`, on the host, as the column of a rollout of `size` samples."""
    wanted = f"the column {quoted(name)} must have one entry for each of the rollout's {size} samples"
    is_list = isinstance(values, list | tuple | range)
    if not is_list and getattr(values, "ndim", 0) == 0:
        raise ValueError(f"{wanted}, in a tensor, an array or a list, not be {quoted(values)}")
    if len(values) != size:
        raise ValueError(f"{wanted}, but has {len(values)}")
    if size and not isinstance(values, Tensor) and all(isinstance(value, str) for value in values):
        return [str(value) for value in values]
    try:
        tensor = _as_tensor(values)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"the column {quoted(name)} must hold only strings, or only numbers in entries of one shape: {error}"
        ) from None
    if tensor.dtype not in _DTYPES:
        dtypes = ", ".join(map(dtype_name, _DTYPES))
        raise ValueError(f"the column {quoted(name)} is {dtype_name(tensor.dtype)}; convert it to one of {dtypes}")
    return tensor


def picked(columns: Mapping[str, Column], rows: list[int]) -> dict[str, Column]:
    """Return copies of those rows of each column."""
    return {
        name: column[rows] if isinstance(column, Tensor) else [column[row] for row in rows]
        for name, column in columns.items()
    }


def joined(parts: Sequence[Mapping[str, Column]]) -> dict[str, Column]:
    """Join the columns of several rollouts, each of which must have the same ones."""
    for number, part in enumerate(parts):
        if part.keys() != parts[0].keys():
            raise ValueError(
                f"rollouts with different columns do not concatenate: the first has {quoted(list(parts[0]))}, and "
                f"number {number} has {quoted(list(part))}; add the missing ones with with_columns"
            )
    return {name: _joined(name, [part[name] for part in parts]) for name in parts[0]}


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if not isinstance(values, list | tuple | range):
        return torch.from_numpy(np.array(values, order="C"))
    if any(isinstance(value, Tensor | np.ndarray) for value in values):
        return torch.stack([_as_tensor(value) for value in values])
    return torch.tensor(values, device="cpu")


def _joined(name: str, parts: list[Column]) -> Column:
    parts = [part for part in parts if len(part)] or parts[:1]  # an empty list has no kind
    kinds = list(dict.fromkeys(map(_kind, parts)))
    if len(kinds) > 1:
        raise ValueError(f"the column {quoted(name)} does not concatenate, as it has {' and '.join(kinds[:8])}")
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if not tensors:
        return [text for part in parts for text in part]
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    for tensor in tensors:
        if not tensor.is_floating_point() and not tensor.to(dtype).to(tensor.dtype).equal(tensor):
            raise ValueError(
                f"the column {quoted(name)} does not concatenate, as {dtype_name(dtype)} would round its "
                f"{dtype_name(tensor.dtype)} values; give it one dtype"
            )
    return torch.cat([tensor.to(dtype) for tensor in tensors])


def _kind(column: Column) -> str:
    return f"entries of the shape {list(column.shape[1:])}" if isinstance(column, Tensor) else "strings"
