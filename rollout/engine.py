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
    """An engine that runs one model in this process.

    It is safe to call from several threads, and calls take effect in the order that they were made.
    `submit` has the same methods, returning at once.

    - `model`: a hub id, a folder, a pipeline, or a function that makes one. The engine takes the pipeline over.
    - `device`: where it computes. The default is the accelerator, or else the CPU.
    - `dtype`: one dtype, "auto" for the stored one, or a dict of those by component, with "default" for the rest.
    - `autocast`: a dtype for the denoiser's autocast, which is off by default.
    - `offload`: "none", or "model" or "layerwise" to bring weights to the device only as they are used.
    - `max_batch_size`: the most samples in one batch.
    - `batch_invariant`: whether a sample's bits are independent of its batch, so that queued requests share batches and
        `replay` takes any samples together. By default they are wherever they can be. `True` refuses an engine where
        they cannot, and `False` turns it off.
    - `shortcuts`: `True` or a list of names. Decoding, and the steps outside the window, may then be approximate.
    - `lora_path`: an adapter to serve as "policy", with no version, until a push replaces it.
    - `asleep`, `sleep_dir`: whether it starts asleep, and the folder in which level 2 sleep stores the weights.
    - `checkpoint_dir`, `keep_checkpoints`: where pushes are stored and resumed from, and how many versions are kept.
    - `allow_other_base`: resume even from checkpoints that were made on other base weights.
    - `backend`, `options`: "diffusers" or "vllm-omni", and that back end's own options; see docs/interface.md.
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
            store = Checkpoints(Path(checkpoint_dir).absolute(), keep_checkpoints)
            checkpoints = CheckpointDir(store, allow_other_base)
        driver = Driver(start_executor(config, checkpoints), config.max_batch_size)
        transport = LocalTransport(driver, checkpoints)
        super().__init__(transport)
        self.submit = Submit(transport)
