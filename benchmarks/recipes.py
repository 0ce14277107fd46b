"""The three sides of the `reward` benchmark: a flow_grpo-style loop, and our recipes with and without an engine."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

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
BRANCHES = 12  # the group of `guided_branches`
POOL, UPDATES, TIMESTEPS = 4, 6, (300, 800)  # of `best_so_far`: pictures kept, updates, and the range it trains on

Reward = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The flow_grpo-style loop's settings. Every side samples, and is evaluated, in this number of steps."""

    group: int
    steps: int
    window: tuple[int, int]


class Step(NamedTuple):
    mean: Tensor
    std: float
    prediction: Tensor

    def log_prob(self, landed: Tensor) -> Tensor:
        return torch.distributions.Normal(self.mean, self.std, validate_args=False).log_prob(landed).mean((1, 2, 3))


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

    def timestep(self, step: int, steps: int) -> int:
        return (steps - 1 - step) * (len(self.scheduler) // steps)

    def step(self, latents: Tensor, step: int, steps: int, eta: float) -> Step:
        """Run the model for one of `steps` DDIM steps."""
        timestep, alphas = self.timestep(step, steps), self.scheduler.alphas_cumprod
        alpha = alphas[timestep].item()
        following = alphas[self.timestep(step + 1, steps)].item() if timestep else 1.0
        predicted = self.predict(latents, timestep)
        clean = ((latents - math.sqrt(1 - alpha) * predicted) / math.sqrt(alpha)).clamp(-1, 1)
        variance = eta**2 * (1 - following) / (1 - alpha) * (1 - alpha / following)
        mean = math.sqrt(following) * clean + math.sqrt(1 - following - variance) * predicted
        return Step(mean, math.sqrt(variance), predicted)

    @torch.no_grad()
    def sample(self, seed: int, count: int, steps: int) -> Tensor:
        """Return final latents, with no added noise."""
        latents = drawn(seed, count, noise.START)
        for step in range(steps):
            latents = self.step(latents, step, steps, 0).mean
        return latents


def drawn(seed: int, count: int, step: int) -> Tensor:
    """Return the noise that an engine would draw for a group, so that the sides have the same luck."""
    return noise.normal([(seed, 0, member) for member in range(count)], step, SHAPE)


def pictures(latents: Tensor) -> Tensor:
    return ((latents / 2 + 0.5).clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1)


def flow_grpo(trainer: Trainer, reward: Reward, sampling: Sampling, seeds: Iterator[int]) -> Iterator[None]:
    """Train as Flow-GRPO-Fast does, and yield after each iteration.

    The loop samples with the model that it trains, and keeps its log-probs, so it neither pushes nor recomputes.
    """
    for seed in seeds:
        latents = drawn(seed, 1, noise.START).repeat(sampling.group, 1, 1, 1)
        transitions = []
        with torch.no_grad():
            for step in range(sampling.steps):
                taken = trainer.step(latents, step, sampling.steps, step in range(*sampling.window))
                landed = taken.mean
                if taken.std:
                    landed = landed + taken.std * drawn(seed, sampling.group, step)
                    transitions.append((step, latents, landed, taken.log_prob(landed)))
                latents = landed
        scores = reward(pictures(latents))
        advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
        for step, start, landed, old in transitions:
            ratio = (trainer.step(start, step, sampling.steps, 1).log_prob(landed) - old).exp()
            (-torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()).backward()
        trainer.update()
        yield


class Group(NamedTuple):
    pictures: Tensor
    final_latents: Tensor


class Sampler(Protocol):
    """What our recipes need from diffusers, or from an engine. It samples with the trainer's present adapter."""

    def sample(self, seed: int) -> Group:
        """Sample a group from unshared noise, and add none."""

    def predict(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        """Return the trainer's predicted noise, with gradients."""

    def branch(self, seed: int) -> Group:
        """Sample a group that shares its steps until the window's first, which alone adds noise."""

    def drift(self, column: int) -> Tensor:
        """Return the trainer's prediction less the sampler's, at a step of the window of the latest first branch."""


class Plain:
    """Samples with the model that is trained, and shares a group's first steps by hand."""

    def __init__(self, trainer: Trainer, sampling: Sampling) -> None:
        self._trainer, self._sampling = trainer, sampling
        self._states: list[tuple[int, Tensor, Tensor]] = []

    def sample(self, seed: int) -> Group:
        latents = self._trainer.sample(seed, self._sampling.group, self._sampling.steps)
        return Group(pictures(latents), latents)

    def predict(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        return self._trainer.predict(latents, timesteps)

    @torch.no_grad()
    def branch(self, seed: int) -> Group:
        steps, window = self._sampling.steps, self._sampling.window
        latents, self._states = drawn(seed, 1, noise.START), []
        for step in range(steps):
            taken = self._trainer.step(latents, step, steps, step == window[0])
            if step in range(*window):
                self._states.append((self._trainer.timestep(step, steps), latents[:1], taken.prediction[:1]))
            latents = taken.mean + taken.std * drawn(seed, BRANCHES, step) if taken.std else taken.mean
        return Group(pictures(latents), latents)

    def drift(self, column: int) -> Tensor:
        timestep, latents, old = self._states[column]
        return (self._trainer.predict(latents, timestep) - old)[0]


class OnEngine:
    """Pushes the adapter to an engine and samples there, and trains through `predict` and `replay`."""

    def __init__(self, trainer: Trainer, sampling: Sampling, engine: rollout.Engine) -> None:
        self._trainer, self._sampling, self._engine, self._versions = trainer, sampling, engine, itertools.count()

    def sample(self, seed: int) -> Group:
        sampling = self._sampling
        return self._generate(
            rollout.Request(group_size=sampling.group, steps=sampling.steps, window=(0, 0), seed=seed)
        )

    def predict(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        sigmas = (1 - self._trainer.scheduler.alphas_cumprod[timesteps]).sqrt()
        like = self._batch[: len(latents)]  # the model takes no prompt, so any samples have the conditioning
        return rollout.predict(self._trainer.model, like, latents, sigmas)

    def branch(self, seed: int) -> Group:
        steps, window = self._sampling.steps, self._sampling.window
        eta = [float(step == window[0]) for step in range(steps)]
        request = rollout.Request(
            group_size=BRANCHES,
            steps=steps,
            window=window,
            eta=eta,
            shared_noise=True,
            keep_predictions=True,
            seed=seed,
        )
        return self._generate(request)

    def drift(self, column: int) -> Tensor:
        replayed = rollout.replay(self._trainer.model, self._batch, samples=[0], steps=[column], moments=True)
        return replayed.predictions[0, 0] - self._batch.predictions[0, column]

    def _generate(self, request: rollout.Request) -> Group:
        adapter = lora.Adapter.from_peft(self._trainer.model)
        self._engine.update_lora(weightsync.pack(adapter, version=next(self._versions)))
        self._batch = self._engine.generate(request)
        return Group(self._batch.media, self._batch.final_latents)


def guided_branches(
    trainer: Trainer, sampler: Sampler, reward: Reward, sampling: Sampling, seeds: Iterator[int]
) -> Iterator[None]:
    """Branch one trajectory, and move its predictions by DiffusionART's guidance. Yield after each iteration."""
    for seed in seeds:
        group = sampler.branch(seed)
        scores = reward(group.pictures)
        guidance = torch.tensordot(scores - scores.mean(), group.final_latents, 1)
        guidance /= guidance.square().mean().sqrt().clamp(min=1e-12)
        for column in range(sampling.window[1] - sampling.window[0]):
            (sampler.drift(column) + guidance).square().mean().backward()  # less noise is more picture
        trainer.update()
        yield


def best_so_far(
    trainer: Trainer, sampler: Sampler, reward: Reward, sampling: Sampling, seeds: Iterator[int]
) -> Iterator[None]:
    """Sample a group, and learn to denoise the best few pictures of the whole run. Yield after each iteration."""
    pool, pool_scores = torch.empty(0, *SHAPE), torch.empty(0)
    for seed in seeds:
        group = sampler.sample(seed)
        pool_scores, best = torch.cat([pool_scores, reward(group.pictures)]).topk(POOL)
        pool = torch.cat([pool, group.final_latents])[best]
        for _ in range(UPDATES):
            added, timesteps = torch.randn_like(pool), torch.randint(*TIMESTEPS, (POOL,))
            predicted = sampler.predict(trainer.scheduler.add_noise(pool, added, timesteps), timesteps)
            (predicted - added).square().mean().backward()
            trainer.update()
        yield


Recipe = Callable[[Trainer, Sampler, Reward, Sampling, Iterator[int]], Iterator[None]]
