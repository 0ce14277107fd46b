"""The class that vLLM-Omni mixes into each diffusion worker."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from vllm_omni.diffusion.distributed.parallel_state import get_world_group

from rollout.omni import stopping
from rollout.omni.parcels import Address
from rollout.omni.rpc import refusal_of
from rollout.omni.weights.plan import Plan, Read
from rollout.omni.weights.spool import Spooled
from rollout.omni.worker import OmniWorker
from rollout.runtime.new_weights import StagedWeights
from rollout.runtime.updates import take_update_here
from weightsync import Receipt, Update
from weightsync.receiver import Staged
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.update import WeightsUpdate

_VERBS = {  # the methods of OmniWorker that a caller may name
    *("stage_numbered", "commit_numbered", "discard_numbered", "release_version", "select_version"),
    *("remove", "select", "sleep", "wake", "set_level", "status", "close", "stop_at", "others"),
    *("base", "identity", "base_record", "finite", "outline", "resolve", "deselect_version", "weights_version"),
}


class Extension:
    """Every call runs on all the ranks, and ends the same way on all.

    A refusal is returned, not raised: after a worker raises, vLLM-Omni can answer the next call with the same error.
    """

    model_runner: Any
    device: torch.device
    rank: int
    _lorasync_worker: OmniWorker | None = None

    def update_lora(self, manifest: bytes, buffer: Address | bytes, rewind: bool = False) -> dict[str, Any]:
        worker = self._lorasync_started()
        ranks = _AllRanks(worker)
        return _answer(lambda: take_update_here(ranks, worker.update_of(manifest, buffer), rewind=rewind).receipt)

    def lorasync_update_weights(self, manifest: bytes, address: Address, rewind: bool) -> dict[str, Any]:
        ranks = _AllRanks(self._lorasync_started())

        def take() -> Receipt:
            ranks.state.check_version(WeightsManifest.decode(manifest).receipt, rewind=rewind)  # before a byte is read
            return take_update_here(ranks, WeightsUpdate(manifest, Spooled(address)), rewind=rewind).receipt

        return _answer(take)

    def lorasync_stage_weights(self, number: int, manifest: bytes, address: Address) -> dict[str, Any]:
        """Its result is the engine's name for each tensor. It is committed or discarded by its number."""
        worker = self._lorasync_started()

        def stage() -> list[str]:
            staged = _AllRanks(worker).stage_weights(WeightsUpdate(manifest, Spooled(address)))
            worker.keep_numbered(number, staged)
            return list(staged.names)

        return _answer(stage)

    def lorasync(self, verb: str, *args: Any) -> dict[str, Any]:
        """{"results": one for each rank}, or {"error": its type's name, "message": ...}."""
        if verb == "configure":
            self._lorasync_started(**args[0])
            return _answer(lambda: None)
        worker = self._lorasync_started()
        depth = worker.depth
        answer = _answer(lambda: _method(worker, verb)(*args))
        if "error" in answer and worker.depth != depth:  # back to where the rank that failed still is
            with contextlib.suppress(Exception):
                worker.set_depth(depth)
        return answer

    def execute_model(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit([one.req for one in req] if isinstance(req, list) else [req])
        output = super().execute_model(req, *args, **kwargs)  # type: ignore[misc]
        self._lorasync_note(output)
        if self.rank and not isinstance(req, list):  # a list is for data parallelism, in which several ranks reply
            _keep_placeholder(output)
        return output

    def execute_model_batch(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit([one.req for one in scheduler_output.scheduled_new_reqs])
        batch = super().execute_model_batch(scheduler_output, *args, **kwargs)  # type: ignore[misc]
        return self._lorasync_finished(batch)

    def execute_stepwise(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._lorasync_admit([one.req for one in scheduler_output.scheduled_new_reqs])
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
        stopping.report(output)
        if self._lorasync_worker is not None:
            self._lorasync_worker.note_pixels(getattr(output, "output", None))

    def _lorasync_finished(self, batch: Any) -> Any:
        replies = not self.rank or self.model_runner.od_config.parallel_config.data_parallel_size > 1
        for one in getattr(batch, "runner_outputs", [batch]):
            self._lorasync_note(one.result)
            if one.result is not None and not replies:
                _keep_placeholder(one.result)
        return batch


def _keep_placeholder(output: Any) -> None:
    """The worker's loop would hold this until the next request: on the device, and so through a sleep."""
    output.output, output.media = torch.empty(0, device="cpu"), None
    output.trajectory_latents = output.trajectory_log_probs = output.trajectory_timesteps = None


class _AllRanks:
    """One rank's part in an update that all take or none does."""

    def __init__(self, worker: OmniWorker) -> None:
        self.state = worker.state
        self._worker = worker

    def stage(self, update: Update, *, versioned: bool = True) -> Staged:
        own: list[Staged] = []
        _on_every_rank(lambda: own.append(self._worker.stage(update, versioned=versioned)))
        return own[0]

    def stage_weights(self, update: WeightsUpdate) -> StagedWeights:
        plans: list[Plan] = []
        own: list[StagedWeights] = []

        def plan() -> set[Read]:
            plans.append(self._worker.plan_weights(WeightsManifest.decode(update.manifest)))
            return plans[0].reads()

        def stage(reads: list[set[Read]]) -> None:
            plans[0].check(reads)
            own.append(self._worker.stage_planned(plans[0], update.buckets))

        try:
            with torch.inference_mode(False):
                reads = _on_every_rank(plan)
                _on_every_rank(lambda: stage(reads))
        except BaseException:
            for staged in own:
                self._worker.discard(staged)
            self._worker.resume_offloading()
            raise
        return own[0]

    def commit(self, staged: Staged | StagedWeights, in_use: Collection[Receipt]) -> None:
        self._worker.commit(staged, in_use)

    def discard(self, staged: Staged | StagedWeights) -> None:
        self._worker.discard(staged)


class _Refused(Exception):
    """Raised alike on every rank, with the answer for the caller."""


def _method(worker: OmniWorker, verb: str) -> Callable[..., Any]:
    if verb not in _VERBS:
        raise ValueError(f"{verb!r} is not one of the workers' verbs")
    return getattr(worker, verb)


def _answer(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"results": _on_every_rank(work)}
    except _Refused as refusal:
        return refusal.args[0]


def _on_every_rank(work: Callable[[], Any]) -> list[Any]:
    """Each rank's result, if none failed."""
    outcome: dict[str, Any]
    try:
        result = work()
        outcome = {"result": dataclasses.asdict(result) if isinstance(result, Receipt) else result}
    except _Refused:
        raise
    except Exception as error:
        outcome = refusal_of(error)
    outcomes = [outcome] * torch.distributed.get_world_size()
    if len(outcomes) > 1:
        torch.distributed.all_gather_object(outcomes, outcome, group=get_world_group().cpu_group)
    for rank, one in enumerate(outcomes):
        if "error" in one:
            where = f" (on rank {rank})" if len(outcomes) > 1 else ""
            raise _Refused(one | {"message": one["message"] + where})
    return [one["result"] for one in outcomes]
