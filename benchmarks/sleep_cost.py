"""What a sleep and a wake cost the host, in CPU-seconds a GiB."""

import tempfile
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.timing import Row
from sleepwake import Sleeper

_PAGE = 4096


def _model() -> nn.Module:
    """1 GiB in bf16, in layers of 8 MiB. The values are one tile of noise, which is quick to make."""
    layers = (nn.Linear(2048, 2048, device="meta", dtype=torch.bfloat16) for _ in range(128))
    model = nn.Sequential(*layers).to_empty(device="cpu").requires_grad_(False)
    noise = torch.randn(1 << 23).bfloat16()  # unseeded, so that no other process holds a twin
    for number, weight in enumerate(model.parameters()):
        weight.view(-1).copy_(noise[number : number + weight.numel()])
    return model


def _touch(model: nn.Module) -> int:
    """Read a byte of each page, so that faults left for the first forward pass are counted."""
    return sum(int(weight.view(-1).view(torch.uint8).numpy()[::_PAGE].sum()) for weight in model.parameters())


def _cost(model: nn.Module, work: Callable[[], object], expected: int) -> float:
    start = time.process_time()
    work()
    assert _touch(model) == expected
    return _per_gib(model, start)


def _floor(model: nn.Module) -> float:
    """The least that a shared host copy can cost: its bytes into new shared memory, neither hashed nor mapped."""
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        start = time.process_time()
        for weight in model.parameters():
            file.write(weight.view(torch.uint8).numpy().data)
        return _per_gib(model, start)


def _per_gib(model: nn.Module, start: float) -> float:
    return (time.process_time() - start) * 2**30 / sum(weight.nbytes for weight in model.parameters())


def _measure() -> tuple[float, ...]:
    model = _model()
    expected = _touch(model)
    _floor(model)  # a virtual machine's host takes back idle pages, and the first write to them can cost triple
    floor = _floor(model)
    with tempfile.TemporaryDirectory() as folder:
        sleeper = Sleeper(model, directory=folder)
        first = _cost(model, sleeper.sleep, expected)
        sleeper.sleep(2)
        wake = _cost(model, sleeper.wake, expected)
        sleeper.close()
    return first, wake, floor


def rows() -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or torch's idle ones would spin and be counted
    _measure()  # to warm up
    first, wake, floor = (list(costs) for costs in zip(*(_measure() for _ in range(7)), strict=True))
    torch.set_num_threads(threads)
    for work, costs in (("First sleep", first), ("Wake from level 2", wake)):
        yield Row(f"{work}, and a first touch", "a bare write to shared memory", costs, floor, unit="CPU-s a GiB")
