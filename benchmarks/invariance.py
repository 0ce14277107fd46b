"""What batch invariance costs a forward pass."""

from collections.abc import Iterator
from typing import Any

import diffusers
import torch

import lora
from benchmarks import models
from benchmarks.timing import Row, interleave
from rollout.sampling.invariance import by_row, padded_text

BATCH = 4
TEXT = 32
TARGET = 1 / 1.10  # at 1,024 tokens


@torch.no_grad()
def run(device: torch.device) -> Iterator[Row]:
    for side in (16, 32):
        yield _compare(f"SD3, {side * side:,} tokens", _sd3(device, side), side)
    yield _compare("Qwen-Image with unequal prompts, 1,024 tokens", _qwen(device, 32), 32)


def _compare(what: str, forward: Any, side: int) -> Row:
    def invariant() -> None:
        with by_row(True):
            forward()

    times = interleave({"invariant": invariant, "plain": forward}, 21, warm=2)
    target = TARGET if side == 32 else None
    return Row(f"Batch-invariant forward: {what}", "a plain forward", times["invariant"], times["plain"], target)


def _sizes(device: torch.device) -> dict[str, int]:
    heads, layers = (24, 24) if device.type == "cuda" else (8, 4)
    return {"num_attention_heads": heads, "num_layers": layers, "attention_head_dim": 64, "joint_attention_dim": 256}


def _serving(model: Any, device: torch.device) -> Any:
    """As an engine has it: frozen, and with an adapter."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.nn.Module.to(model.eval().requires_grad_(False), device, dtype)
    manager = lora.Manager(model)
    manager.add("policy", lora.Adapter.from_peft(models.adapted_copy(model)))
    manager.activate("policy")
    return model


def _noise(model: Any, *shape: int) -> torch.Tensor:
    return torch.randn(BATCH, *shape, device=model.device, dtype=model.dtype)


def _sd3(device: torch.device, side: int) -> Any:
    sizes = _sizes(device)
    width = 64 * sizes["num_attention_heads"]
    model = diffusers.SD3Transformer2DModel(
        **sizes, caption_projection_dim=width, pooled_projection_dim=256, pos_embed_max_size=side
    )
    model = _serving(model, device)
    inputs = _noise(model, 16, 2 * side, 2 * side), _noise(model, TEXT, 256), _noise(model, 256), _noise(model)
    return lambda: model(*inputs)


def _qwen(device: torch.device, side: int) -> Any:
    model = _serving(diffusers.QwenImageTransformer2DModel(**_sizes(device), axes_dims_rope=(8, 28, 28)), device)
    tokens, text, timestep = _noise(model, side * side, 64), _noise(model, TEXT, 256), _noise(model)
    real = torch.arange(TEXT) < torch.linspace(TEXT / 2, TEXT, BATCH)[:, None]

    def forward() -> None:
        with padded_text(text, real, side * side) as (embeds, mask):
            model(tokens, embeds, mask, timestep, [[(1, side, side)]] * BATCH)

    return forward
