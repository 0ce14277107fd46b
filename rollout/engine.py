"""An engine that runs one model in this process."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from lora.errors import brief_errors
from lora.validation import check_flags
from rollout.backends.start import start_executor
from rollout.config import DType, EngineConfig
from rollout.methods import EngineMethods, Submit
from rollout.runtime.driver import Driver
from rollout.runtime.transport import LocalTransport
from weightsync.checkpoints.adapters import Checkpoints
from weightsync.checkpoints.directory import CheckpointDir


@brief_errors
class Engine(EngineMethods):
    """Runs one model in this process.

    `model` is a hub id, a folder, a pipeline, or a function that makes one. The engine takes the pipeline over.
    A sample's bits do not depend on its batch, so queued requests share batches and `replay` takes any samples
    together. That holds wherever it can: `batch_invariant=True` refuses an engine where it cannot, and `False` turns it
    off. With `shortcuts`, decoding and steps outside the window may be approximate.
    Further `options` are the back end's; see docs/interface.md.

    It is safe to call from several threads, and calls take effect in the order that they were made.
    `submit` has the same methods, returning at once.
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
        driver = Driver(start_executor(config, checkpoints), config.max_batch_size)
        transport = LocalTransport(driver, checkpoints)
        super().__init__(transport)
        self.submit = Submit(transport)
