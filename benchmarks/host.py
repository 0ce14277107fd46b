"""The host's share of sampling and of training: published depths at almost no width, on one thread of the CPU.

What is left is Python and the launching of kernels, which is what a GPU would wait for.
"""

import copy
import functools
import gc
from collections.abc import Iterator
from typing import Any

import diffusers
import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lora
import rollout
import weightsync
from benchmarks import models
from benchmarks.timing import Row, Work, interleave

STEPS, ROUNDS = 10, 3
TIME, OPERATIONS = 1 / 1.4, 1 / 1.25
_HEADS = {"attention_head_dim": 16, "num_attention_heads": 1, "joint_attention_dim": 16}
_ATTENTION = [f"attn.{name}" for name in models.ATTENTION]
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "split", "unbind", "promote_types")


def run(_: torch.device) -> Iterator[Row]:
    torch.set_num_threads(1)
    diffusers.logging.set_verbosity_error()
    for size in (8, 32):
        yield from compare("SD3.5", size)
        yield from compare("FLUX", size)
        yield from compare("Qwen-Image", size)
        yield from compare("Qwen-Image", size, lengths=3, training=False)
        yield from compare("Qwen-Image", size, lengths=size, training=size == 8)


def compare(name: str, size: int, lengths: int = 1, *, training: bool = True) -> Iterator[Row]:
    """The prompts have that many different `lengths`."""
    torch.manual_seed(0)
    base, targets, fields = {"SD3.5": _sd35, "FLUX": _flux, "Qwen-Image": _qwen}[name]()
    base.set_progress_bar_config(disable=True)
    stock = copy.deepcopy(base)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets, init_lora_weights=False)
    trainer = peft.inject_adapter_in_model(config, stock.transformer).eval()
    tokens = max(6, lengths + 3)
    inputs = {"prompt_embeds": torch.randn(size, tokens, 16)}
    if name != "Qwen-Image":
        inputs["pooled_prompt_embeds"] = torch.randn(size, 16)
    elif lengths > 1:
        inputs["prompt_embeds_mask"] = torch.arange(tokens) < tokens - torch.arange(size)[:, None] % lengths
    request = rollout.Request(inputs=inputs, steps=STEPS, seed=0, decode=False, height=32, width=32, **fields)
    what = f"{name}, batch {size}" + (f", {lengths} lengths of prompt" if lengths > 1 else "")

    def sample_stock() -> None:
        stock(**inputs, **fields, height=32, width=32, num_inference_steps=STEPS, output_type="latent")

    call: dict[str, Any] = {}
    with trainer.register_forward_pre_hook(lambda _, __, kwargs: call.update(kwargs), with_kwargs=True):
        sample_stock()
    with rollout.Engine(base, device="cpu") as engine:
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=0))
        batch = engine.generate(request)
        gc.freeze()
        work: dict[str, Work] = {"ours": functools.partial(engine.generate, request), "peer": sample_stock}
        times = {side: [one / STEPS for one in own] for side, own in interleave(work, ROUNDS, warm=0).items()}
        yield Row(f"A step: {what}", "diffusers and PEFT", times["ours"], times["peer"], TIME)
        ours, peer = ([_operations(one) / STEPS] for one in work.values())
        yield Row("... its operations", "diffusers and PEFT", ours, peer, OPERATIONS, "kernels")
    if not training:
        return
    work = {  # in a new order each time, so that unequal prompts never have the same padding twice
        "ours": lambda: rollout.replay(trainer, batch, samples=torch.randperm(size), steps=[0]).sum().backward(),
        "peer": lambda: trainer(**call)[0].square().mean().backward(),
    }
    for label in ("... `replay` and backward", "... with checkpointing"):
        times = interleave(work, 2 * ROUNDS + 1)
        yield Row(label, "PEFT's forward and backward", times["ours"], times["peer"], TIME)
        trainer.enable_gradient_checkpointing()


def _sd35() -> tuple[Any, list[str], dict[str, Any]]:
    model = diffusers.SD3Transformer2DModel(
        sample_size=4, in_channels=4, out_channels=4, num_layers=24, caption_projection_dim=16, pos_embed_max_size=8,
        pooled_projection_dim=16, qk_norm="rms_norm", dual_attention_layers=tuple(range(13)), **_HEADS,
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(model, scheduler, *[None] * 7), _ATTENTION, {"guidance_scale": 1.0}


def _flux() -> tuple[Any, list[str], dict[str, Any]]:
    model = diffusers.FluxTransformer2DModel(
        in_channels=16, pooled_projection_dim=16, axes_dims_rope=(4, 6, 6), guidance_embeds=True, **_HEADS
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline = diffusers.FluxPipeline(scheduler, *[None] * 5, model)
    return pipeline, [*_ATTENTION, "net.0.proj", "net.2"], {"guidance_scale": 3.5}


def _qwen() -> tuple[Any, list[str], dict[str, Any]]:
    model = diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, axes_dims_rope=(4, 6, 6), **_HEADS)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.QwenImagePipeline(scheduler, *[None] * 3, model), [*_ATTENTION, "net.0.proj", "net.2"], {}


def _operations(work: Work) -> int:
    """Those of torch's that would launch a kernel."""
    count = 0

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal count
            count += not (operation.is_view or operation.__name__.startswith(_NO_KERNEL))
            return operation(*args, **kwargs or {})

    with Counting():
        work()
    return count
