"""Flow-GRPO, with clipping and a KL term against the base model, on SD3, Flux, Qwen-Image or Wan.

The trainer and the engine share one card, which holds the frozen denoiser once for both.
With --full the whole denoiser is trained instead of a LoRA, and the engine's copy takes turns with a frozen reference.
"""

import argparse
import copy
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


def main(
    model: str, iterations: int, rate: float, dtype: str, request: dict[str, Any], output: str, full: bool = False
) -> list[float]:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    # bf16 weights would round small steps away, so with --full the denoiser is in float32 and computes under autocast.
    masters = dict.fromkeys(["transformer", "transformer_2"] if full else [], torch.float32)
    trainer = DiffusionPipeline.from_pretrained(model, dtype={"default": getattr(torch, dtype), **masters})
    # Only the denoisers go to the device: replay needs no text encoder or VAE.
    parts = {name: module for name, module in trainer.components.items() if module and name.startswith("transformer")}
    if full:
        reference, adapted = {name: copy.deepcopy(module).requires_grad_(False) for name, module in parts.items()}, []
        sleeper = sleepwake.Sleeper(reference, device=device)
        sleeper.sleep()
    else:
        config = LoraConfig(r=8, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"])
        reference, adapted = parts, [get_peft_model(module, config) for module in parts.values()]
    for module in parts.values():
        module.to(device).enable_gradient_checkpointing()
    weights = [weight for module in parts.values() for weight in module.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(weights, lr=rate, eps=1e-12)
    history = []

    autocast = dtype if full and dtype != "float32" else None
    with rollout.Engine(model, like=trainer, autocast=autocast, max_batch_size=GROUP, asleep=True) as engine:
        for version in range(iterations):
            if full:
                sleeper.sleep()
                engine.update_weights(weightsync.pack_weights(parts, version=version))
            else:
                engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=version))
            engine.wake()
            asked = {"steps": 10, "window": (1, 3), "shared_noise": True, **request}
            batch = engine.generate(rollout.Request(PROMPTS, group_size=GROUP, seed=version, **asked))
            engine.sleep()
            if full:
                sleeper.wake()

            scores = reward(batch.media, batch.prompts)
            batch = batch.with_columns(advantage=batch.advantages(scores))
            for _ in range(EPOCHS):
                for part in batch.batches():  # one of the engine's batches and one step at a time bound the memory
                    for step in part.stochastic.all(0).nonzero().flatten().tolist():
                        loss(trainer, reference, adapted, part, step).backward()
                optimiser.step()
                optimiser.zero_grad()
            history.append(scores.mean().item())
            print(f"version {version}  reward {history[-1]:+.4f}", flush=True)
    if full:
        trainer.save_pretrained(output)  # a whole pipeline, to serve or to train on from
    else:
        lora.Adapter.from_peft(trainer).save(output)
    return history


def loss(trainer: Any, reference: Any, adapted: list[Any], part: rollout.Rollout, step: int) -> torch.Tensor:
    for denoiser in adapted:  # with a LoRA, the reference is the trainer's own denoiser without it
        denoiser.disable_adapter_layers()
    with torch.no_grad():
        base = rollout.replay(reference, part, steps=step, moments=True)
    for denoiser in adapted:
        denoiser.enable_adapter_layers()
    policy = rollout.replay(trainer, part, steps=step, moments=True)
    advantage = part.columns["advantage"][:, None].to(policy.log_probs.device)
    ratio = (policy.log_probs - part.log_probs[:, [step]].to(advantage.device)).exp()
    surrogate = torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - CLIP, 1 + CLIP))
    divergence = (policy.means - base.means).square().flatten(2).mean(2) / (2 * policy.stds**2)
    return (KL_WEIGHT * divergence - surrogate).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--rate", type=float, help="3e-4, or 1e-5 with --full")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--request", type=json.loads, default={}, help='fields of the Request, as {"height": 512}')
    parser.add_argument("--output", help='"adapter", or "pipeline" with --full')
    parser.add_argument("--full", action="store_true", help="train every weight of the denoiser")
    full = parser.parse_args().full
    parser.set_defaults(rate=1e-5 if full else 3e-4, output="pipeline" if full else "adapter")
    main(**vars(parser.parse_args()))
