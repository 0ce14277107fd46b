"""Calling the extension on the ranks of a running vLLM-Omni engine."""

import traceback
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import xxhash

from lora import AdapterError
from rollout.errors import EngineAsleep, NoTrajectory, StaleVersion
from rollout.omni.parcels import Address, OutOfReach
from rollout.policy import VLLM_OMNI, Base
from sleepwake import SleepError
from weightsync import UpdateError

WORKER_EXTENSION = "rollout.omni.extension.Extension"


class Stopped(RuntimeError):
    """This vLLM-Omni will answer no more calls."""


_OUR_ERRORS = (AdapterError, EngineAsleep, NoTrajectory, OutOfReach, SleepError, StaleVersion, Stopped, UpdateError)
_OTHER_ERRORS = (FileNotFoundError, ImportError, OSError, TypeError, ValueError, torch.OutOfMemoryError)
_ERRORS = {cls.__name__: cls for cls in (*_OUR_ERRORS, *_OTHER_ERRORS)}


class Output(NamedTuple):
    """What we read of one of vLLM-Omni's outputs, with none of its classes."""

    images: Any
    audio: Any
    audio_rate: int | None
    latents: torch.Tensor | None
    log_probs: torch.Tensor | None
    recorded: Any  # the rest of what `Recording.attach` gave


class Ranks(ABC):
    """Each call gives one result for each rank, or raises what the first rank to refuse raised."""

    @abstractmethod
    def send(self, method: str, *args: Any) -> list[Any]:
        """Call a method of the extension."""

    @abstractmethod
    def generate(self, prompt: dict[str, Any], parameters: dict[str, Any]) -> Output:
        """Run one request. `parameters` are the fields of `OmniDiffusionSamplingParams`."""

    @abstractmethod
    def close(self) -> None:
        """Stop the engine."""

    def call(self, verb: str, *args: Any) -> list[Any]:
        """A method of `OmniWorker` that the extension lets through."""
        return self.send("lorasync", verb, *args)

    def update_lora(self, manifest: bytes, buffer: Address | bytes, rewind: bool) -> list[Any]:
        return self.send("update_lora", manifest, buffer, rewind)

    def update_weights(self, manifest: bytes, address: Address, rewind: bool) -> list[Any]:
        return self.send("lorasync_update_weights", manifest, address, rewind)

    def stage_weights(self, number: int, manifest: bytes, address: Address) -> list[Any]:
        return self.send("lorasync_stage_weights", number, manifest, address)

    def base(self) -> Base:
        """All the ranks' parts of the denoisers. Their layout is vLLM-Omni's, so no weight is described."""
        digest = xxhash.xxh3_128_hexdigest("".join(self.call("base")).encode())
        return Base(digest, weights={}, attention="", platform=VLLM_OMNI)

    def others(self) -> str:
        """What tells the new weights outside the denoisers from any others, on all the ranks."""
        return ", ".join(sorted({line for lines in self.call("others") for line in lines}))

    def status(self) -> dict[str, Any]:
        """The first rank's, with bytes summed over the ranks and each one's own under "ranks"."""
        ranks = self.call("status")
        totals = {key: sum(rank[key] for rank in ranks) for key in ranks[0] if key.endswith("_bytes")}
        return {**ranks[0], **totals, "ranks": ranks}


class LocalRanks(Ranks):
    """The ranks of an `Omni` that this process holds."""

    def __init__(self, omni: Any) -> None:
        self._omni = omni

    def generate(self, prompt: dict[str, Any], parameters: dict[str, Any]) -> Output:
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        sampling = OmniDiffusionSamplingParams(**parameters)
        # From a generator, so that a stopped request does not shut vLLM-Omni down.
        (output,) = self._omni.generate(dict(prompt), sampling, use_tqdm=False, py_generator=True)
        if not len(output.images):
            raise RuntimeError(f"vLLM-Omni returned no images or video: {getattr(output, 'error', None) or output}")
        others = output.multimodal_output or {}
        return Output(
            output.images,
            others.get("audio"),
            others.get("audio_sample_rate"),
            output.trajectory_latents,
            output.trajectory_log_probs,
            output.trajectory_timesteps,
        )

    def close(self) -> None:
        self._omni.close()

    def send(self, method: str, *args: Any) -> list[Any]:
        answer = self._omni.engine.collective_rpc(method, args=args)
        while isinstance(answer, list) and len(answer) == 1:
            answer = answer[0]
        if answer == []:
            raise Stopped("vLLM-Omni has stopped, as it can after a failed request; its log has the cause")
        if isinstance(answer, dict) and "results" in answer:
            return answer["results"]
        if isinstance(answer, dict) and "message" in answer:
            raise error_of(answer)
        raise Stopped(
            f"expected one diffusion stage with worker_extension_cls={WORKER_EXTENSION!r}, but got {answer!r}"
        )


def refusal_of(error: Exception) -> dict[str, str]:
    """An error as plain text, under the nearest of its classes that the receiver has without vLLM."""
    known = (cls.__name__ for cls in type(error).__mro__ if cls in _ERRORS.values())
    trace = "".join(traceback.format_exception(error))
    return {"error": next(known, "RuntimeError"), "message": str(error) or repr(error), "traceback": trace}


def error_of(refusal: dict[str, str]) -> Exception:
    """The error that `refusal_of` described."""
    error = _ERRORS.get(refusal["error"], RuntimeError)(refusal["message"])
    error.add_note(refusal["traceback"])
    return error
