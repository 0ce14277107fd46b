"""Stopping a batch inside vLLM-Omni, which looks for an abort in few of its pipelines, and queues a call behind it.

The engine makes a file, and the ranks look for it before each call of a denoiser.
"""

import concurrent.futures
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lora.names import denoisers_of
from rollout.runtime.work import Control

_POLL_SECONDS = 0.01
_MESSAGE = "the request was cancelled"


def new_signal() -> Path:
    """Return a new path, at which a file will tell the ranks to stop."""
    return Path(tempfile.gettempdir(), f"lorasync-stop-{uuid.uuid4().hex}")


def run_stoppably(work: Callable[[], Any], control: Control, signal: Path) -> "concurrent.futures.Future[Any]":
    """Run `work` in a thread, and return its finished future.

    On a cancellation or an interrupt, tell the ranks to stop, wait for `work` to end, and let the error go on.
    """
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="lorasync-omni", daemon=True).start()
    try:
        while not concurrent.futures.wait([outcome], _POLL_SECONDS).done:
            control.check()
    except BaseException:
        signal.touch()
        concurrent.futures.wait([outcome])
        raise
    finally:
        signal.unlink(missing_ok=True)
    return outcome


def install_check(runner: Any, signal: Path) -> None:
    """Make this rank's denoisers look for the signal before each call.

    All ranks must stop at the same call, and only tensor parallelism is sure to make the same calls on each.
    """
    from vllm_omni.diffusion.data import DiffusionRequestAbortedError
    from vllm_omni.diffusion.distributed.parallel_state import get_world_group

    ranks = torch.distributed.get_world_size()
    if runner.od_config.step_execution or ranks != runner.od_config.parallel_config.tensor_parallel_size:
        return

    @torch.compiler.disable
    def check(*_: object) -> None:
        stopped = torch.tensor([int(signal.exists())], device="cpu")
        if ranks > 1:
            torch.distributed.all_reduce(stopped, group=get_world_group().cpu_group)
        if stopped.item():
            raise DiffusionRequestAbortedError(_MESSAGE)

    for denoiser in denoisers_of(runner.pipeline).values():
        denoiser.register_forward_pre_hook(check, prepend=True)


def abort_as_error(output: Any) -> None:
    """Turn our abort into an error. vLLM-Omni passes an error on, but leaves an aborted caller waiting for ever."""
    if getattr(output, "abort_message", None) == _MESSAGE:
        output.aborted, output.error = False, _MESSAGE
