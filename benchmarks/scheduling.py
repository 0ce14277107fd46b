"""What the scheduler costs, beside the same executor called directly, and what sharing batches gains."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.forked import GROUP, STEPS, TOKENS, WINDOW
from benchmarks.timing import Row, interleave
from rollout.backends.executor import Executor
from rollout.backends.start import start_executor
from rollout.config import EngineConfig
from rollout.runtime.updates import take_update_here
from rollout.runtime.work import BatchRows, Control, GenerateCall, Share, Work

DIRECT = "the executor, called directly"


def _request(**fields: Any) -> rollout.Request:
    common: dict[str, Any] = {"group_size": GROUP, "steps": STEPS, "seed": 0, "guidance_scale": 1}
    return rollout.Request("a cat", **common | fields, inputs={"max_sequence_length": TOKENS})


def _adapter(device: torch.device, seed: int) -> lora.Adapter:
    transformer = models.sd3(device).transformer
    torch.manual_seed(seed)
    return lora.Adapter.from_peft(models.with_peft(transformer, 32, models.ATTENTION))


def _directly(executor: Executor, request: rollout.Request) -> object:
    call, stack = GenerateCall.of(request, None), executor.state.resolve(request.scales, None)
    control = Control({call.ticket.call}, set())
    _, inputs = executor.prepare(request, Share(call.ticket, call.samples, request.size, stack), control)
    rows = BatchRows(call.ticket.call, 0, call.samples, request.group_size)
    return executor.run(Work([[rows]], stack), inputs, control)


def run(device: torch.device) -> Iterator[Row]:
    yield from _overhead(device)
    yield _sharing(device)


def _overhead(device: torch.device) -> Iterator[Row]:
    engine = rollout.Engine(models.sd3(device), device=device)
    executor = start_executor(EngineConfig.of(models.sd3(device), device=device))
    adapters = [_adapter(device, seed) for seed in range(2)]
    updates = [weightsync.pack(adapter, version=0) for adapter in adapters]
    ours, theirs = itertools.cycle(updates), itertools.cycle(updates)
    pushes = {
        "engine": lambda: engine.update_lora(next(ours), rewind=True),
        "direct": lambda: take_update_here(executor, next(theirs), rewind=True),
    }
    times = interleave(pushes, 101, warm=3)
    yield Row(f"Update in process, {adapters[0].nbytes / 2**20:.0f} MiB", DIRECT, times["engine"], times["direct"])

    request = _request(window=WINDOW, shared_noise=True)
    contenders = {
        "blocking": lambda: engine.generate(request),
        "submitted": lambda: engine.submit.generate(request).result(),
        "direct": lambda: _directly(executor, request),
    }
    times = interleave(contenders, 31)
    yield Row("GRPO samples through `generate`", DIRECT, times["blocking"], times["direct"], 1 / 1.02)
    yield Row("... through `submit`", DIRECT, times["submitted"], times["direct"], 1 / 1.02)


def _sharing(device: torch.device) -> Row:
    engine = rollout.Engine(models.sd3(device), device=device, max_batch_size=GROUP)
    singles = [_request(group_size=1, steps=2, seed=seed) for seed in range(32)]

    def together() -> None:
        for pending in [engine.submit.generate(single) for single in singles]:
            pending.result()

    times = interleave({"many": together, "one": lambda: engine.generate(_request(group_size=32, steps=2))}, 7)
    return Row("32 requests of one sample", "one request of 32", times["many"], times["one"])
