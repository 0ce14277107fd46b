"""MixGRPO on a flow model: only a window of steps is stochastic and trained, and it slides from noise towards detail.

The steps before the window are taken once for a whole group, and those after it give way to a short second-order tail.
"""

import argparse
import json
from typing import Any

import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig

import lora
import rollout
import weightsync

PROMPTS = ["a lighthouse at dusk", "a bowl of fruit"]
GROUP = 8
WINDOW = 2  # steps
TAIL = 3  # steps, in the place of all those after the window
CLIP = 1e-3


def reward(media: torch.Tensor, prompts: list[Any]) -> torch.Tensor:
    """Put your own here. This one likes red."""
    red, green, blue = (media.float() / 255).flatten(1, -2).mean(1).unbind(-1)
    return red - (green + blue) / 2


def window_at(version: int, iterations: int, steps: int, tail: int) -> tuple[int, int]:
    """It stays as long at each place, and leaves room for the tail."""
    places = steps - WINDOW - tail + 1
    if places < 1:
        raise ValueError(f"a window of {WINDOW} and a tail of {tail} need {WINDOW + tail} steps, not {steps}")
    start = version * places // iterations
    return start, start + WINDOW


def main(model: str, iterations: int, rate: float, dtype: str, request: dict[str, Any], output: str) -> list[float]:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    denoiser = DiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype)).transformer.to(device)
    denoiser.add_adapter(LoraConfig(r=8, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    denoiser.enable_gradient_checkpointing()
    weights = [weight for weight in denoiser.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()  # or small steps would be rounded away
    optimiser = torch.optim.Adam(weights, lr=rate, eps=1e-12)
    fields = {"group_size": GROUP, "steps": 16, "shared_noise": True, "tail_steps": TAIL, **request}
    history = []

    with rollout.Engine(model, like=denoiser, max_batch_size=fields["group_size"], asleep=True) as engine:
        for version in range(iterations):
            window = window_at(version, iterations, fields["steps"], fields["tail_steps"] or 0)
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(denoiser), version=version))
            engine.wake()
            batch = engine.generate(rollout.Request(PROMPTS, seed=version, window=window, **fields))
            engine.sleep()

            scores = reward(batch.media, batch.prompts)
            for part, own in zip(batch.batches(), scores.view(len(PROMPTS), -1), strict=True):  # a batch is a group
                advantage = ((own - own.mean()) / (own.std() + 1e-6)).to(device)
                for column in range(WINDOW):
                    change = rollout.replay(denoiser, part, steps=column)[:, 0] - part.log_probs[:, column].to(device)
                    ratio = change.exp()
                    (-torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - CLIP, 1 + CLIP))).mean().backward()
                optimiser.step()  # so later groups are off-policy, which is what clipping is for
                optimiser.zero_grad()
            history.append(scores.mean().item())
            print(f"version {version}  window {window}  reward {history[-1]:+.4f}", flush=True)
    lora.Adapter.from_peft(denoiser).save(output)
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id of a model with one transformer")
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--request", type=json.loads, default={}, help='fields of the Request, as {"steps": 25}')
    parser.add_argument("--output", default="adapter")
    main(**vars(parser.parse_args()))
