"""Sleep and wake. Without a GPU, the simulated device gives bytes moved, and no times."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import lora
import rollout
import weightsync
from benchmarks import models, sleep_cost
from benchmarks.timing import Row, interleave
from sleepwake import Sleeper


def run(device: torch.device) -> Iterator[Row]:
    yield from sleep_cost.rows()
    pipeline = models.sd3(device)
    peer, model = (copy.deepcopy(pipeline.transformer) for _ in range(2))
    yield from _wake_after_push(pipeline, device)
    yield from _on_gpu(model, peer) if device.type == "cuda" else _bytes_moved(model, peer)


def _wake_after_push(pipeline: Any, device: torch.device) -> Iterator[Row]:
    adapters = itertools.cycle([lora.Adapter.from_peft(models.adapted_copy(pipeline.transformer)) for _ in range(2)])
    versions = itertools.count()
    level = 1 if device.type == "cuda" else 2  # on a CPU, level 1 has nothing to bring back
    with rollout.Engine(pipeline, device=device) as engine:

        def sleep_and_push() -> None:
            engine.sleep(level)
            engine.update_lora(weightsync.pack(next(adapters), version=next(versions)))

        before = {"pushed": sleep_and_push, "plain": lambda: engine.sleep(level)}
        times = interleave({"pushed": engine.wake, "plain": engine.wake}, 31, before)
    yield Row(f"Wake from level {level} after a push", "with no push", times["pushed"], times["plain"], 1 / 1.05)


def _cycle(sleeper: Sleeper) -> None:
    sleeper.sleep()
    sleeper.wake()


def _round_trip(model: nn.Module) -> None:
    model.to("cpu")
    torch.cuda.empty_cache()  # as sleep does, or the trainer could not have the memory
    model.to("cuda")


def _on_gpu(model: nn.Module, peer: nn.Module) -> Iterator[Row]:
    sleeper = Sleeper(model)
    pinned = torch.empty(sleeper.memory()["device"], dtype=torch.uint8, pin_memory=True)
    target = pinned.cuda()
    contenders = {
        "cycle": lambda: _cycle(sleeper),
        "to": lambda: _round_trip(peer),
        "wake": sleeper.wake,
        "copy": lambda: target.copy_(pinned, non_blocking=True),
    }
    times = interleave(contenders, 9, {"wake": sleeper.sleep})
    yield Row("Sleep and wake", '`.to("cpu")` and back', times["cycle"], times["to"], 3)
    yield Row("Wake", "one pinned copy", times["wake"], times["copy"], 0.9)


def _bytes_moved(model: nn.Module, peer: nn.Module) -> Iterator[Row]:
    from tests.support import simdevice

    sleeper, moved = Sleeper(model.to("sim")), []
    peer.to("sim")
    _cycle(sleeper)
    for cycle in (lambda: _cycle(sleeper), lambda: peer.to("cpu").to("sim")):
        before = simdevice.counters()
        cycle()
        counts = simdevice.counters() - before
        moved.append([(counts.to_device_bytes + counts.to_host_bytes) / 2**20])
    yield Row("Sleep and wake: bytes moved, simulated device", '`.to("cpu")` and back', moved[0], moved[1], 2, "MiB")
