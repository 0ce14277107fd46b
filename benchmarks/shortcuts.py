"""How far each shortcut moves a real model's pictures from the plain ones, with the same seeds."""

from collections.abc import Iterator
from typing import Any

import diffusers
import peft
import torch

import lora
import rollout
import weightsync
from benchmarks.timing import Row, keeping_shortcuts

MODEL = "google/ddpm-cifar10-32"
SCHEDULES = {10: (4, 6), 28: (4, 6)}  # steps: window


def run(device: torch.device) -> Iterator[Row]:
    """It prints distances, which have no peer."""
    engines = {}
    for names in ((), ("fold",), ("fold", "compile"), ("cache",), ("fold", "compile", "cache")):
        engines[names] = rollout.Engine(MODEL, device=device, shortcuts=names)
        engines[names].update_lora(weightsync.pack(_adapter(), version=0))
    plain = engines.pop(())
    for steps, window in SCHEDULES.items():
        ask: dict[str, Any] = {"group_size": 8, "steps": steps, "window": window, "seed": 0, "shared_noise": True}
        expected = plain.generate(rollout.Request(**ask)).media
        with keeping_shortcuts(*engines.values()):
            others = {"+".join(names): one.generate(rollout.Request(**ask)).media for names, one in engines.items()}
        others["no shortcut, but tail_steps=2"] = plain.generate(rollout.Request(**ask, tail_steps=2)).media
        others["another member of the group"] = expected.roll(1, 0)
        for name, media in others.items():
            gaps = (media.float() - expected).abs()
            print(f"{steps} steps, {name}: mean {gaps.mean():.2g}, largest {gaps.max():.0f} of 255", flush=True)
    yield from ()


def _adapter() -> lora.Adapter:
    """Random, and small enough that the model still makes pictures."""
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["to_q", "to_k", "to_v", "to_out.0"], lora_alpha=1, init_lora_weights=False)
    return lora.Adapter.from_peft(peft.get_peft_model(diffusers.DDPMPipeline.from_pretrained(MODEL).unet, config))
