"""Cutting an adapter's tensors to what one binding needs. They stay views where they can."""

from collections.abc import Mapping

import torch
from torch.nn import functional

from lora.binding.binding import Binding
from lora.layout import DENSE


def cut(binding: Binding, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The binding's own part of a layer's tensors, by the name that `LoraWeights` gives each."""
    if binding.role:
        return {"whole" if binding.role == "whole" else "diff": binding.selection.of_rows(tensors[binding.role])}
    parts = {role: tensor for role, tensor in tensors.items() if role not in DENSE}
    if "left" in parts:
        return parts  # a Kronecker product can be cut only once it is made
    if "magnitude" in parts:
        parts["magnitude"] = parts["magnitude"].flatten()
    if binding.held:
        # A is expert-major and B is rank-major, as `ParameterHook` reads them.
        numbers, among = list(binding.held.numbers), binding.held.among
        parts["down"] = parts["down"].unflatten(0, (among, -1))[numbers].flatten(0, 1)
        parts["up"] = parts["up"].unflatten(1, (-1, among))[:, :, numbers].flatten(1)
    for role in parts.keys() - {"down"}:
        parts[role] = binding.selection.of_rows(parts[role])
    if binding.padding:
        parts["down"] = functional.pad(parts["down"], (0, binding.padding))
    parts["down"] = binding.selection.of_columns(parts["down"])
    if binding.columns and binding.columns.start:
        parts.pop("bias", None)  # the ranks' outputs are summed, so the first alone adds it
    if binding.kind is not None:
        dims = len(binding.kind.shape(binding.module))
        if dims != parts["down"].dim():  # a linear layer's factors on a 1 × 1 convolution, or the reverse
            kernel = (1,) * (dims - 2)
            for role in ("down", "up"):
                parts[role] = parts[role].reshape(*parts[role].shape[:2], *kernel)
    return parts
