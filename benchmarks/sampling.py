"""Samples and their old log-probs for one GRPO step, from an engine that has the peer's adapter."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.forked import GROUP, STEPS, TAIL, TOKENS, UNSHARED, WINDOW, Group, request
from benchmarks.timing import Row, interleave, keeping_shortcuts

LOOP, STOCK = "a diffusers and PEFT loop that keeps log-probs", "the stock pipeline, with no log-probs"


def run(device: torch.device) -> Iterator[Row]:
    yield from sd3(device)
    yield from wan(device)


def sd3(device: torch.device) -> Iterator[Row]:
    """With no classifier-free guidance. Each reading with shortcuts follows a push, so it pays for folding."""
    stock, prompts = models.sd3(device), models.prompts()
    adapter = lora.Adapter.from_peft(models.with_peft(stock.transformer, 32, models.ATTENTION))
    plain, quick = (rollout.Engine(models.sd3(device), device=device, shortcuts=on) for on in (False, True))
    plain.update_lora(weightsync.pack(adapter, version=0))
    next(weight for weight in stock.transformer.parameters() if weight.requires_grad).data[0, 0] += 1e-3
    other = lora.Adapter.from_peft(stock.transformer)
    updates = (weightsync.pack(one, version=at) for at, one in enumerate(itertools.cycle((other, adapter))))

    def push() -> None:
        quick.update_lora(next(updates))

    def ours(engine: rollout.Engine, **options: Any) -> Callable[[], Any]:
        return lambda: engine.generate(request(next(prompts), **options))

    @torch.no_grad()
    def recomputing() -> Any:
        group = Group.sample(stock, next(prompts))
        return group.pictures(), [group.replay(step) for step in range(*WINDOW)]

    call = {"num_inference_steps": STEPS, "guidance_scale": 1, "max_sequence_length": TOKENS, "output_type": "np"}
    contenders = {
        "window": ours(plain),
        "keeps": lambda: Group.sample(stock, next(prompts)).pictures(),
        "recomputes": recomputing,
        "quick": ours(quick),
        "tail": ours(plain, tail_steps=len(TAIL)),
        "quick tail": ours(quick, tail_steps=len(TAIL)),
        "their tail": lambda: Group.sample(stock, next(prompts), TAIL).pictures(),
        "unshared": ours(plain, **UNSHARED),
        "their unshared": lambda: Group.sample(stock, next(prompts), **UNSHARED).pictures(),
        "all": ours(plain, window=None, shared_noise=False),
        "stock": lambda: stock(next(prompts), num_images_per_prompt=GROUP, **call),
    }
    with keeping_shortcuts(quick):
        times = interleave(contenders, 9, before={"quick": push, "quick tail": push})
    work, both = "Windowed GRPO samples", "... with shortcuts and `tail_steps=2`"
    yield Row(work, LOOP, times["window"], times["keeps"], 1.7)
    yield Row(work, "one that recomputes them", times["window"], times["recomputes"], 1.7)
    yield Row("... with shortcuts", LOOP, times["quick"], times["keeps"])
    yield Row("... with `tail_steps=2`", LOOP, times["tail"], times["keeps"])
    yield Row(both, LOOP, times["quick tail"], times["keeps"], 2.5)
    yield Row(both, "that loop with the same tail", times["quick tail"], times["their tail"], 1.9)
    yield Row("Unshared noise and a window at step 1", LOOP, times["unshared"], times["their unshared"])
    several = {
        "ours": lambda: plain.generate(request(list(itertools.islice(prompts, 4)))),
        "loop": lambda: [Group.sample(stock, next(prompts)).pictures() for _ in range(4)],
    }
    four = interleave(several, 5)
    yield Row(f"{work} of four prompts", LOOP, four["ours"], four["loop"])
    yield Row("Every step stochastic, SD3", STOCK, times["all"], times["stock"], 1)


def wan(device: torch.device) -> Iterator[Row]:
    """Time guided video with every step stochastic, where the engine does the stock pipeline's own arithmetic."""
    stock, engine, prompts = models.wan(device), rollout.Engine(models.wan(device), device=device), models.prompts()
    adapter = lora.Adapter.from_peft(models.with_peft(stock.transformer, 32, models.ATTENTION[:4]))
    engine.update_lora(weightsync.pack(adapter, version=0))
    size: dict[str, Any] = {"height": 128, "width": 128, "guidance_scale": 4.5}
    ask = {"group_size": 2, "steps": STEPS, "seed": 0, "inputs": {"num_frames": 13}, **size}
    call = {"num_videos_per_prompt": 2, "num_inference_steps": STEPS, "num_frames": 13, "output_type": "np", **size}
    contenders = {
        "ours": lambda: engine.generate(rollout.Request(next(prompts), **ask)),
        "stock": lambda: stock(next(prompts), **call),
    }
    times = interleave(contenders, 5)
    yield Row("Every step stochastic, Wan with guidance, 256 tokens", STOCK, times["ours"], times["stock"], 1.1)
