"""GRPO as a Ray job, with a reward model in actors of its own. It teaches a CIFAR-10 model to draw cars.

One card takes turns: first the engine samples while the actors score its batches, and then the trainer learns.
An EMA of the adapter is evaluated on unseen seeds. If the job is killed, run it again to resume.
"""

import argparse
import itertools
import shutil
from pathlib import Path

import ray
import torch
from diffusers import DDPMPipeline
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageClassification

import lora
import rollout
import sleepwake
import weightsync

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "time_emb_proj"]
SAMPLING = {"group_size": 16, "steps": 8}
UNSEEN = rollout.Request(**SAMPLING, window=(0, 0), seed=-1, adapter="ema")
EVALUATE_EVERY, EMA_DECAY = 10, 0.8
CARS = [436, 468, 511, 609, 627, 656, 661, 751, 817]  # among ImageNet's classes


class Scorer(sleepwake.Sleeper):
    """A reward model that is on the card only between `wake` and `sleep`. Put your own here."""

    def __init__(self, model: str) -> None:
        self.device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.classifier = AutoModelForImageClassification.from_pretrained(model)
        super().__init__(self.classifier, device=self.device)
        self.sleep()

    @torch.no_grad()
    def score(self, images: torch.Tensor) -> torch.Tensor:
        pixels = (images / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        pixels = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2), 224, mode="bicubic", antialias=True)
        return self.classifier(pixels.to(self.device)).logits.log_softmax(1)[:, CARS].logsumexp(1).cpu()


def sample(engine: rollout.EngineGroup, scorers: list, request: rollout.Request) -> rollout.Rollout:
    """Take the samplers' turn on the card. Each batch is scored while the next is sampled."""
    engine.wake()
    ray.get([scorer.wake.remote() for scorer in scorers])
    turns = itertools.cycle(scorers)
    parts = [(part, next(turns).score.remote(part.media)) for part in engine.stream(request)]
    engine.sleep()
    ray.get([scorer.sleep.remote() for scorer in scorers])
    return rollout.Rollout.concat(part.with_columns(reward=ray.get(reward)) for part, reward in parts)


def save(output: Path, version: int, trainer: dict, ema: lora.Adapter) -> None:
    """A checkpoint gets its name only once it is complete, and older ones are deleted only after that."""
    older, partial = list(output.glob("version.*")), output / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    ema.save(partial / "ema")
    torch.save({name: part.state_dict() for name, part in trainer.items()}, partial / "trainer.pt")
    partial.rename(output / f"version.{version}")
    for folder in older:
        shutil.rmtree(folder)


def resume(output: Path, trainer: dict, ema: lora.Adapter) -> tuple[int, lora.Adapter]:
    """Load the newest checkpoint into the trainer, and return its version and EMA. With none, start from `ema`."""
    version = max((int(folder.suffix[1:]) for folder in output.glob("version.*")), default=0)
    if not version:
        return 0, ema
    for name, state in torch.load(output / f"version.{version}/trainer.pt", map_location="cpu").items():
        trainer[name].load_state_dict(state)
    return version, lora.Adapter.load(output / f"version.{version}/ema")


def main(model: str, reward_model: str, iterations: int, actors: int, output: Path) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=4, target_modules=TARGETS, init_lora_weights="gaussian")
    unet = get_peft_model(DDPMPipeline.from_pretrained(model).unet, config)
    base = sleepwake.Sleeper(unet, device=device, keep_trainable=True)
    weights = torch.nn.ParameterList(weight for weight in unet.parameters() if weight.requires_grad)
    optimiser = torch.optim.Adam(weights, lr=3e-3, betas=(0.5, 0.99), eps=1e-12)  # log-probs' gradients are tiny
    trainer = {"weights": weights, "optimiser": optimiser}
    start, ema = resume(output, trainer, lora.Adapter.from_peft(unet))

    share = 0.5 if torch.cuda.is_available() else 0  # of a card for the engine, and as much for all the actors
    with rollout.launch(model, like=unet, gpus_per_replica=share, max_batch_size=8, asleep=True) as engine:
        actor = ray.remote(num_cpus=0, num_gpus=share / actors)(Scorer)
        scorers = [actor.remote(reward_model) for _ in range(actors)]
        for version in range(start, iterations + 1):
            base.sleep()
            if version % EVALUATE_EVERY == 0 or version == iterations:
                engine.update_lora(weightsync.publish(ema, version=version, name="ema"))
                rewards = sample(engine, scorers, UNSEEN).columns["reward"]
                print(f"version {version}  EMA reward on unseen seeds {rewards.mean():+.4f}", flush=True)
            if version == iterations:
                break
            engine.update_lora(weightsync.publish(lora.Adapter.from_peft(unet), version=version))
            batch = sample(engine, scorers, rollout.Request(**SAMPLING, window=(2, 4), shared_noise=True, seed=version))
            print(f"version {version}  reward {batch.columns['reward'].mean():+.4f}", flush=True)

            base.wake()
            for part in batch.with_columns(advantage=batch.advantages()).batches():
                (-part.columns["advantage"][:, None] * rollout.replay(unet, part).cpu()).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            ema = ema.lerp(lora.Adapter.from_peft(unet), 1 - EMA_DECAY)
            save(output, version + 1, trainer, ema)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--reward-model", default="microsoft/resnet-50")
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--actors", type=int, default=2, help="how many copies of the reward model")
    parser.add_argument("--output", type=Path, default=Path("lorasync-output"), help="a folder that outlives the job")
    main(**vars(parser.parse_args()))
