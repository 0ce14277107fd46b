"""Asynchronous GRPO: rollout workers score batches as they stream, while the trainer runs a version ahead.

The engine stays awake, so on GPUs give it and the trainer a device each.
"""

import argparse

import ray
import torch
from diffusers import DDPMPipeline
from peft import LoraConfig, get_peft_model

import lora
import rollout
import weightsync

GROUP = 4
BATCH = 2  # the engine's, and so what a stream yields at a time
CLIP = 0.2


def reward(images: torch.Tensor) -> torch.Tensor:
    """From uint8 images [N, H, W, C] to one score each. This one likes them red."""
    red, green, blue = (images.float() / 255).mean((1, 2)).unbind(-1)
    return red - (green + blue) / 2


class RolloutWorker:
    """A Ray actor. A reward model would be loaded here."""

    def __init__(self, engine: rollout.EngineGroup) -> None:
        self.engine = engine

    def collect(self, seed: int, min_version: int) -> rollout.Rollout:
        """One group and its scores. Each batch is scored while the engine samples the next."""
        request = rollout.Request(
            group_size=GROUP, steps=4, window=(0, 2), shared_noise=True, seed=seed, min_version=min_version
        )
        parts = self.engine.stream(request, wait=600)
        return rollout.Rollout.concat([part.with_columns(reward=reward(part.media)) for part in parts])


def main(model: str, iterations: int, replicas: int, workers: int, output: str) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0", "time_emb_proj"])
    unet = get_peft_model(DDPMPipeline.from_pretrained(model).unet, config).to(device)
    # Log-probs are means over thousands of elements, so gradients are small beside Adam's usual epsilon.
    optimiser = torch.optim.Adam([weight for weight in unet.parameters() if weight.requires_grad], lr=5e-3, eps=1e-12)

    with rollout.launch(model, like=unet, replicas=replicas, max_batch_size=BATCH) as engine:
        actors = [ray.remote(num_cpus=0)(RolloutWorker).remote(engine) for _ in range(workers)]

        def order(iteration: int) -> list[ray.ObjectRef]:
            """An iteration's groups, from the weights that it starts with or the ones before."""
            oldest = max(iteration - 1, 0)
            return [actor.collect.remote(iteration * workers + at, oldest) for at, actor in enumerate(actors)]

        engine.update_lora(weightsync.publish(lora.Adapter.from_peft(unet), version=0))
        ordered = order(0)
        for version in range(iterations):
            groups = ray.get(ordered)
            if version + 1 < iterations:
                ordered = order(version + 1)  # sampled while this iteration trains

            # Each group has one version, but the last push may have fallen between two groups.
            batch = rollout.Rollout.concat(groups, mixed=True)
            rewards, advantages = batch.columns["reward"], batch.advantages()[:, None]
            ratios = (rollout.replay(unet, batch).cpu() - batch.log_probs).exp()  # exactly 1 for this version's samples
            surrogate = torch.minimum(advantages * ratios, advantages * ratios.clamp(1 - CLIP, 1 + CLIP))
            (-surrogate.mean()).backward()
            optimiser.step()
            optimiser.zero_grad()

            engine.update_lora(weightsync.publish(lora.Adapter.from_peft(unet), version=version + 1), overtake=True)
            print(f"version {version}  sampled by {batch.versions[::GROUP]}  reward {rewards.mean():+.3f}", flush=True)
    lora.Adapter.from_peft(unet).save(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--iterations", type=int, default=8)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--output", default="adapter")
    main(**vars(parser.parse_args()))
