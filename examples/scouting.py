"""Scouting, after Sol-RL (arXiv 2604.06916): rank many seeds in a few steps, and sample only the extremes in full.

With no added noise a seed decides most of its picture, so a rough picture is enough to rank it. The paper also scouts
in FP4, which is left out, and trains with DiffusionNFT. The loss here is a short form of diffusion_art.py's.
Flow-GRPO's would not do: it learns from the noise that the steps add, and scouting chooses only the starting noise.
"""

import argparse
import dataclasses
import json
from typing import Any

import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig, get_peft_model

import lora
import rollout
import weightsync

PROMPTS = ["a lighthouse at dusk", "a bowl of fruit"]
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "proj_out", "time_emb_proj"]
SCOUTS, SCOUT_STEPS = 16, 4  # for each prompt; the paper has 96 in 6 steps
KEPT = 2  # of the worst, and as many of the best; the paper has 12


def reward(media: torch.Tensor, prompts: list[Any]) -> torch.Tensor:
    """Put your own here. This one likes red."""
    red, green, blue = (media.float() / 255).flatten(1, -2).mean(1).unbind(-1)
    return red - (green + blue) / 2


def extremes(engine: rollout.Engine, request: rollout.Request) -> rollout.Rollout:
    """Sample only those members of each group whose scouts were the worst and the best."""
    scouts = engine.generate(dataclasses.replace(request, steps=SCOUT_STEPS, window=(0, 0), keep_predictions=False))
    ranked = reward(scouts.media, scouts.prompts).view(request.groups, -1).argsort(1)
    members = torch.cat([ranked[:, :KEPT], ranked[:, -KEPT:]], 1)
    chosen = members + request.group_size * torch.arange(request.groups)[:, None]
    return engine.generate(request, samples=sorted(chosen.flatten().tolist()))  # each starts from its scout's noise


def main(model: str, iterations: int, rate: float, dtype: str, request: dict[str, Any], output: str) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    pipeline = DiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype))
    denoiser = pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer
    trainer = get_peft_model(denoiser.to(device), LoraConfig(r=8, lora_alpha=16, target_modules=LAYERS))
    optimiser = torch.optim.Adam([weight for weight in trainer.parameters() if weight.requires_grad], lr=rate)
    asked = {"prompts": PROMPTS if hasattr(pipeline, "encode_prompt") else None, "steps": 10, **request}

    with rollout.Engine(model, like=trainer, max_batch_size=8) as engine:
        for version in range(iterations):
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=version))
            engine.wake()
            batch = extremes(
                engine, rollout.Request(group_size=SCOUTS, eta=0, keep_predictions=True, seed=version, **asked)
            )
            engine.sleep()
            batch = batch.with_columns(reward=reward(batch.media, batch.prompts))  # the scouts' scores only ranked
            for label in batch.group.unique():
                group = batch[batch.group == label]
                for step in range(group.predictions.shape[1]):
                    loss(trainer, group, step).backward()
            optimiser.step()
            optimiser.zero_grad()
            print(f"version {version}  reward of the extremes {batch.columns['reward'].mean():+.4f}", flush=True)
    lora.Adapter.from_peft(trainer).save(output)


def loss(trainer: Any, group: rollout.Rollout, step: int) -> torch.Tensor:
    """Move one step's predictions along the direction from the group's worse pictures to its better ones."""
    scores = group.columns["reward"]
    better = (scores - scores.mean()) @ group.final_latents.flatten(1)
    better /= better.square().mean().sqrt().clamp(min=1e-12)
    target = group.predictions[:, step].flatten(1) - better  # a prediction points away from the picture
    new = rollout.replay(trainer, group, steps=[step], moments=True).predictions.flatten(1)
    return group.sigmas[0, step].item() * (new - target.to(new.device)).square().mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--request", type=json.loads, default={}, help='fields of the Request, as {"height": 512}')
    parser.add_argument("--output", default="adapter")
    main(**vars(parser.parse_args()))
