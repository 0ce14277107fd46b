"""Making an engine's executor from its options, with its starting adapter and what its checkpoints hold."""

import inspect
import os
from collections.abc import Callable

from lora import Adapter
from lora.errors import quoted
from lora.validation import check_choice
from rollout.backends.diffusers.executor import DiffusersExecutor
from rollout.backends.executor import Executor
from rollout.config import EngineConfig
from rollout.result.policy import POLICY
from rollout.runtime.updates import take_update_here
from weightsync import Update, pack
from weightsync.checkpoints.directory import CheckpointDir


def start_executor(config: EngineConfig, resume_from: CheckpointDir | None = None) -> Executor:
    """Make the executor, and give it its starting adapter and what the checkpoints hold."""
    make = _executor_class(config.backend)
    _refuse_unknown(config, make)
    adapter = None if config.lora_path is None else starting_adapter(config.lora_path)
    executor = make(config, **config.backend_options)
    try:
        if adapter:
            take_update_here(executor, adapter, versioned=False)
        if resume_from:
            resume_from.resume(executor.base_record(), lambda update: take_update_here(executor, update, rewind=True))
    except BaseException:
        executor.close()
        raise
    return executor


def starting_adapter(path: str | os.PathLike[str]) -> Update:
    """Pack the adapter at `lora_path`. It is taken as not `versioned`, so its number means nothing."""
    return pack(Adapter.load(path), version=0, name=POLICY)


def _refuse_unknown(config: EngineConfig, make: Callable[..., Executor]) -> None:
    """Refuse an option that the back end lacks. vLLM-Omni takes any option, and judges it itself."""
    parameters = inspect.signature(make).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    if unknown := sorted(config.backend_options.keys() - parameters.keys()):
        raise TypeError(
            f"an engine has no option {quoted(unknown[0])}. To pass an argument to from_pretrained, load the pipeline "
            "yourself, and give the engine that, or a function that makes it"
        )


def _executor_class(backend: str) -> Callable[..., Executor]:
    if check_choice("backend", backend, ("diffusers", "vllm-omni")) == "diffusers":
        return DiffusersExecutor
    from rollout.omni.executor import OmniExecutor

    return OmniExecutor
