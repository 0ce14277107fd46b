"""One vLLM-Omni worker's pipeline, with our adapters and our sleep."""

from typing import Any

import torch

from lora.names import denoisers_of
from rollout import base_weights
from rollout.backends.managed import POLICY, ManagedModel
from sleepwake import Sleeper
from weightsync import Receipt


class Rank(ManagedModel):
    def __init__(
        self, runner: Any, device: torch.device, sleep_dir: str | None = None, fused_lora: bool = False
    ) -> None:
        super().__init__(runner.pipeline, device, Sleeper(runner.pipeline, directory=sleep_dir), fused_lora)
        self._runner = runner
        self._selected: tuple[str | None, float] = POLICY, 1.0
        self._encoders: object = None

    def select(self, name: str | None, scale: float, min_version: int | None) -> Receipt | None:
        """Choose the adapter for the requests that follow."""
        served = self.serve(name, scale, min_version)
        self._selected = name, scale
        return served

    def base(self) -> str:
        """The digest of this rank's part of the denoisers."""
        return base_weights.describe(denoisers_of(self._runner.pipeline), self.device).digest

    def prepare(self) -> None:
        """Before each request."""
        name, scale = self._selected
        encoders = self.encoder_state(self.serve(name, scale), scale, ("transformer", "transformer_2", "dit", "unet"))
        if encoders != self._encoders:
            self._runner.clear_prompt_embed_cache()
            self._encoders = encoders

    def sleep(self, level: int, release_lora: bool) -> None:
        """vLLM-Omni's offloaders keep weights to themselves, so they hand them back for the length of a sleep."""
        if not self.sleeper.asleep and (offloader := self._runner.offload_backend):
            offloader.disable()
        try:
            super().sleep(level, release_lora)
        finally:
            self._resume_offloading()

    def wake(self) -> None:
        super().wake()
        self._resume_offloading()

    def _resume_offloading(self) -> None:
        offloader = self._runner.offload_backend
        if offloader and not offloader.enabled and not self.sleeper.asleep:
            self.sleeper.close()  # the offloader is about to move the weights, so the next sleep starts afresh
            offloader.enable(self._runner.pipeline)
