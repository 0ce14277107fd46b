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
    """An engine's methods, for a vLLM-Omni `Omni` that you have started yourself.

    Once you push an adapter named `"policy"`, `omni.generate` uses it. Call `select` to choose other adapters. Call
    these methods only between the `Omni`'s own requests, and do not combine them with vLLM-Omni's `lora_request`. If
    one rank refuses a change, no rank changes.

    An `Omni` runs in the process that creates it, so create it outside your trainer. To have lorasync start vLLM-Omni
    in a child process instead, use `Engine` with `backend="vllm-omni"`.

    Args:
        omni: An `Omni` that was created with `worker_extension_cls=WORKER_EXTENSION`. You still close it yourself.
    """

    def __init__(self, omni: Any) -> None:
        self._omni = omni  # the executor does not keep it alive
        self._executor = _EXECUTORS.setdefault(omni, RanksExecutor(LocalRanks(weakref.proxy(omni))))

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, max_batch_size: int | None = None
    ) -> Rollout:
        """Sample a request and return its `Rollout`, as `Engine.generate` does on the vLLM-Omni back end.

        It uses the adapters that the request names, and does not change what `select` chose. Make no other requests to
        the `Omni` while it runs, because it fails if vLLM-Omni batches them together.

        Args:
            request: What to sample.
            samples: A range or list of the request's samples to make. The default is all of them.
            max_batch_size: The most samples in one batch. A batch never has samples of more than one prompt.

        Raises:
            EngineAsleep: The workers are asleep.
            StaleVersion: The workers have not reached the request's `min_version`, or a rewind abandoned its adapter.
            AdapterError: The request names an adapter, other than `"policy"`, that has not been pushed.
            NoTrajectory: The request needs a trajectory, and this pipeline cannot record one.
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
        """Push an adapter to every rank, asleep or awake, and return its `Receipt`.

        Each rank verifies the adapter and keeps its own shard. Versions follow the rules of `Engine.update_lora`.

        Args:
            update: The result of `weightsync.pack` or `weightsync.publish`.
            rewind: Whether to accept a version that is not newer than the last one.
            timeout: The most seconds to wait for the update's bytes.

        Raises:
            UpdateError: The update is stale or damaged, or did not arrive in time.
            AdapterError: The adapter does not fit the model.
        """
        check_flags(rewind=rewind)
        return self._push(checked_adapter(update).fetched(timeout), rewind)

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float = TIMEOUT
    ) -> Receipt:
        """Replace the base weights that an update names on every rank, asleep or awake, and return a `Receipt`.

        Versions follow the rules of `Engine.update_weights`. The ranks read the update from a temporary file that lasts
        for this call, so they must be on the same machine and in the same container as the caller.

        Args:
            update: The result of `weightsync.pack_weights` or `weightsync.publish_weights`.
            rewind: Whether to accept a version that is not newer than the last one.
            timeout: The most seconds to wait for each bucket of the update.

        Raises:
            UpdateError: The update is stale or damaged, has a tensor that the ranks cannot take, or did not arrive in
                time.
        """
        check_flags(rewind=rewind)
        return self._push(checked_weights(update).fetched(timeout), rewind)

    def remove_lora(self, name: str) -> None:
        """Remove an adapter from every rank. If it was selected, later requests run without it.

        Args:
            name: The name under which the adapter was pushed.

        Raises:
            AdapterError: There is no pushed adapter of that name.
        """
        with self._executor.lock:
            self._executor.remove(name)

    def select(
        self, name: str | Mapping[str, float] | None, scale: float = 1.0, *, min_version: int | None = None
    ) -> Receipt | None:
        """Choose the adapters that the `Omni`'s own requests use.

        The choice is by name, so requests get the new version after each push.

        Args:
            name: An adapter's name, a dict of names and scales to apply in order, or `None` for the base model.
            scale: A factor that multiplies the scale of every chosen adapter.
            min_version: The oldest version to accept for the last chosen adapter. It is checked only during this call.

        Returns:
            The `Receipt` of the last adapter that will be applied, or `None` if no adapter will be.

        Raises:
            EngineAsleep: The workers are asleep.
            StaleVersion: The adapter is older than `min_version`, or a rewind abandoned it.
            AdapterError: An adapter other than `"policy"` is named and has not been pushed.
        """
        return self._executor.call(OmniWorker.select, check_scales(name, check_float("scale", scale)), min_version)[0]

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """Free the device memory that the weights use, on all the ranks or on none.

        vLLM-Omni's own offloading is switched off until `wake`.

        Args:
            level: At level 1 the weights stay in host memory. At level 2 they are stored in the system's temporary
                folder, and their host memory is freed too.
            release_lora: Whether to move the adapters to the host as well. By default they stay on the device.
        """
        check_flags(release_lora=release_lora)
        self._executor.sleep(check_choice("the sleep level", level, (1, 2)), release_lora)

    def wake(self) -> None:
        """Bring the weights and adapters back to the device. If any rank fails, all the ranks stay asleep."""
        self._executor.wake()

    def status(self) -> dict[str, Any]:
        """Return a dict that describes the sleep state, adapters and memory.

        These keys mean the same as in `Engine.status`, and come from the first rank: `state`, `level`, `adapters`,
        `device`, and `weights` once you have called `update_weights`. These keys are summed over the ranks:
        `device_bytes`, `host_bytes`, `disk_bytes`, `lora_device_bytes`, `freed_device_bytes` and `freed_host_bytes`.
        `ranks` is a list of each rank's own status.
        """
        return self._executor.status()

    def _push(self, update: Update | WeightsUpdate, rewind: bool) -> Receipt:
        with self._executor.lock:
            return take_update_here(self._executor, update, rewind=rewind).receipt
