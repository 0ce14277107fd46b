"""DiffusionART (arXiv 2610.12572): move the sampler's own predictions toward each group's better pictures.

It samples with no added noise and needs no log-probs. The guidance, the two updates, the weight on noisy steps and the
trust region are the paper's. Its pairwise rewards are left out, and the group and the adapter are smaller.
The paper covers flow models, such as SD3 and FLUX. A noise model, such as google/ddpm-cifar10-32, gets the same loss
here on its predicted noise, with its σ for the paper's t.
"""

import argparse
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
GROUP = 8
NOISE, TRUST = 0.8, 1e-5  # the paper's ν and δ


def reward(media: torch.Tensor, prompts: list[Any]) -> torch.Tensor:
    """Put your own here. This one likes red."""
    red, green, blue = (media.float() / 255).flatten(1, -2).mean(1).unbind(-1)
    return red - (green + blue) / 2


def main(model: str, iterations: int, rate: float, dtype: str, request: dict[str, Any], output: str) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    pipeline = DiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype))
    denoiser = pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer
    trainer = get_peft_model(denoiser.to(device), LoraConfig(r=8, lora_alpha=16, target_modules=LAYERS))
    optimiser = torch.optim.Adam([weight for weight in trainer.parameters() if weight.requires_grad], lr=rate)
    asked = {"prompts": PROMPTS if hasattr(pipeline, "encode_prompt") else None, "steps": 10, **request}

    with rollout.Engine(model, like=trainer, max_batch_size=GROUP) as engine:
        for version in range(iterations):
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=version))
            engine.wake()
            batch = engine.generate(
                rollout.Request(group_size=GROUP, eta=0, keep_predictions=True, seed=version, **asked)
            )
            engine.sleep()
            scores = reward(batch.media, batch.prompts)
            batch = batch.with_columns(guidance=guidance(scores, batch.final_latents))
            for half in (batch[0::2], batch[1::2]):  # each update gets half of every group
                for step in range(half.predictions.shape[1]):
                    loss(trainer, half, step).backward()
                optimiser.step()
                optimiser.zero_grad()
            print(f"version {version}  reward {scores.mean():+.4f}", flush=True)
    lora.Adapter.from_peft(trainer).save(output)


def guidance(scores: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
    """Give each sample its group's covariance of reward and final latent, scaled to a root mean square of 1."""
    scores, grouped = scores.view(-1, GROUP, 1), clean.reshape(len(clean) // GROUP, GROUP, -1)
    covariance = ((scores - scores.mean(1, keepdim=True)) * (grouped - grouped.mean(1, keepdim=True))).mean(1)
    size = covariance.square().mean(1, keepdim=True).sqrt()
    return (covariance / size.clamp(min=1e-12)).repeat_interleave(GROUP, 0).view_as(clean)


def loss(trainer: Any, part: rollout.Rollout, step: int) -> torch.Tensor:
    """Regress one step on the engine's prediction plus the guidance, but for samples that have moved far enough."""
    new = rollout.replay(trainer, part, steps=[step], moments=True).predictions.flatten(1)
    drift = new - part.predictions[:, step].flatten(1).to(new.device)
    wanted = -part.columns["guidance"].flatten(1).to(new.device)  # a prediction points away from the picture
    t, following = part.sigmas[0, step : step + 2].tolist()
    far = divergence(drift, t, t - following) >= TRUST
    outward = (drift * (wanted - drift)).sum(1) > 0
    return t * (~(far & outward) * (wanted - drift).square().mean(1)).mean()


def divergence(drift: torch.Tensor, t: float, length: float) -> torch.Tensor:
    """Return the KL, for each element, that this drift would cause if the step were Flow-GRPO's."""
    gain, variance = (1, NOISE**2) if t == 1 else (1 + NOISE**2 / 2, NOISE**2 * length * t / (1 - t))
    return (length * gain * drift).square().mean(1) / (2 * variance)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--request", type=json.loads, default={}, help='fields of the Request, as {"height": 512}')
    parser.add_argument("--output", default="adapter")
    main(**vars(parser.parse_args()))
