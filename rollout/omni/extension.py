"""The class that vLLM-Omni mixes into each diffusion worker."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import torch
from vllm_omni.diffusion.distributed.parallel_state import get_world_group

from rollout.omni import stopping
from rollout.omni.rpc import refusal_of
from rollout.omni.worker import OmniWorker


class Extension:
    """Our additions to vLLM-Omni's worker. Every call runs on all the ranks, and ends the same way on all.

    A refusal is returned, not raised: after a worker raises, vLLM-Omni can answer the next call with the same error.
    """

    model_runner: Any
    device: torch.device
    rank: int
    _lorasync_worker: OmniWorker | None = None

    def lorasync_start(self, options: dict[str, Any]) -> dict[str, Any]:
        """Make this rank's `OmniWorker` with those options. Otherwise the first call makes one with the defaults."""
        self._lorasync_started(**options)
        return _on_every_rank(lambda: None)

    def lorasync(self, call: bytes) -> dict[str, Any]:
        """Run the method of `OmniWorker` that `Ranks.call` has named."""
        name, args, kwargs = pickle.loads(call)
        worker = self._lorasync_started()
        depth = worker.depth
        answer = _on_every_rank(lambda: getattr(worker, name)(*args, **kwargs))
        if "error" in answer and worker.depth != depth:  # back to where the rank that failed still is
            with contextlib.suppress(Exception):
                worker.set_depth(depth)
        return answer

    def execute_model(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit([entry.req for entry in req] if isinstance(req, list) else [req])
        output = super().execute_model(req, *args, **kwargs)  # type: ignore[misc]
        self._lorasync_note(output)
        if self.rank and not isinstance(req, list):  # a list is for data parallelism, in which several ranks reply
            _keep_placeholder(output)
        return output

    def execute_model_batch(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit([entry.req for entry in scheduler_output.scheduled_new_reqs])
        batch = super().execute_model_batch(scheduler_output, *args, **kwargs)  # type: ignore[misc]
        return self._lorasync_finished(batch)

    def execute_stepwise(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit([entry.req for entry in scheduler_output.scheduled_new_reqs])
        batch = super().execute_stepwise(scheduler_output, *args, **kwargs)  # type: ignore[misc]
        return self._lorasync_finished(batch)

    def _lorasync_started(self, **options: Any) -> OmniWorker:
        if self._lorasync_worker is None:
            self._lorasync_worker = OmniWorker(self.model_runner, self.device, **options)
        return self._lorasync_worker

    def _lorasync_admit(self, requests: list[Any]) -> None:
        if self._lorasync_worker is not None:
            self._lorasync_worker.before_request(requests)

    def _lorasync_note(self, output: Any) -> None:
        stopping.abort_as_error(output)
        if self._lorasync_worker is not None:
            self._lorasync_worker.note_pixels(getattr(output, "output", None))

    def _lorasync_finished(self, batch: Any) -> Any:
        replies = not self.rank or self.model_runner.od_config.parallel_config.data_parallel_size > 1
        for entry in getattr(batch, "runner_outputs", [batch]):
            self._lorasync_note(entry.result)
            if entry.result is not None and not replies:
                _keep_placeholder(entry.result)
        return batch


def _keep_placeholder(output: Any) -> None:
    """Empty an output. The worker's loop would hold it on the device until the next request, even through a sleep."""
    output.output, output.media = torch.empty(0, device="cpu"), None
    output.trajectory_latents = output.trajectory_log_probs = output.trajectory_timesteps = None


def _on_every_rank(work: Callable[[], Any]) -> dict[str, Any]:
    """Run `work`, and return {"results": a pickled list with each rank's}, or else the first rank's refusal."""
    outcome: dict[str, Any]
    try:
        outcome = {"result": work()}
    except Exception as error:
        outcome = refusal_of(error)
    outcomes = [outcome] * torch.distributed.get_world_size()
    if len(outcomes) > 1:
        torch.distributed.all_gather_object(outcomes, outcome, group=get_world_group().cpu_group)
    for rank, answer in enumerate(outcomes):
        if "error" in answer:
            where = f" (on rank {rank})" if len(outcomes) > 1 else ""
            return answer | {"message": answer["message"] + where}
    return {"results": pickle.dumps([answer["result"] for answer in outcomes])}
