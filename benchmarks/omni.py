"""The vllm-omni back end beside the diffusers one: a large push, and how far its log-probs are from a trainer's."""

import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.timing import Row, Work, interleave
from tests.support import engines, tiny

_OMNI: dict[str, Any] = {
    "backend": "vllm-omni",
    "enforce_eager": True,
    "engine_backend": "tests.support.omni_spy.NoWarmUp",
}


def run(device: torch.device) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _pushes(folder, device)
        for name, dtype in itertools.product(("qwen", "sd35", "flux", "wan"), (torch.float32, torch.bfloat16)):
            _print_gap(name, dtype, f"{folder}/{name}", device)


def _pushes(folder: str, device: torch.device) -> Iterator[Row]:
    """Qwen-Image's 720 adapted layers, made narrow so that the engines load, at a rank that gives its 304 MiB."""
    pipeline = tiny.make("qwen", num_layers=60, attention_head_dim=32, axes_dims_rope=(8, 12, 12))
    pipeline.save_pretrained(folder)
    trainer = models.with_peft(pipeline.transformer.bfloat16(), 1152, models.LAYOUTS["Qwen-Image"][1])
    first = lora.Adapter.from_peft(trainer)
    next(weight for weight in trainer.parameters() if weight.requires_grad).data += 1
    adapters = first, lora.Adapter.from_peft(trainer)
    work = f"Push to vLLM-Omni: {2 * len(first.ranks):,} tensors, {first.nbytes / 2**20:.0f} MiB"
    with rollout.Engine(folder, device=device, dtype="bfloat16") as theirs:
        peer = _pusher(theirs, adapters)
        for ranks in (1, 2) if device.type == "cpu" or torch.cuda.device_count() > 1 else (1,):
            with rollout.Engine(folder, tensor_parallel_size=ranks, **_OMNI) as ours:
                times = interleave({"ours": _pusher(ours, adapters), "peer": peer}, 15, warm=3)
            label = work if ranks == 1 else "... on two tensor-parallel ranks"
            yield Row(label, "the diffusers back end", times["ours"], times["peer"], 1 / 2)


def _pusher(engine: Any, adapters: tuple[lora.Adapter, ...]) -> Work:
    updates = (weightsync.pack(one, version=version) for version, one in enumerate(itertools.cycle(adapters)))
    return lambda: engine.update_lora(next(updates))


@torch.no_grad()
def _print_gap(name: str, dtype: torch.dtype, folder: str, device: torch.device) -> None:
    made = tiny.make(name).to(dtype)  # vLLM-Omni leaves some text encoders in the dtype that is stored
    made.save_pretrained(folder)
    stored = type(made.transformer).from_pretrained(folder, subfolder="transformer", dtype=dtype)
    torch.manual_seed(0)
    trainer = models.with_peft(torch.nn.Module.to(stored, device), 4, models.ATTENTION)
    with rollout.Engine(folder, dtype=dtype, **_OMNI) as engine:
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=0))
        batch = engine.generate(engines.request(name, sampler="flow", steps=10, group_size=4))
    gaps = (rollout.replay(trainer, batch).cpu() - batch.log_probs).abs()
    print(
        f"Log-prob gap from vLLM-Omni, {name} in {dtype}: median {gaps.quantile(0.5):.2g}, largest {gaps.max():.2g}, "
        f"over 1e-5 in {(gaps > 1e-5).float().mean():.0%} and over 1e-4 in {(gaps > 1e-4).float().mean():.0%} "
        f"of {gaps.numel()} steps",
        flush=True,
    )
