"""Weights that are not LoRA, pushed asleep and awake."""

import itertools
from collections.abc import Callable

import torch

from lora.names import denoisers_of
from rollout.check.result import Result, size
from rollout.check.subject import Subject
from weightsync import pack_weights

_CHANGED = 8  # matrices of each denoiser


def round_trip(subject: Subject) -> Result:
    """The last push puts the model's own values back."""
    own: dict[str, torch.Tensor] = {}
    for component, denoiser in denoisers_of(subject.pipeline).items():
        matrices = [(name, weight) for name, weight in denoiser.named_parameters() if weight.dim() > 1]
        own |= {f"{component}.{name}": weight.to("cpu", copy=True) for name, weight in matrices[-_CHANGED:]}
    halved, versions, request = {name: weight / 2 for name, weight in own.items()}, itertools.count(), subject.request()
    with subject.serving() as engine:
        before = engine.generate(request)
        engine.sleep()
        try:
            update = pack_weights(halved, version=next(versions))
            taken = _taken_by(lambda: engine.update_weights(update), subject.device)
            engine.wake()
            batches = [engine.generate(request)]
            for weights in (own, halved):
                engine.update_weights(pack_weights(weights, version=next(versions)))
                batches.append(engine.generate(request))
        finally:
            engine.update_weights(pack_weights(own, version=next(versions)))
    pushed_asleep, restored, pushed_awake = batches
    return Result.judged(
        f"{len(own)} changed; {size(taken)} of device memory was taken asleep",
        {"device_bytes": taken},
        {
            "a push during sleep took device memory": taken > 0,
            "the push changed no output": subject.same(before, pushed_asleep),
            "the old values did not bring back the old output": not subject.same(before, restored),
            "the output is not that of a push while awake": not subject.same(pushed_asleep, pushed_awake),
        },
    )


def _taken_by(work: Callable[[], object], device: torch.device) -> int:
    """The most device memory that it held. On a CPU there is none."""
    if device.type == "cpu":
        work()
        return 0
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    work()
    return torch.accelerator.max_memory_allocated(device) - before
