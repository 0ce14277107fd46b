"""Rewards measured against the others of their group."""

from typing import Literal

import torch
from torch import Tensor

from lora.errors import quoted, warn_user
from rollout.sampling.finite import finite_rows

Spread = Literal["group", "batch", "none"]
_EPSILON = 1e-6


def group_relative(rewards: Tensor, labels: Tensor, std: Spread) -> Tensor:
    """Return each reward less the mean of those with its label, over the standard deviation that `std` names."""
    bad = (~finite_rows(rewards.double())).nonzero().flatten().tolist()
    if bad:
        raise ValueError(
            f"the samples {quoted(bad)} have a reward of NaN or Inf, which would spoil their groups' advantages; "
            "drop them first, or give them a reward"
        )
    if len(labels.unique()) == len(labels) > 1:
        warn_user(
            "every sample is alone in its group, so every advantage is 0. Give the request a group_size, rather than "
            "repeating its prompts, and compute advantages before you cut a rollout into minibatches"
        )
    centred, spread = _centred_and_spread(rewards.double(), labels)
    if std == "batch":
        _, spread = _centred_and_spread(rewards.double(), torch.zeros_like(labels))
    return (centred if std == "none" else centred / (spread + _EPSILON)).float()


def _centred_and_spread(values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each value less its group's mean, and that group's standard deviation, which is 0 for a lone value."""
    _, groups = labels.unique(return_inverse=True)

    def total(terms: Tensor) -> Tensor:
        return torch.zeros_like(terms).index_add_(0, groups, terms)[groups]

    sizes = total(torch.ones_like(values))
    centred = values - total(values) / sizes
    return centred, (total(centred.square()) / (sizes - 1).clamp(min=1)).sqrt()
