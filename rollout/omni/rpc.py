"""Calling the extension on the ranks of a running vLLM-Omni engine."""

import pickle
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from lora import AdapterError
from rollout.errors import EngineAsleep, NoTrajectory, StaleVersion
from rollout.omni.mapped_files import OutOfReach
from sleepwake import SleepError
from weightsync import UpdateError

WORKER_EXTENSION = "rollout.omni.extension.Extension"
"""The import path of lorasync's worker extension. Pass it to `Omni` as `worker_extension_cls`, for `Workers` to use."""

P = ParamSpec("P")
T = TypeVar("T")


class Stopped(RuntimeError):
    """This vLLM-Omni will answer no more calls."""


_OUR_ERRORS = (AdapterError, EngineAsleep, NoTrajectory, OutOfReach, SleepError, StaleVersion, Stopped, UpdateError)
_OTHER_ERRORS = (FileNotFoundError, ImportError, OSError, TypeError, ValueError, torch.OutOfMemoryError)
_ERRORS = {cls.__name__: cls for cls in (*_OUR_ERRORS, *_OTHER_ERRORS)}


class OmniOutput(NamedTuple):
    """What we read of one of vLLM-Omni's outputs, with none of its classes."""

    images: Any
    audio: Any
    audio_rate: int | None
    latents: torch.Tensor | None
    log_probs: torch.Tensor | None
    recorded: Any  # the rest of what `Recording.attach` gave


class Ranks(ABC):
    """The workers of one vLLM-Omni engine, wherever it runs."""

    def call(self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run a method of `OmniWorker` on every rank. Return their results, or raise the first rank's error."""
        return pickle.loads(self.send("lorasync", pickle.dumps((method.__name__, args, kwargs))))

    @abstractmethod
    def send(self, method: str, *args: Any) -> bytes:
        """Call a method of the extension. vLLM-Omni's RPC keeps only plain values, so the results are pickled."""

    @abstractmethod
    def generate(self, prompt: dict[str, Any], parameters: dict[str, Any]) -> OmniOutput:
        """Run one request. `parameters` are the fields of `OmniDiffusionSamplingParams`."""

    @abstractmethod
    def close(self) -> None:
        """Stop the engine."""


class LocalRanks(Ranks):
    """The ranks of an `Omni` that this process holds."""

    def __init__(self, omni: Any) -> None:
        self._omni = omni

    def generate(self, prompt: dict[str, Any], parameters: dict[str, Any]) -> OmniOutput:
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        sampling = OmniDiffusionSamplingParams(**parameters)
        # From a generator, so that a stopped request does not shut vLLM-Omni down.
        (output,) = self._omni.generate(dict(prompt), sampling, use_tqdm=False, py_generator=True)
        if not len(output.images):
            raise RuntimeError(f"vLLM-Omni returned no images or video: {getattr(output, 'error', None) or output}")
        multimodal = output.multimodal_output or {}
        return OmniOutput(
            output.images,
            multimodal.get("audio"),
            multimodal.get("audio_sample_rate"),
            output.trajectory_latents,
            output.trajectory_log_probs,
            output.trajectory_timesteps,
        )

    def close(self) -> None:
        self._omni.close()

    def send(self, method: str, *args: Any) -> bytes:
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
    """Describe an error in plain text, under the nearest of its classes that the receiver has without vLLM."""
    known = (cls.__name__ for cls in type(error).__mro__ if cls in _ERRORS.values())
    trace = "".join(traceback.format_exception(error))
    return {"error": next(known, "RuntimeError"), "message": str(error) or repr(error), "traceback": trace}


def error_of(refusal: dict[str, str]) -> Exception:
    """Return the error that `refusal_of` described."""
    error = _ERRORS.get(refusal["error"], RuntimeError)(refusal["message"])
    error.add_note(refusal["traceback"])
    return error
