"""Switching adapters, and what one costs a forward pass."""

import copy
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

import lora
from benchmarks import models, omni_peer
from benchmarks.timing import Row, interleave


def run(device: torch.device) -> Iterator[Row]:
    yield from _forward(device)
    yield from _switching(device)


def _switching(device: torch.device) -> Iterator[Row]:
    trainer = models.with_peft(models.published("Qwen-Image", device), *models.LAYOUTS["Qwen-Image"])
    manager = lora.Manager(models.published("Qwen-Image", device))
    for name in ("default", "old"):
        manager.add(name, lora.Adapter.from_peft(trainer))
    turns = {name: itertools.cycle(("default", "old")) for name in ("ours", "peft")}
    contenders = {
        "ours": lambda: manager.activate(next(turns["ours"])),
        "peft": lambda: trainer.set_adapter(next(turns["peft"])),
    }
    with tempfile.TemporaryDirectory() as folder:
        if omni_peer.AVAILABLE:
            omni_peer.save(trainer, folder)
            omni, numbers = omni_peer.OmniPeer(device), itertools.cycle((1, 2))
            contenders["omni"] = lambda: omni.activate(folder, next(numbers))
        trainer.add_adapter("old", trainer.peft_config["default"])
        times = interleave(contenders, 21, warm=2)
    yield Row("Switch adapters, 720 layers", "PEFT's `set_adapter`", times["ours"], times["peft"], 10)
    if "omni" in times:
        yield Row("Switch adapters, 720 layers", "vLLM-Omni's manager", times["ours"], times["omni"], 10)


def _forward(device: torch.device) -> Iterator[Row]:
    base = models.sd3(device).transformer
    contenders: dict[str, Any] = {"base": base, "peft": models.adapted_copy(base)}
    adapter = lora.Adapter.from_peft(contenders["peft"])
    for name in ("idle", "exact", "fused"):
        contenders[name] = copy.deepcopy(base)
        manager = lora.Manager(contenders[name], fused=name == "fused")
        manager.add("policy", adapter)
        manager.activate("policy", 0 if name == "idle" else 1)
    for model in contenders.values():  # the same base weights, so that where they lie in memory is no part of it
        for weight, shared in zip(
            (w for name, w in model.named_parameters() if "lora_" not in name), base.parameters(), strict=True
        ):
            weight.data = shared.data
    size = base.config.sample_size
    shapes = {
        "hidden_states": (4, 16, size, size),
        "encoder_hidden_states": (4, 32, 256),
        "pooled_projections": (4, 256),
        "timestep": (4,),
    }
    inputs = {name: torch.randn(shape, device=device, dtype=base.dtype) for name, shape in shapes.items()}
    with torch.no_grad():
        times = interleave(
            {name: lambda model=model: model(**inputs) for name, model in contenders.items()}, 100, warm=3
        )
    extra = {
        name: [one - plain for one, plain in zip(times[name], times["base"], strict=True)] for name in ("fused", "peft")
    }
    yield Row("Forward, no adapter active", "the base model", times["idle"], times["base"], 1 / 1.01)
    yield Row("Forward, exact mode", "PEFT", times["exact"], times["peft"], 1)
    yield Row("Forward, fused mode: time over the base's", "PEFT's", extra["fused"], extra["peft"], 2)
