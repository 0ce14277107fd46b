"""Flow-GRPO under accelerate: shuffled minibatches, gradient accumulation, an EMA adapter and resume, all exact.

    torchrun --nproc-per-node 2 examples/accelerate_grpo.py
    torchrun --nproc-per-node 8 examples/accelerate_grpo.py --model Qwen/Qwen-Image --dtype bfloat16 \\
        --mixed-precision bf16 --prompts "a lighthouse" "a bowl of fruit" --request '{"steps": 10, "window": [1, 3]}'

Each rank has an engine in its own process, or with --shared all use one group on Ray. Run it again to resume.
"""

import argparse
import gc
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from diffusers import DiffusionPipeline
from peft import LoraConfig, get_peft_model

import lora
import rollout
import sleepwake
import weightsync

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "time_emb_proj"]
CLIP = 1e-3
EMA_DECAY = 0.5


def reward(media: torch.Tensor, prompts: list[Any]) -> torch.Tensor:
    """Put your own here. This one likes red."""
    red, green, blue = (media.float() / 255).flatten(1, -2).mean(1).unbind(-1)
    return red - (green + blue) / 2


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.accelerator = Accelerator(
            cpu=not torch.cuda.is_available(),
            mixed_precision=options.mixed_precision,
            gradient_accumulation_steps=options.accumulate,
        )
        pipeline = DiffusionPipeline.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
        torch.manual_seed(0)
        denoiser = pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer
        if not hasattr(pipeline, "unet"):
            denoiser.enable_gradient_checkpointing()
        model = get_peft_model(denoiser, LoraConfig(r=4, lora_alpha=4, target_modules=TARGETS))
        self.weights = torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
        # Log-probs are means over thousands of elements, so their gradients would drown in the usual epsilon.
        optimiser = torch.optim.Adam(self.weights, lr=options.rate, betas=(0.5, 0.99), eps=1e-12)
        self.model, self.optimiser = self.accelerator.prepare(model, optimiser)
        self.ema = torch.nn.ParameterList(weight.detach().clone() for weight in self.weights).requires_grad_(False)
        # A checkpoint holds the adapter and its average, and leaves the base model out.
        self.accelerator.register_for_checkpointing(self.weights, self.ema)
        self.accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.clear())
        self.accelerator.register_load_state_pre_hook(lambda models, folder: models.clear())

    def resume(self) -> int:
        """How many iterations are done."""
        done = max((int(path.suffix[1:]) for path in self.options.output.glob("iteration.*")), default=0)
        if done:
            self.accelerator.load_state(self.options.output / f"iteration.{done}")
            self.optimiser.param_groups[0]["lr"] = self.options.rate
        return done

    def save(self, done: int) -> None:
        output = self.options.output
        self.accelerator.save_state(output / "partial")
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            (output / "partial").rename(output / f"iteration.{done}")
            shutil.rmtree(output / f"iteration.{done - 1}", ignore_errors=True)

    def averaged(self) -> lora.Adapter:
        self._swap_ema()
        adapter = lora.Adapter.from_peft(self.model)
        self._swap_ema()
        return adapter

    def _swap_ema(self) -> None:
        for weight, average in zip(self.weights, self.ema, strict=True):
            weight.data, average.data = average.data, weight.data

    def learn(self, batch: rollout.Rollout, advantages: torch.Tensor, seed: int) -> float:
        """One epoch over every (sample, step), in a new order. Returns the largest gap before the first update."""
        cells = torch.cartesian_prod(*map(torch.arange, batch.log_probs.shape))
        cells = cells[torch.randperm(len(cells), generator=torch.Generator().manual_seed(seed))]
        minibatches, gaps, on_policy = cells.split(self.options.minibatch), [], True
        self.accelerator.step = 0
        for number, minibatch in enumerate(minibatches, 1):
            rows, steps = minibatch[:, 0], minibatch[:, 1:]
            if number == len(minibatches):  # update on what is left, so that no gradient outlives its iteration
                self.accelerator.step = self.options.accumulate - 1
            with self.accelerator.accumulate(self.model):
                log_probs = rollout.replay(self.model, batch, samples=rows, steps=steps, guidance="detached")
                log_ratio = log_probs - batch.log_probs[rows].gather(1, steps).to(log_probs.device)
                advantage, ratio = advantages[rows, None].to(log_probs.device), log_ratio.exp()
                surrogate = torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - CLIP, 1 + CLIP))
                self.accelerator.backward(-surrogate.mean())
                self.optimiser.step()
                self.optimiser.zero_grad()
            gaps += [log_ratio.detach().abs().max()] if on_policy else []
            if self.accelerator.sync_gradients:
                on_policy = False
                for weight, average in zip(self.weights, self.ema, strict=True):
                    average.lerp_(weight.detach(), 1 - EMA_DECAY)
        return max(gather_object([torch.stack(gaps).max().item()]))


