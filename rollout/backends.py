"""From an engine's options to an executor that holds its starting adapter."""

from collections.abc import Callable

from lora import Adapter
from rollout.config import EngineConfig
from rollout.runners.diffusers import DiffusersExecutor
from rollout.runtime.executor import Executor
from rollout.runtime.state import POLICY
from rollout.runtime.updates import take_update_here
from weightsync import pack
from weightsync.checkpoints import Checkpoints


def start_executor(config: EngineConfig, resume_from: Checkpoints | None = None) -> Executor:
    make = _executor_class(config.backend)
    fixed = None if config.lora_path is None else pack(Adapter.load(config.lora_path), version=0, name=POLICY)
    executor = make(config, **config.backend_options)
    try:
        if fixed:
            take_update_here(executor, fixed, versioned=False)
        if resume_from:
            for name in resume_from.names():
                take_update_here(executor, resume_from.newest(name), rewind=True)
    except BaseException:
        executor.close()
        raise
    return executor


def _executor_class(backend: str) -> Callable[..., Executor]:
    if backend == "diffusers":
        return DiffusersExecutor
    if backend == "vllm-omni":
        from rollout.omni.executor import OmniExecutor

        return OmniExecutor
    raise ValueError(f"backend must be 'diffusers' or 'vllm-omni', not {backend!r}")
