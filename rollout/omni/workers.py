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
    """An engine's methods on `omni`, an `Omni` made with `worker_extension_cls=WORKER_EXTENSION`.

    Its own requests use the adapter "policy" once that is pushed.
    """

    def __init__(self, omni: Any) -> None:
        self._omni = omni  # the executor does not keep it alive
        self._executor = _EXECUTORS.setdefault(omni, RanksExecutor(LocalRanks(weakref.proxy(omni))))

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, max_batch_size: int | None = None
    ) -> Rollout:
        """Sample `request` as `Engine.generate` does, under its own adapter. What `select` chose stays chosen.

        `samples` picks some of the request's samples. `max_batch_size` limits how many run at once.
        """
        call = GenerateCall.of(request, samples)
        size = request.group_size
        if max_batch_size is not None:
            check_int("max_batch_size", max_batch_size, 1)
        work = []
        start = 0
        for batch in batches(call.samples, max_batch_size, lambda sample: sample // size):
            work.append([BatchRows(call.ticket.call, start, batch, size)])
            start += len(batch)
        executor = self._executor
        control = Control({call.ticket.call}, set())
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
        """Push an adapter. Every rank verifies it and keeps its own shard. If one refuses, none changes.

        `rewind` allows a version older than the one being served. The bytes of `update` have `timeout` seconds to come.
        """
        check_flags(rewind=rewind)
        return self._push(checked_adapter(update).fetched(timeout), rewind)

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float = TIMEOUT
    ) -> Receipt:
        """Push weights that are not LoRA, to all the ranks or none.

        `rewind` allows an older version. Each bucket of `update` has `timeout` seconds to come. The ranks read the
        buckets from a temporary file, which lasts for this call.
        """
        check_flags(rewind=rewind)
        return self._push(checked_weights(update).fetched(timeout), rewind)

    def remove_lora(self, name: str) -> None:
        """Drop the adapter called `name` on every rank."""
        with self._executor.lock:
            self._executor.remove(name)

    def select(
        self, name: str | Mapping[str, float] | None, scale: float = 1.0, *, min_version: int | None = None
    ) -> Receipt | None:
        """Choose the adapters for the `Omni`'s own requests. Return the last one's receipt, or None if there is none.

        `name` is an adapter's name, a stack as a mapping of names to scales, or None for the base model. `scale` and
        `min_version` are as a request's `lora_scale` and `min_version`.
        """
        return self._executor.call(OmniWorker.select, check_scales(name, check_float("scale", scale)), min_version)[0]

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """Free the weights' device memory, and at `level` 2 their host memory too, on all the ranks or none.

        `release_lora` also frees the adapters' device memory.
        """
        check_flags(release_lora=release_lora)
        self._executor.sleep(check_choice("the sleep level", level, (1, 2)), release_lora)

    def wake(self) -> None:
        """Wake as `Engine.wake` does, on all the ranks or none."""
        self._executor.wake()

    def status(self) -> dict[str, Any]:
        """Return an engine's status, with bytes summed over the ranks and each one's own under "ranks"."""
        return self._executor.status()

    def _push(self, update: Update | WeightsUpdate, rewind: bool) -> Receipt:
        with self._executor.lock:
            return take_update_here(self._executor, update, rewind=rewind).receipt
