"""One vLLM-Omni worker's pipeline, with our adapters and our sleep."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from lora.names import denoisers_of
from rollout import base_weights
from rollout.omni import stopping
from rollout.runtime.state import POLICY
from rollout.runtime.worker import Worker
from sleepwake import Sleeper
from weightsync import Receipt, Update
from weightsync.receiver import Staged

Fields = dict[str, Any]  # a receipt, as it crosses vLLM-Omni's RPC
_DENOISERS = ("transformer", "transformer_2", "dit", "unet")


class OmniWorker(Worker):
    def __init__(
        self, runner: Any, device: torch.device, sleep_dir: str | None = None, fused_lora: bool = False
    ) -> None:
        super().__init__(runner.pipeline, device, Sleeper(runner.pipeline, directory=sleep_dir), fused_lora)
        self._runner = runner
        self._selected: str | Receipt | None = POLICY  # a name stands for whichever version it has at the time
        self._scale = 1.0
        self._encoders: object = None
        self._staged: dict[int, Staged] = {}

    def stage_numbered(self, number: int, manifest: bytes, buffer: bytes, versioned: bool) -> Receipt:
        self._staged[number] = self.stage(update_of(manifest, buffer), versioned=versioned)
        return self._staged[number].receipt

    def commit_numbered(self, number: int, in_use: list[Fields]) -> None:
        self.commit(self._staged.pop(number), [Receipt(**fields) for fields in in_use])

    def discard_numbered(self, number: int) -> None:
        self._staged.pop(number, None)

    def release_version(self, fields: Fields) -> None:
        self.release(Receipt(**fields))

    def select(self, name: str | None, scale: float, min_version: int | None) -> Receipt | None:
        """Choose the adapter for the requests that follow."""
        served = self.state.resolve_adapter(name, scale, min_version)
        self._selected, self._scale = name, scale
        return served

    def select_version(self, fields: Fields | None, scale: float) -> None:
        """Choose one version, which may be retired."""
        self._selected, self._scale = Receipt(**fields) if fields else None, scale

    def stop_at(self, signal: str) -> None:
        """From now on, stop a request when this file appears."""
        stopping.obey(self._runner, Path(signal))

    def base(self) -> str:
        """The digest of this rank's part of the denoisers."""
        return base_weights.describe(denoisers_of(self._runner.pipeline), self.device).digest

    def status(self) -> dict[str, Any]:
        return self.state.describe() | self.measure()

    def before_request(self) -> None:
        adapter = self._selected
        if isinstance(adapter, str):
            adapter = self.state.resolve_adapter(adapter, self._scale, None)
        self.activate(adapter, self._scale)
        encoders = self.encoder_key(adapter, self._scale, _DENOISERS)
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


def update_of(manifest: bytes, buffer: bytes) -> Update:
    return Update(manifest, np.frombuffer(buffer, np.uint8))
