"""Finding NaN and Inf."""

import torch
from torch import Tensor


def finite_rows(tensor: Tensor) -> Tensor:
    """[N], bool, on the tensor's device. The extremes show both NaN and Inf, and need no tensor of the same size."""
    if tensor.numel() == 0:
        return torch.ones(len(tensor), dtype=torch.bool, device=tensor.device)
    rows = tensor.reshape(len(tensor), -1)
    return rows.amin(1).isfinite() & rows.amax(1).isfinite()
