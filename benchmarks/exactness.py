"""Without invariance, how far `replay` is from the engine when a batch of 8 is replayed a sample at a time."""

from collections.abc import Iterator

import torch

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.timing import Row


@torch.no_grad()
def run(device: torch.device) -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        engine = rollout.Engine(models.sd3(device), device=device, dtype=dtype, batch_invariant=False)
        trainer = models.with_peft(torch.nn.Module.to(models.sd3(device).transformer, dtype), 32, models.ATTENTION)
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=0))
        inputs = {"max_sequence_length": 16}
        batch = engine.generate(rollout.Request("a", group_size=8, steps=2, seed=0, guidance_scale=1, inputs=inputs))
        singly = torch.cat([rollout.replay(trainer, batch, samples=row, rebatch=True) for row in range(8)])
        cut, whole = (
            (one.cpu() - batch.log_probs).abs().max().item() for one in (singly, rollout.replay(trainer, batch))
        )
        print(
            f"Largest log-prob gap in {dtype}: {whole:.2g} in the engine's batch, {cut:.2g} a sample at a time",
            flush=True,
        )
    yield from ()
