"""The receiving end of verl's weight transfer, in the rank that sends.

So the digest is taken where the weights were trained, and a server that has died is an error: the sender, which has no
timeout, never waits for it. The sender blocks its event loop, hence a thread.
"""

import concurrent.futures
import threading
import uuid
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from verl.utils.device import get_device_id, get_torch_device

Tensors = dict[str, Tensor]


def new_address() -> str:
    """For one transfer. It is within the process, so it makes no file and no other job can have it."""
    return f"inproc://lorasync-{uuid.uuid4().hex}"


def receive(address: str, dtype: torch.dtype) -> concurrent.futures.Future[Tensors]:
    """Begin to take what a `BucketedWeightSender` sends through shared memory."""
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver

    receiver = BucketedWeightReceiver(zmq_handle=address, device=torch.device("cpu"), use_shm=True)
    card = get_device_id()
    done: concurrent.futures.Future[Tensors] = concurrent.futures.Future()
    tensors: Tensors = {}
    errors: list[Exception] = []

    def keep(bucket: Iterable[tuple[str, Tensor]], *_: Any) -> None:
        try:
            tensors.update((name, host_copy(tensor, dtype)) for name, tensor in bucket)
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


def host_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, as verl fills the same bucket again. FSDP computes in `dtype`, whatever the adapter is stored in."""
    return tensor.detach().to("cpu", dtype, copy=True)
