"""Times, each beside a plain way to do the same. The bounds are loose: they tell a broken path from a slow machine."""

import functools
import time
from collections.abc import Callable

import torch

from lora.names import components_of
from rollout.checks.machine.result import Result
from rollout.checks.machine.subject import Subject
from sleepwake.transfer import return_device_memory, synchronize

Work = Callable[[], object]
_ROUNDS = 3
_ALLOWANCE = 0.1  # seconds over each bound, for what does not grow with the bytes
_MOST_PINNED = 1 << 30


def quickest(subject: Subject, *works: Work) -> list[float]:
    """Return the least seconds that each function took, over a few rounds in which they run in turn."""
    rounds = []
    for _ in range(_ROUNDS):
        rounds.append([_seconds(subject, work) for work in works])
    return [min(readings) for readings in zip(*rounds, strict=True)]


def push(subject: Subject) -> Result:
    """Time a push, beside copying the adapter's tensors to the device."""
    tensors = [weight.detach().cpu() for weight in subject.trained()]
    with subject.engine() as engine:
        updates = [subject.packed(subject.adapter) for _ in range(_ROUNDS)]
        ours, plain = quickest(
            subject,
            lambda: engine.update_lora(updates.pop(0)),
            lambda: [tensor.to(subject.device, copy=True) for tensor in tensors],
        )
    return Result.judged(
        f"{_ms(ours)} with verification, beside {_ms(plain)} for .to() on its {len(tensors)} tensors",
        {"push_seconds": ours, "to_seconds": plain, "adapter_bytes": subject.adapter.nbytes},
        {"it takes over ten times as long as .to()": ours > 10 * plain + _ALLOWANCE},
    )


def sleep_and_wake(subject: Subject) -> Result:
    """Time sleep and wake, beside `.to()` and a copy from pinned memory."""
    subject.require_accelerator()
    with subject.engine() as engine:
        wake, sleep = quickest(subject, engine.wake, engine.sleep)
    subject.close_engine()
    to_device, to_host = _round_trip(subject)
    pinned = _pinned_copy(subject)
    return Result.judged(
        f"sleep {_ms(sleep)} beside {_ms(to_host)} for .to(); "
        f"wake {_ms(wake)} beside {_ms(to_device)} for .to() and {_ms(pinned)} for a pinned copy",
        {
            "sleep_seconds": sleep,
            "wake_seconds": wake,
            "to_host_seconds": to_host,
            "to_device_seconds": to_device,
            "pinned_copy_seconds": pinned,
        },
        {
            "sleep takes over half as long as .to()": sleep > to_host / 2 + _ALLOWANCE,
            "wake takes over twice as long as a pinned copy": wake > 2 * pinned + _ALLOWANCE,
        },
    )


def _round_trip(subject: Subject) -> list[float]:
    """Return the seconds that `.to()` takes to move the model to the device, and back to the host."""

    def move(device: torch.device | str) -> None:
        for module in components_of(subject.pipeline).values():
            torch.nn.Module.to(module, device)
        return_device_memory([subject.device])  # as sleep does, or a trainer could not have the memory

    try:
        return quickest(subject, functools.partial(move, subject.device), functools.partial(move, "cpu"))
    finally:
        move("cpu")


def _pinned_copy(subject: Subject) -> float:
    """Estimate the seconds for a pinned copy of the weights' bytes, from the time for a part of them."""
    source = torch.empty(min(subject.nbytes, _MOST_PINNED), dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=subject.device)
    (seconds,) = quickest(subject, lambda: target.copy_(source, non_blocking=True))
    return seconds * subject.nbytes / len(source)


def _seconds(subject: Subject, work: Work) -> float:
    synchronize([subject.device])
    start = time.perf_counter()
    work()
    synchronize([subject.device])
    return time.perf_counter() - start


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
