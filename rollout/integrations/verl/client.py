"""The engine as each of verl's ranks sees it: sleep, wake and pushes for the replica on the same card.

The rank itself receives what verl sends. So the digest is taken where the weights were trained, and a server that has
died is an error: the sender, which has no timeout, never waits for it. The sender blocks its event loop, so the
receiver runs in a thread.
"""

import asyncio
import concurrent.futures
import os
import re
import threading
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import ray
import torch
from torch import Tensor
from verl.utils.device import get_device_id, get_torch_device
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from lora.adapter import from_trainer
from rollout.integrations.verl import NAME, block_keys, server_name
from rollout.integrations.verl.options import Options
from weightsync import Receipt, UpdateError, pack

Tensors = dict[str, Tensor]


class Client(BaseRollout):
    """A rank's handle on its replica.

    VeRL-Omni pushes with `zmq_handle`, `use_shm` and `_execute_method`, and verl with `update_weights`.
    """

    use_shm = True  # both ends hold the adapter on the host, so CUDA IPC would only take a bucket of the card's memory

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        self._options = Options.read(self.config, self.model_config)
        self.replica_rank = int(os.environ["RANK"]) if replica_rank == -1 else replica_rank
        self.is_leader_rank = True
        self.zmq_handle = _new_address()
        self._latest: Receipt | None = None
        block_keys.patch_collector()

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
        """Push the adapter in `weights`, which yields (name, tensor) and may be asynchronous.

        A checkpoint engine gives no `peft_config`, as it sends that to the server beforehand.
        """
        if wire_format != "named_tensors" or not base_sync_done:
            raise UpdateError(f"{NAME} takes whole adapters, not base weights or deltas")
        tensors = {}
        async for name, tensor in ensure_async_iterator(weights):
            tensors[name] = _host_copy(tensor, self._options.dtype)
        await self._push(tensors, peft_config or await self._server().announced_config.remote(), global_steps)

    async def _execute_method(self, method: str, non_block: bool = False, *, kwargs: Mapping[str, Any]) -> Any:
        """Begin to receive a push. The caller then sends the tensors to `zmq_handle`, and awaits what this returns."""
        if method != "update_weights_from_ipc" or not non_block:
            raise NotImplementedError(f"{NAME} runs only update_weights_from_ipc with non_block=True, not {method}")
        match = re.match(r"step-(\d+)-", kwargs.get("zmq_update_id") or "")  # all that it says of the step
        arriving = _receive(self.zmq_handle, self._options.dtype)
        step = int(match[1]) if match else None
        return asyncio.ensure_future(self._push_on_arrival(arriving, kwargs.get("peft_config"), step))

    async def _push_on_arrival(
        self, arriving: concurrent.futures.Future, peft_config: Mapping[str, Any] | None, step: int | None
    ) -> None:
        try:
            tensors = await asyncio.wrap_future(arriving)
        finally:
            self.zmq_handle = _new_address()
        await self._push(tensors, peft_config, step)

    async def _push(self, tensors: Tensors, peft_config: Mapping[str, Any] | None, step: int | None) -> None:
        """Push the tensors as an adapter, whose version counts changes of the weights.

        verl's step cannot be the version: it may push twice in one, around an update.
        """
        if not tensors:
            raise UpdateError(
                "the trainer pushed no tensors. Check that model.target_modules names layers under "
                "model.fsdp_layer_prefixes; see docs/guides/verl.md"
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
        """Return the replica's server. It is looked up at each use, as it starts after the ranks."""
        return ray.get_actor(server_name(self.replica_rank))


def _new_address() -> str:
    """Return an address for one transfer. It is in-process, so it makes no file and no other job can have it."""
    return f"inproc://lorasync-{uuid.uuid4().hex}"


def _receive(address: str, dtype: torch.dtype) -> concurrent.futures.Future[Tensors]:
    """Begin to take what a `BucketedWeightSender` sends through shared memory."""
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver

    receiver = BucketedWeightReceiver(zmq_handle=address, device=torch.device("cpu"), use_shm=True)
    card = get_device_id()
    done: concurrent.futures.Future[Tensors] = concurrent.futures.Future()
    tensors: Tensors = {}
    errors: list[Exception] = []

    def keep(bucket: Iterable[tuple[str, Tensor]], *_: Any) -> None:
        try:
            tensors.update((name, _host_copy(tensor, dtype)) for name, tensor in bucket)
        except Exception as error:  # raised from here, it would leave the sender waiting for ever
            errors.append(error.with_traceback(None))

    def run() -> None:
        try:
            get_torch_device().set_device(card)  # the receiver synchronises, and a new thread starts on the first card
            receiver.receive_weights(keep)
        except Exception as error:
            errors.append(error)
        if errors:
            done.set_exception(errors[0])
        else:
            done.set_result(tensors)

    threading.Thread(target=run, name="lorasync-receiver", daemon=True).start()
    return done


def _host_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy a tensor, as verl refills its bucket. FSDP computes in `dtype`, whatever the adapter is stored in."""
    return tensor.detach().to("cpu", dtype, copy=True)
