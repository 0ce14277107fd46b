"""The whole loop in one file. Copy it, and put your own reward in `reward`."""

import argparse

import torch
from diffusers import DDPMPipeline
from peft import LoraConfig, get_peft_model

import lora
import rollout
import weightsync


def reward(images: torch.Tensor) -> torch.Tensor:
    """From uint8 images [N, H, W, C] to one score each. This one likes them red."""
    red, green, blue = (images.float() / 255).mean((1, 2)).unbind(-1)
    return red - (green + blue) / 2


def main(model: str, iterations: int, replicas: int, output: str) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0", "time_emb_proj"])
    unet = get_peft_model(DDPMPipeline.from_pretrained(model).unet, config).to(device)
    # Log-probs are means over thousands of elements, so gradients are small beside Adam's usual epsilon.
    optimiser = torch.optim.Adam([weight for weight in unet.parameters() if weight.requires_grad], lr=5e-3, eps=1e-12)

    with rollout.launch(model, like=unet, replicas=replicas) as engine:
        for version in range(iterations):
            engine.update_lora(weightsync.publish(lora.Adapter.from_peft(unet), version=version))
            if device != "cpu":
                torch.accelerator.empty_cache()  # for a model that fills the card, see flow_grpo.py
            engine.wake()
            batch = engine.generate(
                rollout.Request(
                    group_size=8, steps=4, window=(0, 2), shared_noise=True, seed=version, min_version=version
                )
            )
            engine.sleep()

            scores = reward(batch.media)
            advantages = batch.advantages(scores)
            ratios = (rollout.replay(unet, batch).cpu() - batch.log_probs).exp()  # exactly 1, but with gradients
            (-advantages[:, None] * ratios).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            print(
                f"version {batch.version}  reward {scores.mean():+.3f}  ratio gap {(ratios - 1).abs().max():g}",
                flush=True,
            )
    lora.Adapter.from_peft(unet).save(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--iterations", type=int, default=8)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--output", default="adapter")
    main(**vars(parser.parse_args()))
