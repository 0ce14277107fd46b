"""An adapter that gives the input layer a second image's channels, as Flux's Control LoRAs do."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from lora.hooks.hook import ForwardContext, HookSite
from lora.hooks.layer import LayerHook
from lora.weights import LoraWeights

WIDENING = 2


class WideInputHook(LayerHook):
    """The layer sees its own channels, and the adapter all. Pipelines read how many to send from the config."""

    def __init__(self, place: HookSite, context: ForwardContext) -> None:
        super().__init__(place, context)
        self._root = cast(Any, place.root)
        self._channels: int = self._root.config.in_channels
        self._inputs = self.kind.shape(self.module)[1]
        self._wide: list[torch.Tensor] = []

    def intercept(self) -> list[Callable[[], None]]:
        return [*super().intercept(), self.called.register_forward_pre_hook(self._narrow).remove]

    def use(self, loras: tuple[LoraWeights, ...]) -> None:
        self._root.register_to_config(in_channels=self._channels * (WIDENING if loras else 1))
        super().use(loras)

    def adapt(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return super().adapt(self._wide.pop(), output)

    def cannot_merge(self) -> str:
        return "the adapter has more inputs than the weight"

    def _narrow(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[torch.Tensor] | None:
        if not self.loras:
            return None
        self._wide = [args[0]]
        return (args[0][..., : self._inputs],)
