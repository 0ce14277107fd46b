"""The class that vLLM-Omni mixes into each diffusion worker."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm_omni.diffusion.distributed.parallel_state import get_world_group

from rollout.omni.rank import Rank
from weightsync import Update


class Extension:
    """Every call runs on all the ranks, and ends the same way on all.

    A refusal is returned, not raised: after a worker raises, vLLM-Omni can answer the next call with the same error.
    """

    model_runner: Any
    device: torch.device
    rank: int
    _lorasync_rank: Rank | None = None

    def update_lora(self, manifest: bytes, buffer: bytes, rewind: bool = False) -> dict[str, Any]:
        staged = self.lorasync("stage", manifest, buffer, rewind, True)
        return staged if "error" in staged else self.lorasync("commit")

    def lorasync(self, verb: str, *args: Any) -> dict[str, Any]:
        """{"results": one for each rank}, or {"error": its type's name, "message": ...}."""
        if self._lorasync_rank is None:
            self._lorasync_rank = Rank(self.model_runner, self.device, **(args[0] if verb == "configure" else {}))
        rank = self._lorasync_rank
        level = rank.sleeper.level
        verbs: dict[str, Callable[..., Any]] = {
            "configure": lambda options: None,
            "stage": lambda manifest, buffer, rewind, versioned: rank.stage(
                Update(manifest, np.frombuffer(buffer, np.uint8)), rewind=rewind, versioned=versioned
            ),
            **{name: getattr(rank, name) for name in ("commit", "discard", "remove", "select", "sleep", "wake")},
            **{name: getattr(rank, name) for name in ("status", "base", "close")},
        }
        outcomes = _on_every_rank(lambda: verbs[verb](*args))
        failed = next(((number, one) for number, one in enumerate(outcomes) if "error" in one), None)
        if failed is None:
            return {"results": [one["result"] for one in outcomes]}
        rank.discard()
        if rank.sleeper.level != level:  # back to where the rank that failed still is
            _attempt(lambda: rank.sleep(level, False) if level else rank.wake())
        number, outcome = failed
        return outcome | {"message": outcome["message"] + (f" (on rank {number})" if len(outcomes) > 1 else "")}

    def execute_model(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit()
        output = super().execute_model(req, *args, **kwargs)  # type: ignore[misc]
        if self.rank and not isinstance(req, list):  # a list is for data parallelism, in which several ranks reply
            _keep_placeholder(output)
        return output

    def execute_model_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit()
        return self._lorasync_trimmed(super().execute_model_batch(*args, **kwargs))  # type: ignore[misc]

    def execute_stepwise(self, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit()
        return self._lorasync_trimmed(super().execute_stepwise(*args, **kwargs))  # type: ignore[misc]

    def _lorasync_admit(self) -> None:
        if self._lorasync_rank is not None:
            self._lorasync_rank.prepare()

    def _lorasync_trimmed(self, batch: Any) -> Any:
        if self.rank and self.model_runner.od_config.parallel_config.data_parallel_size == 1:
            for one in getattr(batch, "runner_outputs", [batch]):
                if one.result is not None:
                    _keep_placeholder(one.result)
        return batch


def _keep_placeholder(output: Any) -> None:
    """The worker's loop would hold this until the next request: on the device, and so through a sleep."""
    output.output, output.media = torch.empty(0, device="cpu"), None


def _attempt(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        result = work()
    except Exception as error:
        return {"error": type(error).__name__, "message": str(error), "traceback": traceback.format_exc()}
    return {"result": dataclasses.asdict(result) if dataclasses.is_dataclass(result) else result}  # type: ignore[arg-type]


def _on_every_rank(work: Callable[[], Any]) -> list[dict[str, Any]]:
    outcomes = [_attempt(work)] * torch.distributed.get_world_size()
    if len(outcomes) > 1:
        torch.distributed.all_gather_object(outcomes, outcomes[0], group=get_world_group().cpu_group)
    return outcomes
