"""One model in this process, and its verbs."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from lora.errors import check_flags
from rollout.backends import start_executor
from rollout.config import DType, EngineConfig
from rollout.request import Request
from rollout.result import Rollout, decoding
from rollout.runtime.calls import LocalCalls
from rollout.runtime.delivery import delivered, delivered_media
from rollout.runtime.driver import Driver
from rollout.runtime.pending import Known, Pending, as_is, blocking
from rollout.runtime.stream import Stream
from rollout.runtime.updates import Pushed
from weightsync import Receipt, Update, UpdateRefs
from weightsync.checkpoint_dir import CheckpointDir
from weightsync.checkpoints import Checkpoints
from weightsync.weights.refs import WeightsRefs
from weightsync.weights.update import WeightsUpdate


class Engine:
    """`model` is a hub id, a folder, a pipeline, or a function that makes one. The engine takes the pipeline over.

    A sample's bits do not depend on its batch, so queued requests share batches and `replay` takes any samples
    together. That holds wherever it can: `batch_invariant=True` refuses an engine where it cannot, and `False` turns it
    off. With `shortcuts`, decoding and steps outside the window may be approximate.
    Safe to call from several threads: calls take effect in the order that they were made.
    `submit` has the same verbs, returning at once. Further `options` are the back end's; see docs/interface.md.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: torch.device | str | None = None,
        dtype: DType | Mapping[str, DType] | None = None,
        autocast: DType | None = None,
        offload: str = "none",
        max_batch_size: int | None = None,
        batch_invariant: bool | None = None,
        shortcuts: bool | Collection[str] = False,
        lora_path: str | os.PathLike[str] | None = None,
        asleep: bool = False,
        sleep_dir: str | os.PathLike[str] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        keep_checkpoints: int = 3,
        allow_other_base: bool = False,
        backend: str = "diffusers",
        **options: Any,
    ) -> None:
        config = EngineConfig(
            model=model,
            device=device,
            dtype=dtype,
            autocast=autocast,
            offload=offload,
            max_batch_size=max_batch_size,
            batch_invariant=batch_invariant,
            shortcuts=shortcuts,
            lora_path=lora_path,
            asleep=asleep,
            sleep_dir=sleep_dir,
            backend=backend,
            backend_options=options,
        )
        check_flags(allow_other_base=allow_other_base)
        checkpoints = None
        if checkpoint_dir is not None:
            checkpoints = CheckpointDir(
                Checkpoints(Path(checkpoint_dir).absolute(), keep_checkpoints), allow_other_base
            )
        self._calls = LocalCalls(Driver(start_executor(config, checkpoints), config.max_batch_size), checkpoints)
        self.submit = Submit(self._calls)

    def update_lora(
        self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float | None = None, overtake: bool = False
    ) -> Receipt:
        """Verify the update and take a copy, asleep or awake. If it is refused, what was serving still is.

        With `overtake` it goes ahead of the requests that have not begun. Those that have keep their own version.
        `timeout` bounds the whole call. Without one it waits its turn, and up to 30 s for the update's bytes.
        """
        outcome = self._calls.update_lora(update, rewind, overtake, timeout, awaited=True)
        return blocking(Pending(outcome, as_is)).acknowledged()

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float | None = None
    ) -> Receipt:
        """Change the weights that the update names, asleep or awake. The others stay, and so do the adapters.

        If it is refused, what was serving still is. It waits for the requests before it, as two versions of the
        weights do not fit on a device. `timeout` bounds the whole call; without one, each bucket has 30 s to come.
        """
        outcome = self._calls.update_weights(update, rewind, timeout, awaited=True)
        return blocking(Pending(outcome, as_is)).acknowledged()

    def remove_lora(self, name: str) -> None:
        """Drop an adapter. Its checkpoints stay on disk, and are not resumed."""
        blocking(Pending(self._calls.remove_lora(name, awaited=True), as_is))

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """Free the weights' device memory; at level 2, their host memory too. `release_lora` frees the adapters'."""
        blocking(Pending(self._calls.sleep(level, release_lora, awaited=True), as_is))

    def wake(self) -> None:
        """Bring the weights and adapters back to the device. If they do not fit, the engine stays asleep."""
        blocking(Pending(self._calls.wake(awaited=True), as_is))

    def generate(self, request: Request, *, samples: Sequence[int] | None = None, progress: bool = False) -> Rollout:
        """`samples` picks some of the request's samples, with the noise that they have in the whole.

        `progress` shows a bar. Ctrl-C cancels the request.
        """
        return blocking(self._calls.generate(delivered, request, samples, progress, awaited=True))

    def decode(self, rollout: Rollout, latents: torch.Tensor) -> torch.Tensor:
        """Pixels, laid out as `rollout.media`, of any latents of the shape of `rollout.final_latents`."""
        return blocking(self._calls.generate(delivered_media, decoding(rollout, latents), None, False, awaited=True))

    def stream(self, request: Request, *, samples: Sequence[int] | None = None, progress: bool = False) -> Stream:
        """What `generate` would return, a batch at a time and in order. Closing or dropping it cancels the rest."""
        return self._calls.stream(request, samples, progress)

    def status(self) -> dict[str, Any]:
        """The sleep level, adapters, memory, queue depth and running requests. It waits for no other call."""
        return self._calls.status()

    def close(self) -> None:
        """Drop the adapters and delete what sleep has stored. All but a blocking call that has begun is cancelled."""
        self._calls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Submit:
    """An engine's verbs, returning at once."""

    def __init__(self, calls: LocalCalls) -> None:
        self._calls = calls

    def update_lora(
        self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float | None = None, overtake: bool = False
    ) -> Pending[Receipt]:
        """As `Engine.update_lora`."""
        return Pending(self._calls.update_lora(update, rewind, overtake, timeout, awaited=False), Pushed.acknowledged)

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float | None = None
    ) -> Pending[Receipt]:
        """As `Engine.update_weights`."""
        return Pending(self._calls.update_weights(update, rewind, timeout, awaited=False), Pushed.acknowledged)

    def remove_lora(self, name: str) -> Pending[None]:
        """As `Engine.remove_lora`."""
        return Pending(self._calls.remove_lora(name, awaited=False), as_is)

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> Pending[None]:
        """As `Engine.sleep`."""
        return Pending(self._calls.sleep(level, release_lora, awaited=False), as_is)

    def wake(self) -> Pending[None]:
        """As `Engine.wake`."""
        return Pending(self._calls.wake(awaited=False), as_is)

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, progress: bool = False
    ) -> Pending[Rollout]:
        """As `Engine.generate`. The bar shows while `result` waits."""
        return self._calls.generate(delivered, request, samples, progress, awaited=False)

    def decode(self, rollout: Rollout, latents: torch.Tensor) -> Pending[torch.Tensor]:
        """As `Engine.decode`."""
        return self._calls.generate(delivered_media, decoding(rollout, latents), None, False, awaited=False)

    def status(self) -> Pending[dict[str, Any]]:
        """As `Engine.status`, already done."""
        return Pending(Known(self._calls.status()), as_is)
