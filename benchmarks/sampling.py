"""Samples and their old log-probs for one GRPO step: a group of 8, 10 steps, no classifier-free guidance."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.timing import Row, interleave

GROUP, STEPS, WINDOW, ETA, TOKENS = 8, 10, (4, 6), 0.7, 16


@torch.no_grad()
def forked_pipeline(pipeline: Any, prompt: str, recompute: bool) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """What trainers write today: diffusers' loop with an SDE step. It encodes the prompt once for the group."""
    options = {"do_classifier_free_guidance": False, "max_sequence_length": TOKENS, "num_images_per_prompt": GROUP}
    embeds, _, pooled, _ = pipeline.encode_prompt(prompt, None, None, **options)
    pipeline.scheduler.set_timesteps(STEPS)
    sigmas, size = pipeline.scheduler.sigmas.tolist(), pipeline.transformer.config.sample_size

    def moments(x: torch.Tensor, step: int) -> tuple[torch.Tensor, float]:
        timestep = torch.full((GROUP,), 1000 * sigmas[step], device=x.device)
        v = pipeline.transformer(x.to(embeds.dtype), embeds, pooled, timestep, return_dict=False)[0].float()
        sigma, delta = sigmas[step], sigmas[step + 1] - sigmas[step]
        g = ETA * math.sqrt(sigma / (1 - min(sigma, sigmas[1]))) if step in range(*WINDOW) else 0
        return x + (v + g * g * (x + (1 - sigma) * v) / (2 * sigma)) * delta, g * math.sqrt(-delta)

    def score(mean: torch.Tensor, deviation: float, landed: torch.Tensor) -> torch.Tensor:
        return torch.distributions.Normal(mean, deviation, validate_args=False).log_prob(landed).mean((1, 2, 3))

    latents, log_probs = [torch.randn(1, 16, size, size, device=embeds.device).repeat(GROUP, 1, 1, 1)], []
    for step in range(STEPS):
        mean, deviation = moments(latents[-1], step)
        latents.append(mean + deviation * torch.randn_like(mean) if deviation else mean)
        log_probs += [score(mean, deviation, latents[-1])] if deviation else []
    if recompute:
        log_probs = [score(*moments(latents[step], step), latents[step + 1]) for step in range(*WINDOW)]
    images = pipeline.vae.decode((latents[-1] / pipeline.vae.config.scaling_factor).to(embeds.dtype)).sample
    return ((images.float() / 2 + 0.5).clamp(0, 1) * 255).byte().cpu(), log_probs


def run(device: torch.device) -> Iterator[Row]:
    stock, engine = models.sd3(device), rollout.Engine(models.sd3(device), device=device)
    engine.update_lora(
        weightsync.pack(lora.Adapter.from_peft(models.with_peft(stock.transformer, 32, models.ATTENTION)), version=0)
    )
    prompts = ("".join(letters) for letters in itertools.product("abcdefgh", repeat=4))
    common: dict[str, Any] = {
        "group_size": GROUP,
        "steps": STEPS,
        "seed": 0,
        "guidance_scale": 1,
        "inputs": {"max_sequence_length": TOKENS},
    }
    plain = {
        "num_images_per_prompt": GROUP,
        "num_inference_steps": STEPS,
        "guidance_scale": 1,
        "max_sequence_length": TOKENS,
    }
    contenders = {
        "window": lambda: engine.generate(rollout.Request(next(prompts), window=WINDOW, shared_noise=True, **common)),
        "keeps": lambda: forked_pipeline(stock, next(prompts), recompute=False),
        "recomputes": lambda: forked_pipeline(stock, next(prompts), recompute=True),
        "all": lambda: engine.generate(rollout.Request(next(prompts), **common)),
        "repeated": lambda: engine.generate(rollout.Request("again", **common)),
        "stock": lambda: stock(next(prompts), **plain, output_type="np"),
    }
    times = interleave(contenders, 9)
    work = "GRPO samples: shared noise, steps 4 and 5"
    yield Row(work, "a diffusers and PEFT loop that keeps log-probs", times["window"], times["keeps"], 1.4)
    yield Row(work, "one that recomputes them", times["window"], times["recomputes"], 1.7)
    yield Row(
        "GRPO samples: every step stochastic", "the stock pipeline, with no log-probs", times["all"], times["stock"], 1
    )
    yield Row(
        "... and a repeated prompt", "the stock pipeline, with no log-probs", times["repeated"], times["stock"], 1
    )
