"""Which layers of an adapter hold nothing."""

import functools

import torch

from lora.adapter import Adapter, buffer_in, layout_in


class Zeros:
    """It reads nothing until it is asked."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def whole(self, number: int) -> bool:
        """Whether every tensor of that layer is zero. A new weight of zeros is a change."""
        parts = self._layers[number]
        return "whole" not in parts and not any(tensor.any() for tensor in parts.values())

    def untrained(self, number: int) -> bool:
        """Whether it has a B, and that is zero."""
        return "up" in self._layers[number] and not self._layers[number]["up"].any()

    @functools.cached_property
    def _layers(self) -> list[dict[str, torch.Tensor]]:
        return layout_in(self._adapter).views(buffer_in(self._adapter))
