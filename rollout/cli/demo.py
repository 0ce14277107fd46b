"""`lorasync demo`: teach a small real model to paint in warm colours, by reinforcement learning."""

import argparse
import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

import lora
import rollout
import weightsync
from lora.formats.tensor_files import open_safetensors, write_atomically
from rollout.backends.diffusers.loading import default_device, load_pipeline
from rollout.cli import pictures

STEPS = 4
WINDOW = (0, 2)
GROUP = 8
LEARNING_RATE = 3e-3
TARGET_REDNESS = 0.25
UNSEEN = rollout.Request(group_size=16, steps=STEPS, seed=-1, eta=0.0, window=(0, 0))

# The trainer's state, from which a run resumes.
FORMAT = 1
_ENTRY = "lorasync.demo"
_ADAM = ("step", "exp_avg", "exp_avg_sq")  # stored for each weight, as "NUMBER.NAME", beside "NUMBER.weight"


def run(arguments: argparse.Namespace) -> None:
    """Train, resuming any run in the output folder, and write the adapter and pictures of what it learnt."""
    from peft import LoraConfig, get_peft_model

    output: Path = arguments.output
    state = output / "trainer.safetensors"
    foreign = [name for name in ("adapter", "reward.png", "before_after.png") if (output / name).exists()]
    if foreign and not state.exists():
        raise ValueError(f"{output} has no run to resume, and its {foreign[0]} would be lost; choose another --output")
    output.mkdir(parents=True, exist_ok=True)
    device = default_device()
    print(f"Loading {arguments.model} on {device}, for the trainer and for an engine on Ray", flush=True)
    unet = load_pipeline(arguments.model, None).unet.to(device)
    torch.manual_seed(0)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "time_emb_proj"]
    unet = get_peft_model(unet, LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights="gaussian"))
    optimiser = torch.optim.Adam(
        [weight for weight in unet.parameters() if weight.requires_grad], lr=LEARNING_RATE, betas=(0.5, 0.99)
    )
    rewards = restore(state, optimiser, arguments.model)
    if rewards:
        print(f"Resuming {output} after iteration {len(rewards)}", flush=True)

    with rollout.launch(arguments.model, like=unet) as engine:
        before = engine.generate(UNSEEN)
        engine.update_lora(weightsync.publish(lora.Adapter.from_peft(unet), version=len(rewards)))
        gaps = []
        for version in range(len(rewards), arguments.iterations):
            mean, gap, seconds = _iterate(engine, unet, optimiser, version)
            rewards.append(mean)
            gaps.append(gap)
            save(state, optimiser, arguments.model, rewards)
            phases = "  ".join(f"{name} {spent:.2f}s" for name, spent in seconds.items())
            print(
                f"{version + 1:>3}/{arguments.iterations}  reward {mean:+.3f}  version {version + 1}  {phases}",
                flush=True,
            )
        after = engine.generate(UNSEEN)

    first, last = (reward(batch.media).mean().item() for batch in (before, after))
    lora.Adapter.from_peft(unet).save(output / "adapter")
    pictures.write_curve(output / "reward.png", rewards, first, last)
    rows = []
    for start in range(0, len(before), 8):
        for label, batch in (("before", before), (f"after {len(rewards)} iterations, same seeds", after)):
            rows.append((label, [pictures.picture(sample) for sample in batch.media[start : start + 8]]))
    pictures.write_sheet(output / "before_after.png", [""] * 8, rows)
    print(f"Reward on {len(before)} unseen seeds: {first:+.3f} before, {last:+.3f} after")
    if gaps:
        print(f"Largest difference between the engine's log-probs and the trainer's: {max(gaps):g}")
    print(f"Wrote adapter/, reward.png and before_after.png to {output}")


def reward(media: torch.Tensor) -> torch.Tensor:
    """Score each picture's redness: 0 for grey, and 1 at the target.

    Past the target the reward falls again, or the best picture would be plain red.
    """
    red, green, blue = (media.float() / 255).mean((1, 2)).unbind(-1)
    return 1 - ((red - (green + blue) / 2) / TARGET_REDNESS - 1).abs()


def _iterate(
    engine: rollout.EngineGroup, unet: Any, optimiser: torch.optim.Optimizer, version: int
) -> tuple[float, float, dict[str, float]]:
    """Train from `version` to the next. Return the mean reward, the log-probs' largest gap, and each phase's time."""
    seconds = {}

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start

    with phase("generate"):
        request = rollout.Request(
            group_size=GROUP, steps=STEPS, window=WINDOW, shared_noise=True, seed=version, min_version=version
        )
        batch = engine.generate(request)
    with phase("sleep"):
        engine.sleep()
    with phase("train"):
        scores = reward(batch.media)
        advantages = ((scores - scores.mean()) / (scores.std() + 1e-6))[:, None]
        gap = 0.0
        for step in range(batch.log_probs.shape[1]):  # a step at a time, to keep the graph small
            log_probs = rollout.replay(unet, batch, steps=[step]).cpu()
            difference = log_probs - batch.log_probs[:, [step]]
            gap = max(gap, difference.abs().max().item())
            (-advantages * difference.exp()).mean().backward()
        # Means over thousands of elements make gradients so small that Adam's epsilon would swamp them.
        for weight in optimiser.param_groups[0]["params"]:
            weight.grad *= batch.final_latents[0].numel()
        optimiser.step()
        optimiser.zero_grad()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
    with phase("publish"):
        refs = weightsync.publish(lora.Adapter.from_peft(unet), version=version + 1)
    with phase("update"):
        engine.update_lora(refs)
    with phase("wake"):
        engine.wake()
    return scores.mean().item(), gap, seconds


def save(path: Path, optimiser: torch.optim.Optimizer, model: str, rewards: list[float]) -> None:
    """Write the trained weights, the optimiser's state and the rewards so far, atomically."""
    tensors = {}
    for number, weight in enumerate(optimiser.param_groups[0]["params"]):
        tensors[f"{number}.weight"] = weight.detach().cpu()
        state = optimiser.state[weight]
        if state:
            tensors |= {f"{number}.{name}": state[name].cpu() for name in _ADAM}
    write_atomically(
        path, tensors, {_ENTRY: json.dumps({"format": FORMAT, "model": model, "rewards": rewards})}, flush=True
    )


def restore(path: Path, optimiser: torch.optim.Optimizer, model: str) -> list[float]:
    """Load the weights and the optimiser, and return the rewards so far: none, if there is no file."""
    if not path.exists():
        return []
    weights = optimiser.param_groups[0]["params"]
    state: dict[int, dict[str, torch.Tensor]] = {}
    try:
        with open_safetensors(path) as file:
            header = json.loads((file.metadata() or {})[_ENTRY])
            if header["format"] != FORMAT:
                raise ValueError(f"it has format version {header['format']}")
            if header["model"] != model:
                raise ValueError(f"it is a run on {header['model']}")
            names = file.keys()
            for key in names:
                number, name = key.split(".")
                state.setdefault(int(number), {})[name] = file.get_tensor(key).clone()
        for number, weight in enumerate(weights):
            weight.data.copy_(state[number].pop("weight"))
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"cannot resume from {path}: {error}. Choose another --output") from None
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return list(header["rewards"])
