"""Calling the extension on the ranks of a running vLLM-Omni engine."""

from typing import Any

import torch

from lora import AdapterError
from rollout.errors import EngineAsleep, StaleVersion
from sleepwake import SleepError
from weightsync import UpdateError

_ERRORS = {
    cls.__name__: cls
    for cls in (AdapterError, EngineAsleep, SleepError, StaleVersion, UpdateError, ValueError, torch.OutOfMemoryError)
}
WORKER_EXTENSION = "rollout.omni.extension.Extension"


class Ranks:
    """Each call gives one result for each rank, or raises what the first rank to refuse raised."""

    def __init__(self, omni: Any) -> None:
        self._omni = omni

    def call(self, verb: str, *args: Any) -> list[Any]:
        """A method of `OmniWorker` that the extension lets through."""
        return self._send("lorasync", verb, *args)

    def update_lora(self, manifest: bytes, buffer: bytes, rewind: bool) -> list[Any]:
        return self._send("update_lora", manifest, buffer, rewind)

    def _send(self, method: str, *args: Any) -> list[Any]:
        answer = self._omni.engine.collective_rpc(method, args=args)
        while isinstance(answer, list) and len(answer) == 1:
            answer = answer[0]
        if isinstance(answer, dict) and "results" in answer:
            return answer["results"]
        if isinstance(answer, dict) and "message" in answer:
            error = _ERRORS.get(answer["error"], RuntimeError)(answer["message"])
            error.add_note(answer["traceback"])
            raise error
        raise RuntimeError(
            f"expected one diffusion stage with worker_extension_cls={WORKER_EXTENSION!r}, but got {answer!r}"
        )
