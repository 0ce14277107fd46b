"""The engine as each of verl's ranks sees it: sleep, wake and pushes for the replica on the same card."""

import asyncio
import concurrent.futures
import os
import re
from collections.abc import Mapping
from typing import Any

import ray
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from lora.adapter import from_trainer
from rollout.integrations.verl import NAME, block_keys, buckets, server_name
from rollout.integrations.verl.options import Options
from weightsync import Receipt, UpdateError, pack


class Client(BaseRollout):
    """VeRL-Omni pushes with `zmq_handle`, `use_shm` and `_execute_method`, and verl with `update_weights`."""

    use_shm = True  # both ends hold the adapter on the host, so CUDA IPC would only take a bucket of the card's memory

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        self._options = Options.read(self.config, self.model_config)
        self.replica_rank = int(os.environ["RANK"]) if replica_rank == -1 else replica_rank
        self.is_leader_rank = True
        self.zmq_handle = buckets.new_address()
        self._latest: Receipt | None = None
        block_keys.mend_collector()

    async def resume(self, tags: list[str]) -> None:
        await self._server().wake_up.remote()

    async def release(self) -> None:
        await self._server().sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        global_steps: int | None = None,
        peft_config: Mapping[str, Any] | None = None,
        base_sync_done: bool = True,
        wire_format: str = "named_tensors",
    ) -> None:
        """`weights` yields (name, tensor), and may be asynchronous. A checkpoint engine sends its config beforehand."""
        if wire_format != "named_tensors" or not base_sync_done:
            raise UpdateError(f"{NAME} takes whole adapters, not base weights or deltas")
        tensors = {}
        async for name, tensor in ensure_async_iterator(weights):
            tensors[name] = buckets.host_copy(tensor, self._options.dtype)
        await self._push(tensors, peft_config or await self._server().announced_config.remote(), global_steps)

    async def _execute_method(self, method: str, non_block: bool = False, *, kwargs: Mapping[str, Any]) -> Any:
        """The caller then sends the tensors to `zmq_handle`, and awaits what this returns."""
        if method != "update_weights_from_ipc" or not non_block:
            raise NotImplementedError(f"{NAME} runs only update_weights_from_ipc with non_block=True, not {method}")
        named = re.match(r"step-(\d+)-", kwargs.get("zmq_update_id") or "")  # all that it says of the step
        arriving = buckets.receive(self.zmq_handle, self._options.dtype)
        return asyncio.ensure_future(
            self._push_on_arrival(arriving, kwargs.get("peft_config"), int(named[1]) if named else None)
        )

    async def _push_on_arrival(
        self, arriving: concurrent.futures.Future, peft_config: Mapping[str, Any] | None, step: int | None
    ) -> None:
        try:
            tensors = await asyncio.wrap_future(arriving)
        finally:
            self.zmq_handle = buckets.new_address()
        await self._push(tensors, peft_config, step)

    async def _push(self, tensors: buckets.Tensors, peft_config: Mapping[str, Any] | None, step: int | None) -> None:
        """The version counts changes of the weights. verl's step cannot: it may push twice in one, around an update."""
        if not tensors:
            raise UpdateError(
                "the trainer pushed no tensors. Check that model.target_modules names layers under "
                "model.fsdp_layer_prefixes; see docs/verl.md"
            )
        if not peft_config:
            raise UpdateError(f"the push has no PEFT config: {NAME} takes adapters, not whole weights")
        adapter = from_trainer(tensors, peft_config)
        version = 0
        if self._latest is not None:
            version = (self._latest.version or 0) + (adapter.digest != self._latest.digest)
        update = pack(adapter, version=version)
        self._latest = await self._server().push.remote(update, step, peft_config, list(adapter.ranks))

    def _server(self) -> Any:
        """Looked up at each use, as it starts after the ranks."""
        return ray.get_actor(server_name(self.replica_rank))
