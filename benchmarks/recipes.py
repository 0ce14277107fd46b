"""The three sides of the `reward` benchmark: a flow_grpo-style loop, and our recipe with and without an engine."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import diffusers
import peft
import torch
from torch import Tensor

import lora
import rollout
import weightsync
from rollout.sampling import noise

MODEL, DTYPE = "google/ddpm-cifar10-32", torch.bfloat16
SHAPE = (3, 32, 32)
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "time_emb_proj"]
CLIP = 1e-4  # flow_grpo's range for the ratio
SCOUT_STEPS, KEPT, POOL, UPDATES = 4, 3, 4, 6
TIMESTEPS = (300, 800)  # the range that our recipe trains on

Reward = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The size of a group and its number of steps, on every side. Only the flow_grpo-style loop has a window."""

    group: int
    steps: int
    window: tuple[int, int]


class Trainer:
    """The PEFT model and its optimiser, which are the same on every side, with DDIM written out over them."""

    def __init__(self, rate: float, seed: int) -> None:
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=LAYERS, init_lora_weights="gaussian")
        self.model = peft.get_peft_model(diffusers.UNet2DModel.from_pretrained(MODEL, torch_dtype=DTYPE), config)
        self.scheduler = diffusers.DDIMScheduler.from_pretrained(MODEL)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.Adam(weights, lr=rate, betas=(0.5, 0.99), eps=1e-12)

    def update(self) -> None:
        self._optimiser.step()
        self._optimiser.zero_grad()

    def predict(self, latents: Tensor, timesteps: Tensor | int) -> Tensor:
        return self.model(latents.to(DTYPE), timesteps).sample.float()

    def moments(self, latents: Tensor, step: int, steps: int, eta: float) -> tuple[Tensor, float]:
        """Return the mean and the standard deviation of one of `steps` DDIM steps."""
        alphas = self.scheduler.alphas_cumprod
        stride = len(alphas) // steps
        timestep = (steps - 1 - step) * stride
        alpha, following = alphas[timestep].item(), alphas[timestep - stride].item() if timestep else 1.0
        predicted = self.predict(latents, timestep)
        clean = ((latents - math.sqrt(1 - alpha) * predicted) / math.sqrt(alpha)).clamp(-1, 1)
        variance = eta**2 * (1 - following) / (1 - alpha) * (1 - alpha / following)
        return math.sqrt(following) * clean + math.sqrt(1 - following - variance) * predicted, math.sqrt(variance)

    @torch.no_grad()
    def sample(self, seed: int, members: Sequence[int], steps: int) -> Tensor:
        """Return final latents, with no added noise. They start from the noise that an engine would draw."""
        latents = noise.normal([(seed, 0, member) for member in members], noise.START, SHAPE)
        for step in range(steps):
            latents, _ = self.moments(latents, step, steps, 0)
        return latents


def pictures(latents: Tensor) -> Tensor:
    return ((latents / 2 + 0.5).clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1)


def flow_grpo(trainer: Trainer, reward: Reward, sampling: Sampling, seeds: Iterator[int]) -> Iterator[None]:
    """Train as Flow-GRPO-Fast does, and yield after each iteration.

    The loop samples with the model that it trains, and keeps its log-probs, so it neither pushes nor recomputes.
    """
    for seed in seeds:
        latents = noise.normal([(seed, 0, 0)] * sampling.group, noise.START, SHAPE)
        transitions = []
        with torch.no_grad():
            for step in range(sampling.steps):
                mean, std = trainer.moments(latents, step, sampling.steps, step in range(*sampling.window))
                landed = mean + std * torch.randn_like(mean)
                if std:
                    transitions.append((step, latents, landed, _log_prob(landed, mean, std)))
                latents = landed
        scores = reward(pictures(latents))
        advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
        for step, start, landed, old in transitions:
            ratio = (_log_prob(landed, *trainer.moments(start, step, sampling.steps, 1)) - old).exp()
            (-torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()).backward()
        trainer.update()
        yield


def _log_prob(landed: Tensor, mean: Tensor, std: float) -> Tensor:
    return torch.distributions.Normal(mean, std, validate_args=False).log_prob(landed).mean((1, 2, 3))


class Sampler(Protocol):
    """What our recipe needs from diffusers, or from an engine."""

    def sample(self, seed: int, members: Sequence[int], steps: int) -> tuple[Tensor, Tensor]:
        """Return the pictures and the final latents of some members of a group."""

    def predict(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        """Return the trainer's predicted noise, with gradients."""

    def refresh(self) -> None:
        """Make later samples come from the trainer's present adapter."""


class Plain:
    """Samples with the model that is trained."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def sample(self, seed: int, members: Sequence[int], steps: int) -> tuple[Tensor, Tensor]:
        latents = self._trainer.sample(seed, members, steps)
        return pictures(latents), latents

    def predict(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        return self._trainer.predict(latents, timesteps)

    def refresh(self) -> None:
        pass


class OnEngine:
    """Samples on an engine, and trains through `rollout.predict`."""

    def __init__(self, trainer: Trainer, engine: Any, group: int) -> None:
        self._trainer, self._engine, self._group, self._version = trainer, engine, group, 0

    def sample(self, seed: int, members: Sequence[int], steps: int) -> tuple[Tensor, Tensor]:
        request = rollout.Request(group_size=self._group, steps=steps, window=(0, 0), seed=seed)
        self._batch = self._engine.generate(request, samples=members)
        return self._batch.media, self._batch.final_latents

    def predict(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        sigmas = (1 - self._trainer.scheduler.alphas_cumprod[timesteps]).sqrt()
        like = self._batch[[0] * len(latents)]  # the model takes no prompt, so any sample has the conditioning
        return rollout.predict(self._trainer.model, like, latents, sigmas)

    def refresh(self) -> None:
        self._engine.update_lora(weightsync.pack(lora.Adapter.from_peft(self._trainer.model), version=self._version))
        self._version += 1


def best_so_far(
    trainer: Trainer, sampler: Sampler, reward: Reward, sampling: Sampling, seeds: Iterator[int]
) -> Iterator[None]:
    """Scout a group, sample its best in full, and learn to denoise the best pictures so far. Yield after each round."""
    pool, pool_scores = torch.empty(0, *SHAPE), torch.empty(0)
    for seed in seeds:
        sampler.refresh()
        members = list(range(sampling.group))
        if sampling.steps > SCOUT_STEPS:
            scouts, _ = sampler.sample(seed, members, SCOUT_STEPS)
            members = sorted(reward(scouts).topk(KEPT).indices.tolist())
        media, latents = sampler.sample(seed, members, sampling.steps)
        scores = torch.cat([pool_scores, reward(media)])
        pool_scores, best = scores.topk(min(POOL, len(scores)))
        pool = torch.cat([pool, latents])[best]
        for _ in range(UPDATES):
            added, timesteps = torch.randn_like(pool), torch.randint(*TIMESTEPS, (len(pool),))
            predicted = sampler.predict(trainer.scheduler.add_noise(pool, added, timesteps), timesteps)
            (predicted - added).square().mean().backward()
            trainer.update()
        yield
