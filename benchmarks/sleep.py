"""Sleep and wake. Without a GPU, the simulated device gives bytes moved, and no times."""

import contextlib
import copy
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.releases import ROOT, checked_out
from benchmarks.timing import Row, interleave
from sleepwake import Sleeper

_RELEASE = "1b82998"


def run(device: torch.device) -> Iterator[Row]:
    yield from _against_the_release()
    pipeline = models.sd3(device)
    peer, model = (copy.deepcopy(pipeline.transformer) for _ in range(2))
    yield from _wake_after_push(pipeline, device)
    yield from _on_gpu(model, peer) if device.type == "cuda" else _bytes_moved(model, peer)


def _against_the_release() -> Iterator[Row]:
    with checked_out(_RELEASE) as release:
        if release is None:
            return
        ours, peer = _costs([ROOT, release], 7)
    for column, work in enumerate(("First sleep", "Wake from level 2")):
        mine, theirs = ([one[column] for one in side] for side in (ours, peer))
        yield Row(f"{work}, and a first touch", "the release", mine, theirs, target=2, unit="CPU-s a GiB")
    first, floor = ([one[column] for one in ours] for column in (0, 2))
    yield Row("First sleep, and a first touch", "a bare write to shared memory", first, floor, unit="CPU-s a GiB")


def _costs(folders: list[Path], rounds: int) -> list[list[list[float]]]:
    """For the `sleepwake` in each folder, each round's costs. They take turns, after one round to warm up."""
    command = [sys.executable, "-P", str(ROOT / "benchmarks" / "sleep_cost.py")]
    readings: dict[subprocess.Popen[str], list[list[float]]] = {}
    with contextlib.ExitStack() as stack:
        for folder in folders:
            # One thread, or torch's idle ones would spin and be counted.
            environment = {**os.environ, "PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
            )
            readings[stack.enter_context(process)] = []
        for _ in range(1 + rounds):
            for process, costs in readings.items():
                assert process.stdout
                print(file=process.stdin, flush=True)
                costs.append([float(cost) for cost in process.stdout.readline().split()])
    return [costs[1:] for costs in readings.values()]


def _wake_after_push(pipeline: Any, device: torch.device) -> Iterator[Row]:
    adapters = itertools.cycle([lora.Adapter.from_peft(models.adapted_copy(pipeline.transformer)) for _ in range(2)])
    versions, level = (
        itertools.count(),
        1 if device.type == "cuda" else 2,
    )  # on a CPU, level 1 has nothing to bring back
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
