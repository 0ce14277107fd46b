"""A whole GRPO iteration: sample a group, score it, train on its window, and give the sampler the new adapter."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.forked import TAIL, UNSHARED, Group, request
from benchmarks.timing import Row, interleave, keeping_shortcuts


class Trainer:
    def __init__(self, device: torch.device) -> None:
        self._pipeline, self._prompts, self._versions = models.sd3(device), models.prompts(), itertools.count()
        model = models.with_peft(self._pipeline.transformer, 32, models.ATTENTION)
        self._optimiser = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-5)

    def alone(self, **options: Any) -> None:
        """The model that samples is the one that trains, so there is nothing to push."""
        group = Group.sample(self._pipeline, next(self._prompts), **options)
        first = group.window[0]
        self._train(group.pictures(), torch.stack(group.log_probs, 1), lambda column: group.replay(first + column))

    def with_engine(self, engine: Any, **options: Any) -> None:
        engine.update_lora(weightsync.publish(lora.Adapter.from_peft(self._pipeline), version=next(self._versions)))
        engine.wake()
        batch = engine.generate(request(next(self._prompts), **options))
        engine.sleep()
        self._train(
            batch.media, batch.log_probs, lambda column: rollout.replay(self._pipeline, batch, steps=column)[:, 0]
        )

    def _train(self, pictures: Tensor, old: Tensor, replay: Callable[[int], Tensor]) -> None:
        scores = pictures[..., 0].float().mean((1, 2))
        advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
        for column in range(old.shape[1]):
            new = replay(column)
            ratio, advantage = (new - old[:, column].to(new.device)).exp(), advantages.to(new.device)
            (-torch.minimum(advantage * ratio, advantage * ratio.clamp(0.999, 1.001)).mean()).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()


def run(device: torch.device) -> Iterator[Row]:
    trainer = Trainer(device)
    contenders: dict[str, Callable[[], None]] = {
        "alone": trainer.alone,
        "their tail": lambda: trainer.alone(tail=TAIL),
        "their unshared": lambda: trainer.alone(**UNSHARED),
    }
    with contextlib.ExitStack() as stack:
        make = functools.partial(models.sd3, device)
        plain, quick = (stack.enter_context(rollout.launch(make, shortcuts=on)) for on in (False, True))
        contenders["plain"] = lambda: trainer.with_engine(plain)
        contenders["unshared"] = lambda: trainer.with_engine(plain, **UNSHARED)
        contenders["quick"] = lambda: trainer.with_engine(quick, tail_steps=len(TAIL))
        with keeping_shortcuts(quick):
            times = interleave(contenders, 7)
    loop, both = "a flow_grpo-style loop in one process", "... with shortcuts and `tail_steps=2`"
    yield Row("A whole iteration, on a Ray actor", loop, times["plain"], times["alone"], 1.5)
    yield Row(both, loop, times["quick"], times["alone"])
    yield Row(both, "that loop with the same tail", times["quick"], times["their tail"])
    yield Row(
        "An iteration with unshared noise and a window at step 1", loop, times["unshared"], times["their unshared"]
    )