class Sampler:
    """The engine as one rank sees it. A shared one takes its pushes, wakes and sleeps from the first rank alone."""

    def __init__(self, options: argparse.Namespace, accelerator: Accelerator, model: torch.nn.Module) -> None:
        self.accelerator = accelerator
        # An engine in this process shares the trainer's frozen weights. For a group, they leave the card.
        self.base = sleepwake.Sleeper(model, keep_trainable=True) if options.shared else None
        self.leads = accelerator.is_main_process or not options.shared
        settings = {"like": model, "asleep": True}
        if not options.shared:
            self.engine = rollout.Engine(options.model, device=accelerator.device, **settings)
        elif self.leads:
            self.engine = rollout.launch(options.model, name="grpo", replicas=options.shared, **settings)
        else:
            self.engine = rollout.connect("grpo", wait=1800)

    def sample(self, adapter: lora.Adapter, version: int, request: rollout.Request) -> rollout.Rollout:
        """This rank's share. Every rank asks with the same seed, and so each gets other samples."""
        if self.base:
            self.base.sleep()
        self.accelerator.wait_for_everyone()
        if self.leads:
            self.engine.update_lora(weightsync.pack(adapter, version=version, name=request.adapter))
            self.engine.wake()
        self.accelerator.wait_for_everyone()
        share = request.size // self.accelerator.num_processes
        first = share * self.accelerator.process_index
        batch = self.engine.generate(request, samples=range(first, first + share))
        self.accelerator.wait_for_everyone()
        if self.leads:
            self.engine.sleep()
        self.accelerator.wait_for_everyone()
        if self.base:
            self.base.wake()
        return batch


def scored(batch: rollout.Rollout) -> tuple[float, torch.Tensor]:
    """The mean reward of all ranks, and this one's advantages. A group may lie across ranks."""
    own = reward(batch.media, batch.prompts)
    rewards, groups = (torch.tensor(gather_object(one.tolist())) for one in (own, batch.group))
    peers = [rewards[groups == group] for group in batch.group]
    means, spreads = torch.stack([one.mean() for one in peers]), torch.stack([one.std() for one in peers])
    return rewards.mean().item(), (own - means) / (spreads + 1e-6)


def main(options: argparse.Namespace) -> None:
    trainer = Trainer(options)
    accelerator = trainer.accelerator
    fields = {"group_size": options.group, "steps": 5, "window": (1, 3), "shared_noise": True, **options.request}
    unseen = rollout.Request(options.prompts, **fields | {"shared_noise": False}, seed=-1, adapter="ema")
    if unseen.size % accelerator.num_processes or unseen.group_size < 2:
        raise SystemExit(f"{unseen.size} samples must go evenly into the ranks, in groups of two or more")
    start, sampler = trainer.resume(), Sampler(options, accelerator, trainer.model)

    def evaluate(version: int) -> None:
        mean, _ = scored(sampler.sample(trainer.averaged(), version, unseen))
        accelerator.print(f"version {version}  EMA reward on unseen seeds {mean:+.4f}", flush=True)

    evaluate(start)
    for version in range(start, options.iterations):
        request = rollout.Request(options.prompts, **fields, seed=version)
        batch = sampler.sample(lora.Adapter.from_peft(trainer.model), version, request)
        mean, advantages = scored(batch)
        gap = trainer.learn(batch, advantages, seed=version * accelerator.num_processes + accelerator.process_index)
        trainer.save(version + 1)
        accelerator.print(f"version {version}  digest {batch.digest}  reward {mean:+.4f}  gap {gap:g}", flush=True)
    if start < options.iterations:
        evaluate(options.iterations)
    if accelerator.is_main_process:
        lora.Adapter.from_peft(trainer.model).save(options.output / "adapter")
        trainer.averaged().save(options.output / "ema")
    if sampler.leads:
        sampler.engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="a folder or hub id, with one denoiser")
    parser.add_argument("--prompts", nargs="+", help="none for an unconditional model")
    parser.add_argument("--request", type=json.loads, default={}, help='fields of the Request, as {"height": 512}')
    parser.add_argument("--dtype", default="float32", help="of the base weights")
    parser.add_argument("--mixed-precision", default="no", choices=["no", "bf16", "fp16"])
    parser.add_argument("--shared", type=int, default=0, metavar="REPLICAS", help="use one group on Ray")
    parser.add_argument("--iterations", type=int, default=8)
    parser.add_argument("--group", type=int, default=16, help="samples for each prompt, over all ranks")
    parser.add_argument("--minibatch", type=int, default=3)
    parser.add_argument("--accumulate", type=int, default=3, help="minibatches in each update")
    parser.add_argument("--rate", type=float, default=5e-3)
    parser.add_argument("--output", type=Path, default=Path("lorasync-output"))
    main(parser.parse_args())
    gc.collect()  # the model goes first, as DDP can deadlock if it outlives its gloo group
    PartialState().destroy_process_group()
