"""DiffusionNFT on SD3, Flux, Qwen-Image or Wan: sample clean images from an `old` adapter, and learn by flow matching.

It needs no log-probs, so it uses the deterministic second-order sampler and keeps no trajectory.
The trainer and an engine on Ray take turns on one card, which needs room for the larger of the two.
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
LEVELS = 3  # noise levels to train on for each sample
BETA = 1.0  # how far the positive and negative policies stand from the old one
DECAY = 0.5  # of the old adapter's moving average


def reward(media: torch.Tensor, prompts: list[Any]) -> torch.Tensor:
    """Put your own here. This one likes red."""
    red, green, blue = (media.float() / 255).flatten(1, -2).mean(1).unbind(-1)
    return red - (green + blue) / 2


def main(model: str, iterations: int, rate: float, dtype: str, request: dict[str, Any], output: str) -> list[float]:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    trainer = DiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype))
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"])
    parts = {name: module for name, module in trainer.components.items() if module and name.startswith("transformer")}
    denoisers = [get_peft_model(module, config) for module in parts.values()]
    pairs = []  # each weight of the policy, with its twin in the old adapter
    for denoiser in denoisers:
        denoiser.add_adapter("old", config)
        denoiser.enable_gradient_checkpointing()
        named = dict(denoiser.named_parameters())
        pairs += [
            (weight, named[name.replace(".default.", ".old.")]) for name, weight in named.items() if ".default." in name
        ]
    base = sleepwake.Sleeper(parts, device=device, keep_trainable=True)  # both adapters are on the device from here on
    optimiser = torch.optim.Adam([weight for weight, _ in pairs], lr=rate)
    history = []

    with rollout.launch(model, like=trainer, max_batch_size=GROUP, asleep=True) as engine:
        for version in range(iterations):
            base.sleep()
            for weight, old in pairs:
                old.data = torch.lerp(weight.data, old.data.to(weight.dtype), DECAY if version else 0.0)
            engine.update_lora(weightsync.publish(lora.Adapter.from_peft(trainer, "old"), version=version, name="old"))
            engine.wake()
            asked = {"steps": 10, "sampler": "dpm2", "window": (0, 0), "adapter": "old", **request}
            batch = engine.generate(
                rollout.Request(PROMPTS, group_size=GROUP, seed=version, min_version=version, **asked)
            )
            engine.sleep()
            base.wake()

            scores = reward(batch.media, batch.prompts)
            goodness = 0.5 + 0.5 * batch.advantages(scores, std="batch").clamp(-1, 1)
            for part in batch.with_columns(goodness=goodness).batches():
                for _ in range(LEVELS):
                    loss(trainer, denoisers, part, part.columns["goodness"].to(device)).backward()
            optimiser.step()
            optimiser.zero_grad()
            history.append(scores.mean().item())
            print(f"version {version}  reward {history[-1]:+.4f}", flush=True)
    lora.Adapter.from_peft(trainer).save(output)
    return history


def loss(trainer: Any, denoisers: list[Any], part: rollout.Rollout, good: torch.Tensor) -> torch.Tensor:
    """Good samples pull the policy toward their own velocity, and bad ones push it away."""
    clean, sigma = part.final_latents.to(good.device), 0.3 + 0.7 * torch.rand(()).item()
    noise = torch.randn_like(clean)
    predictions = {}
    for name in ("old", "default"):
        for denoiser in denoisers:
            denoiser.set_adapter(name)
        with torch.set_grad_enabled(name == "default"):
            predictions[name] = rollout.predict(trainer, part, torch.lerp(clean, noise, sigma), sigma)
    miss, change = predictions["old"] - (noise - clean), BETA * (predictions["default"] - predictions["old"])
    positive, negative = ((miss + sign * change).square().flatten(1).mean(1) for sign in (1, -1))
    return (good * positive + (1 - good) * negative).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--request", type=json.loads, default={}, help='fields of the Request, as {"height": 512}')
    parser.add_argument("--output", default="adapter")
    main(**vars(parser.parse_args()))
