"""Finding NaN and Inf."""

import torch
from torch import Tensor


def finite_rows(tensor: Tensor) -> Tensor:
    """Return whether each row is free of NaN and Inf, as [N] bools on the tensor's device."""
    if tensor.numel() == 0:
        return torch.ones(len(tensor), dtype=torch.bool, device=tensor.device)
    rows = tensor.reshape(len(tensor), -1)
    # The extremes show both NaN and Inf, and need no tensor of the same size.
    return rows.amin(1).isfinite() & rows.amax(1).isfinite()
