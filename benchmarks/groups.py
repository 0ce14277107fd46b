"""How a group's own cost grows with its replicas: up to 8 real ones, and up to 256 fakes behind a real coordinator.

The real ones serve a tiny model on the CPU, so that what is timed is the group and not the model.
"""

import asyncio
import collections
import functools
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import torch

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.timing import Row, Work, interleave
from rollout.cluster.group import NAMESPACE
from tests.support import tiny, virtual_time
from tests.support.fake_replicas import FakeGroup
from weightsync.on_ray.connection import connected_ray

REAL, FAKE = (2, 4, 8), (1, 8, 32, 256)
PUSH, SINGLE, SPREAD = "Push", "A request of one sample", "A request with a sample for each"
MANY, MERGED = "A request for each", "Four invariant requests for each"
_CALLS = 10  # in one reading of CPU time, as asking a coordinator for its own takes some


def run(device: torch.device) -> Iterator[Row]:
    yield from _fakes()
    with tempfile.TemporaryDirectory() as folder:
        yield from _real(folder)


def _beside_fewer(work: str, ours: list[float], replicas: str, theirs: list[float], times: int, of: str) -> Row:
    """Beside linear growth, or for work that only one replica has to do, beside none."""
    if work.startswith(SINGLE):
        return Row(f"{work}, {replicas}", f"its cost with {of}", ours, theirs)
    return Row(f"{work}, {replicas}", f"{times} times its cost with {of}", ours, [times * one for one in theirs])


def _real(folder: str) -> Iterator[Row]:
    """One group grows, beside another that keeps its one replica."""
    pipeline = tiny.make("ddpm")
    pipeline.save_pretrained(folder)
    trainer = models.with_peft(pipeline.unet, 4, ["to_q", "to_v"])
    options: dict[str, Any] = {"device": "cpu", "threads": 1}
    with rollout.launch(folder, **options) as one, rollout.launch(folder, **options) as many:
        of_one = _verbs(one, 1, trainer)
        for replicas in REAL:
            many.add_replicas(replicas - len(many.actors))
            for work, verb in _verbs(many, replicas, trainer).items():
                times = interleave({"many": verb, "one": of_one[work]}, 41, warm=3)
                yield _beside_fewer(work, times["many"], f"{replicas} replicas", times["one"], replicas, "one")
                if replicas == REAL[-1]:
                    yield from _cpu_rows(work, [(many, verb), (one, of_one[work])], replicas)


def _verbs(group: rollout.EngineGroup, replicas: int, trainer: Any) -> dict[str, Work]:
    def push() -> None:
        next(weight for weight in trainer.parameters() if weight.requires_grad).data += 1e-3
        group.update_lora(weightsync.publish(lora.Adapter.from_peft(trainer), version=next(_versions)))

    def generate(size: int) -> None:
        group.generate(rollout.Request(group_size=size, steps=2, seed=0))

    return {PUSH: push, SINGLE: functools.partial(generate, 1), SPREAD: functools.partial(generate, replicas)}


_versions = itertools.count()


def _cpu_rows(work: str, sides: list[tuple[rollout.EngineGroup, Work]], replicas: int) -> Iterator[Row]:
    """Replicas that share cores wait for each other, so this is the part that more cores would leave."""
    rounds = [[_cpu_time(group, verb) for group, verb in sides] for _ in range(7)]
    for process in ("launcher", "coordinator"):
        many, one = ([spent[process] for spent in side] for side in zip(*rounds, strict=True))
        yield _beside_fewer(f"{work}: the {process}'s CPU time", many, f"{replicas} replicas", one, replicas, "one")


def _cpu_time(group: rollout.EngineGroup, verb: Work) -> dict[str, float]:
    """Milliseconds a call."""
    ray = connected_ray()
    coordinator = ray.get_actor(group.name, namespace=NAMESPACE)

    def clocks() -> dict[str, float]:
        theirs = ray.get(coordinator.__ray_call__.remote(lambda _: time.process_time()))
        return {"launcher": time.process_time(), "coordinator": theirs}

    before = clocks()
    for _ in range(_CALLS):
        verb()
    return {process: 1000 * (now - before[process]) / _CALLS for process, now in clocks().items()}


def _fakes() -> Iterator[Row]:
    readings = virtual_time.run(_time_fakes())
    fewer, most = FAKE[-2:]
    for work, by_size in readings.items():
        medians = ", ".join(f"{statistics.median(times):.3g} ms with {size}" for size, times in by_size.items())
        print(f"{work}, on fake replicas: {medians}", flush=True)
        yield _beside_fewer(work, by_size[most], f"{most} fakes", by_size[fewer], most // fewer, str(fewer))


async def _time_fakes() -> dict[str, dict[int, list[float]]]:
    """CPU time, of the coordinator and its fakes. The clock is virtual, so no pulse or lull is in a reading."""
    verbs = {size: await _fake_verbs(size) for size in FAKE}
    readings: dict[str, dict[int, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    gc.collect()
    gc.freeze()  # or a collection would walk all of torch, in one reading or another
    for work, _, size in itertools.product(verbs[1], range(9), FAKE):
        start = time.process_time()
        await verbs[size][work]()
        readings[work][size].append(1000 * (time.process_time() - start))
    gc.unfreeze()
    return readings


async def _fake_verbs(replicas: int) -> dict[str, Callable[[], Awaitable[Any]]]:
    plain, merging = FakeGroup(), FakeGroup(merges=True, max_batch_size=4)
    for group in (plain, merging):
        await group.send("add_replicas", replicas, None, None)
        await group.push(next(_versions))
    return {
        PUSH: lambda: plain.push(next(_versions)),
        SINGLE: lambda: plain.generate(1),
        SPREAD: lambda: plain.generate(replicas),
        MANY: lambda: asyncio.gather(*(plain.generate(1) for _ in range(replicas))),
        MERGED: lambda: asyncio.gather(*(merging.generate(1) for _ in range(4 * replicas))),
    }
