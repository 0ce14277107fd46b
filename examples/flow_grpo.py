"""Flow-GRPO, with clipping and a KL term against the base model, on SD3, Flux, Qwen-Image or Wan.

The trainer and the engine take turns on one card, which needs room for the larger of the two.
"""

import argparse
import json
from typing import Any

import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig, get_peft_model

import lora
import rollout
import sleepwake
import weightsync

PROMPTS = ["a lighthouse at dusk", "a bowl of fruit"]
GROUP = 8
EPOCHS = 2  # the second is off-policy, which is what clipping is for
CLIP = 1e-3
KL_WEIGHT = 0.01


def reward(media: torch.Tensor, prompts: list[Any]) -> torch.Tensor:
    """Put your own here. This one likes red."""
    red, green, blue = (media.float() / 255).flatten(1, -2).mean(1).unbind(-1)
    return red - (green + blue) / 2


def main(model: str, iterations: int, rate: float, dtype: str, request: dict[str, Any], output: str) -> list[float]:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    trainer = DiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype))
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"])
    # Only the denoisers go to the device: replay needs no text encoder or VAE.
    parts = {name: module for name, module in trainer.components.items() if module and name.startswith("transformer")}
    denoisers = [get_peft_model(module, config) for module in parts.values()]
    for module in parts.values():
        module.enable_gradient_checkpointing()
    base = sleepwake.Sleeper(parts, device=device, keep_trainable=True)  # the LoRA is on the device from here on
    weights = [weight for denoiser in denoisers for weight in denoiser.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(weights, lr=rate, eps=1e-12)
    history = []

    with rollout.launch(model, dtype=dtype, max_batch_size=GROUP, asleep=True) as engine:
        for version in range(iterations):
            base.sleep()
            engine.update_lora(weightsync.publish(lora.Adapter.from_peft(trainer), version=version))
            engine.wake()
            asked = {"steps": 10, "window": (1, 3), "shared_noise": True, **request}
            batch = engine.generate(
                rollout.Request(PROMPTS, group_size=GROUP, seed=version, min_version=version, **asked)
            )
            engine.sleep()
            base.wake()

            scores = reward(batch.media, batch.prompts).view(-1, GROUP)
            advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).to(device)
            for _ in range(EPOCHS):
                # One of the engine's batches and one step at a time: exact, in bounded memory.
                for part, advantage in zip(batch.batches(), advantages, strict=True):
                    for step in part.stochastic.all(0).nonzero().flatten().tolist():
                        loss(trainer, denoisers, part, step, advantage[:, None]).backward()
                optimiser.step()
                optimiser.zero_grad()
            history.append(scores.mean().item())
            print(f"version {version}  reward {history[-1]:+.4f}", flush=True)
    lora.Adapter.from_peft(trainer).save(output)
    return history


def loss(trainer: Any, denoisers: list[Any], part: rollout.Rollout, step: int, advantage: torch.Tensor) -> torch.Tensor:
    for denoiser in denoisers:
        denoiser.disable_adapter_layers()
    with torch.no_grad():
        base = rollout.replay(trainer, part, steps=step, moments=True)
    for denoiser in denoisers:
        denoiser.enable_adapter_layers()
    policy = rollout.replay(trainer, part, steps=step, moments=True)
    ratio = (policy.log_probs - part.log_probs[:, [step]].to(advantage.device)).exp()
    surrogate = torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - CLIP, 1 + CLIP))
    divergence = (policy.means - base.means).square().flatten(2).mean(2) / (2 * policy.stds**2)
    return (KL_WEIGHT * divergence - surrogate).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--request", type=json.loads, default={}, help='fields of the Request, as {"height": 512}')
    parser.add_argument("--output", default="adapter")
    main(**vars(parser.parse_args()))
