"""What trainers write today: diffusers' SD3 loop with an SDE step, in the trainer's process, on its PEFT model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rollout

GROUP, STEPS, WINDOW, ETA, TOKENS = 8, 10, (4, 6), 0.7, 16
TAIL = (6, 8)  # the steps that tail_steps=2 takes
# Settings under which a group shares no step, so an engine does all of the loop's arithmetic.
UNSHARED: dict[str, Any] = {"window": (1, 3), "shared_noise": False}


def request(prompts: str | list[str], **options: Any) -> rollout.Request:
    """The loop's work, as an engine is asked for it."""
    same: dict[str, Any] = {"group_size": GROUP, "steps": STEPS, "seed": 0, "guidance_scale": 1, "eta": ETA}
    windowed: dict[str, Any] = {"window": WINDOW, "shared_noise": True, "inputs": {"max_sequence_length": TOKENS}}
    return rollout.Request(prompts, **same | windowed | options)


@dataclasses.dataclass
class Group:
    """One prompt's samples. The prompt is encoded once for them all."""

    pipeline: Any
    embeds: Tensor
    pooled: Tensor
    sigmas: list[float]
    window: tuple[int, int]
    latents: list[Tensor]
    log_probs: list[Tensor] = dataclasses.field(default_factory=list)

    @classmethod
    @torch.no_grad()
    def sample(
        cls,
        pipeline: Any,
        prompt: str,
        tail: Sequence[int] | None = None,
        *,
        window: tuple[int, int] = WINDOW,
        shared_noise: bool = True,
    ) -> "Group":
        options = {"do_classifier_free_guidance": False, "max_sequence_length": TOKENS, "num_images_per_prompt": GROUP}
        embeds, _, pooled, _ = pipeline.encode_prompt(prompt, None, None, **options)
        pipeline.scheduler.set_timesteps(STEPS)
        steps = range(STEPS) if tail is None else [*range(window[1]), *tail]
        sigmas = pipeline.scheduler.sigmas[[*steps, STEPS]].tolist()
        size = pipeline.transformer.config.sample_size
        start = torch.randn(1 if shared_noise else GROUP, 16, size, size, device=embeds.device)
        group = cls(pipeline, embeds, pooled, sigmas, window, [start.repeat(GROUP // len(start), 1, 1, 1)])
        for step in range(len(sigmas) - 1):
            mean, deviation = group._moments(step)
            group.latents.append(mean + deviation * torch.randn_like(mean) if deviation else mean)
            group.log_probs += [_score(mean, deviation, group.latents[-1])] if deviation else []
        return group

    @torch.no_grad()
    def pictures(self) -> Tensor:
        vae = self.pipeline.vae
        images = vae.decode((self.latents[-1] / vae.config.scaling_factor).to(self.embeds.dtype)).sample
        return ((images.float() / 2 + 0.5).clamp(0, 1) * 255).byte().permute(0, 2, 3, 1).cpu()

    def replay(self, step: int) -> Tensor:
        return _score(*self._moments(step), self.latents[step + 1])

    def _moments(self, step: int) -> tuple[Tensor, float]:
        x, sigma, delta = self.latents[step], self.sigmas[step], self.sigmas[step + 1] - self.sigmas[step]
        timestep = torch.full((GROUP,), 1000 * sigma, device=x.device)
        v = self.pipeline.transformer(x.to(self.embeds.dtype), self.embeds, self.pooled, timestep).sample.float()
        g = ETA * math.sqrt(sigma / (1 - min(sigma, self.sigmas[1]))) if step in range(*self.window) else 0
        return x + (v + g * g * (x + (1 - sigma) * v) / (2 * sigma)) * delta, g * math.sqrt(-delta)


def _score(mean: Tensor, deviation: float, landed: Tensor) -> Tensor:
    return torch.distributions.Normal(mean, deviation, validate_args=False).log_prob(landed).mean((1, 2, 3))
