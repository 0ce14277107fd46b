"""An engine's methods, on a vLLM-Omni that the user has started."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from lora.errors import brief_errors
from lora.validation import check_choice, check_flags, check_float, check_int
from rollout.omni.executor import RanksExecutor
from rollout.omni.rpc import LocalRanks
from rollout.omni.worker import OmniWorker
from rollout.request import Request, check_scales
from rollout.result.rollout import Rollout
from rollout.runtime.updates import take_update_here
from rollout.runtime.work import BatchRows, Control, GenerateCall, Share, Work, batches
from weightsync import Receipt, Update, UpdateRefs
from weightsync.on_ray.refs import TIMEOUT
from weightsync.update import checked_adapter
from weightsync.weights.update import WeightsRefs, WeightsUpdate, checked_weights

# One for each `Omni`, so that all its `Workers` know the same versions.
_EXECUTORS: "weakref.WeakKeyDictionary[Any, RanksExecutor]" = weakref.WeakKeyDictionary()


@brief_errors
class Workers:
    """For an `Omni` made with `worker_extension_cls=WORKER_EXTENSION`. Requests use "policy" once it is pushed."""

    def __init__(self, omni: Any) -> None:
        self._omni = omni  # the executor does not keep it alive
        self._executor = _EXECUTORS.setdefault(omni, RanksExecutor(LocalRanks(weakref.proxy(omni))))

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, max_batch_size: int | None = None
    ) -> Rollout:
        """Sample as `Engine.generate` does, under the request's own adapter. What `select` chose stays chosen."""
        call, size = GenerateCall.of(request, samples), request.group_size
        if max_batch_size is not None:
            check_int("max_batch_size", max_batch_size, 1)
        work, start = [], 0
        for batch in batches(call.samples, max_batch_size, lambda sample: sample // size):
            work.append([BatchRows(call.ticket.call, start, batch, size)])
            start += len(batch)
        executor, control = self._executor, Control({call.ticket.call}, set())
        with executor.lock:
            stack = executor.state.resolve(request.scales, request.min_version)
            prepared = executor.prepare(request, Share(call.ticket, call.samples, len(call.samples), stack), control)
            try:
                parts = executor.run(Work(work, stack), prepared.inputs, control)
            finally:
                with contextlib.suppress(RuntimeError):  # a failure may have stopped vLLM-Omni
                    executor.call(OmniWorker.unpin)
        return Rollout.concat([part for part in parts if part is not None])

    def update_lora(self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float = TIMEOUT) -> Receipt:
        """Push an adapter. Every rank verifies it and keeps its own shard. If one refuses, none changes."""
        check_flags(rewind=rewind)
        return self._take(checked_adapter(update).fetched(timeout), rewind)

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float = TIMEOUT
    ) -> Receipt:
        """Push other weights, to all the ranks or none. Each bucket has `timeout` seconds to come.

        The ranks read them from a temporary file, which lasts for this call.
        """
        check_flags(rewind=rewind)
        return self._take(checked_weights(update).fetched(timeout), rewind)

    def remove_lora(self, name: str) -> None:
        """Drop an adapter on every rank."""
        with self._executor.lock:
            self._executor.remove(name)

    def select(
        self, name: str | Mapping[str, float] | None, scale: float = 1.0, *, min_version: int | None = None
    ) -> Receipt | None:
        """Choose an adapter or a stack for the requests that follow. Returns the last, or None for the base model."""
        return self._executor.call(OmniWorker.select, check_scales(name, check_float("scale", scale)), min_version)[0]

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """Sleep as `Engine.sleep` does, on all the ranks or none."""
        check_flags(release_lora=release_lora)
        self._executor.sleep(check_choice("the sleep level", level, (1, 2)), release_lora)

    def wake(self) -> None:
        """Wake as `Engine.wake` does, on all the ranks or none."""
        self._executor.wake()

    def status(self) -> dict[str, Any]:
        """Return an engine's status, with bytes summed over the ranks and each one's own under "ranks"."""
        return self._executor.status()

    def _take(self, update: Update | WeightsUpdate, rewind: bool) -> Receipt:
        with self._executor.lock:
            return take_update_here(self._executor, update, rewind=rewind).receipt
