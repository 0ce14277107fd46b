"""Our verbs on the workers of a running vLLM-Omni engine."""

from typing import Any

import torch

from lora import AdapterError
from rollout.errors import EngineAsleep, StaleVersion
from sleepwake import SleepError
from weightsync import Receipt, Update, UpdateError, UpdateRefs
from weightsync.refs import TIMEOUT, as_update

WORKER_EXTENSION = "rollout.omni.extension.Extension"
_ERRORS = {
    cls.__name__: cls
    for cls in (AdapterError, EngineAsleep, SleepError, StaleVersion, UpdateError, ValueError, torch.OutOfMemoryError)
}


class Workers:
    """For an `Omni` made with `worker_extension_cls=WORKER_EXTENSION`. Requests use "policy" once it is pushed."""

    def __init__(self, omni: Any) -> None:
        self._omni = omni

    def update_lora(self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float = TIMEOUT) -> Receipt:
        """Every rank verifies it and keeps its own shard. If one refuses, none changes."""
        update = as_update(update, timeout)
        return Receipt(**self._rpc("update_lora", update.manifest, bytes(update.buffer), rewind)[0])

    def remove_lora(self, name: str) -> None:
        self._call("remove", name)

    def select(self, name: str | None, scale: float = 1.0, *, min_version: int | None = None) -> Receipt | None:
        """Choose the adapter for the requests that follow. Returns it, or None for the base model."""
        served = self._call("select", name, scale, min_version)[0]
        return served and Receipt(**served)

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        self._call("sleep", level, release_lora)

    def wake(self) -> None:
        self._call("wake")

    def status(self) -> dict[str, Any]:
        """As an engine's, with bytes summed over the ranks and each one's own under "ranks"."""
        ranks = self._call("status")
        totals = {key: sum(rank[key] for rank in ranks) for key in ranks[0] if key.endswith("_bytes")}
        return {**ranks[0], **totals, "ranks": ranks}

    def _call(self, verb: str, *args: Any) -> list[Any]:
        return self._rpc("lorasync", verb, *args)

    def _rpc(self, method: str, *args: Any) -> list[Any]:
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
