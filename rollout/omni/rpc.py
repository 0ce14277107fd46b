"""Calling the extension on the ranks of a running vLLM-Omni engine."""

from typing import Any

import torch
import xxhash

from lora import AdapterError
from rollout.errors import EngineAsleep, NoTrajectory, StaleVersion
from rollout.omni.parcels import Address, OutOfReach
from rollout.policy import VLLM_OMNI, Base
from sleepwake import SleepError
from weightsync import UpdateError

_OUR_ERRORS = (AdapterError, EngineAsleep, NoTrajectory, OutOfReach, SleepError, StaleVersion, UpdateError)
_ERRORS = {cls.__name__: cls for cls in (*_OUR_ERRORS, ValueError, torch.OutOfMemoryError)}
WORKER_EXTENSION = "rollout.omni.extension.Extension"


class Ranks:
    """Each call gives one result for each rank, or raises what the first rank to refuse raised."""

    def __init__(self, omni: Any) -> None:
        self._omni = omni

    def call(self, verb: str, *args: Any) -> list[Any]:
        """A method of `OmniWorker` that the extension lets through."""
        return self._send("lorasync", verb, *args)

    def update_lora(self, manifest: bytes, buffer: Address | bytes, rewind: bool) -> list[Any]:
        return self._send("update_lora", manifest, buffer, rewind)

    def update_weights(self, manifest: bytes, address: Address, rewind: bool) -> list[Any]:
        return self._send("lorasync_update_weights", manifest, address, rewind)

    def stage_weights(self, number: int, manifest: bytes, address: Address) -> list[Any]:
        return self._send("lorasync_stage_weights", number, manifest, address)

    def base(self) -> Base:
        """All the ranks' parts of the denoisers. Their layout is vLLM-Omni's, so no weight is described."""
        digest = xxhash.xxh3_128_hexdigest("".join(self.call("base")).encode())
        return Base(digest, weights={}, attention="", platform=VLLM_OMNI)

    def generate(self, prompt: dict[str, Any], parameters: Any) -> Any:
        """The one output. It comes from a generator, so that a stopped request does not shut vLLM-Omni down."""
        (output,) = self._omni.generate(dict(prompt), parameters, use_tqdm=False, py_generator=True)
        return output

    def _send(self, method: str, *args: Any) -> list[Any]:
        answer = self._omni.engine.collective_rpc(method, args=args)
        while isinstance(answer, list) and len(answer) == 1:
            answer = answer[0]
        if answer == []:
            raise RuntimeError("vLLM-Omni has stopped, as it can after a failed request; its log has the cause")
        if isinstance(answer, dict) and "results" in answer:
            return answer["results"]
        if isinstance(answer, dict) and "message" in answer:
            error = _ERRORS.get(answer["error"], RuntimeError)(answer["message"])
            error.add_note(answer["traceback"])
            raise error
        raise RuntimeError(
            f"expected one diffusion stage with worker_extension_cls={WORKER_EXTENSION!r}, but got {answer!r}"
        )
