"""verl's bucketed transfer, from this process to a Ray actor."""

import asyncio
import functools
import importlib.util
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from weightsync.on_ray.connection import connected_ray

AVAILABLE = importlib.util.find_spec("verl") is not None
Bucket = list[tuple[str, torch.Tensor]]


def send(peer: Any, tensors: Mapping[str, torch.Tensor], address: str, *arguments: Any) -> None:
    """To the actor's `receive`. The sender would wait for ever for a receiver that has failed, hence its thread."""
    sender = _transfer().BucketedWeightSender(address, use_shm=not torch.cuda.is_available())
    thread = threading.Thread(target=asyncio.run, args=(sender.async_send_weights(iter(tensors.items())),), daemon=True)
    thread.start()
    connected_ray().get(peer.receive.remote(address, *arguments))
    thread.join()


def receive(address: str, device: torch.device, take: Callable[[Bucket], None]) -> None:
    """A bucket's tensors last until `take` returns."""
    receiver = _transfer().BucketedWeightReceiver(address, device, use_shm=device.type == "cpu")
    receiver.receive_weights(lambda bucket, *_: take(bucket))


@functools.cache
def _transfer() -> Any:
    from verl.workers.rollout.vllm_rollout import bucketed_weight_transfer as transfer

    if not torch.cuda.is_available():  # it would ask an accelerator to wait, and to empty its cache
        nothing = dict.fromkeys(("synchronize", "empty_cache", "ipc_collect"), lambda: None)
        transfer.get_torch_device = lambda: types.SimpleNamespace(**nothing)
    return transfer
