"""Replay against the engine's log-probs, under each attention kernel and in other batches, and its gradients."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lora.compare import largest_gap
from rollout.checks.machine.result import NotRun, Result
from rollout.checks.machine.speed import quickest
from rollout.checks.machine.subject import Subject
from rollout.errors import ReplayMismatch
from rollout.result.rollout import Rollout
from rollout.trainer.replaying import replay

KERNELS = {
    "default": None,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def replay_under(subject: Subject, kernel: str, masked: bool) -> Result:
    """Check that replay is exact when the engine prefers `kernel`. Replay must learn of that from the rollout."""
    _require_family(subject)
    with subject.serving() as engine, _preferring(KERNELS[kernel]):
        batch = engine.generate(subject.request(unequal=masked))
    if masked and not _has_mask(subject, batch):
        raise NotRun("this model's attention takes no mask")
    with subject.training():
        log_probs = _replayed(subject, batch)
        used = _kernels_behind(log_probs)
        gap = largest_gap(log_probs.detach().cpu(), batch.log_probs).item()
        if kernel not in ("default", *used) and not gap:  # with a gap, the engine alone may have had it
            raise NotRun(f"the device has no such kernel for this call with gradients, and chose {', '.join(used)}")
        log_probs.sum().backward()
        gradients = [weight.grad.norm() for weight in subject.trained() if weight.grad is not None]
        norm = torch.stack(gradients).norm().item() if gradients else 0.0
    return Result.judged(
        f"gap {gap:.2g}, on {', '.join(used)}",
        {"gap": gap, "gradient_norm": norm, "kernels": used},
        {"the log-probs differ": gap != 0, f"the gradient's norm is {norm:g}": not 0 < norm < torch.inf},
    )


def masked_gradients(subject: Subject) -> Result:
    """Check the gradients of torch's own choice of kernel, where cuDNN's gives NaN on Hopper (pytorch#196678).

    That takes a mask, a length of 64 over a multiple of 128, and scores below -89, which random weights do not give.
    """
    length = 192
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(4, 1, 2, length, 128, generator=generator).to(subject.device, subject.dtype) / 8
    query, key, value, gradient = noise[0] + 4, noise[1] - 3, noise[2], noise[3]  # scores are near -136
    query, key, value = inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    mask = (torch.arange(length) < length - 8).repeat(1, 1, length, 1).to(subject.device)
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
    used = _kernels_behind(output)
    wrong = sum(int((~grad.isfinite()).sum()) for grad in torch.autograd.grad(output, inputs, gradient))
    advice = "; call torch.backends.cuda.enable_cudnn_sdp(False) before you start" if "cudnn" in used else ""
    return Result.judged(
        f"{wrong:,} values are not finite at a length of {length}, on {', '.join(used)}",
        {"values_not_finite": wrong, "kernels": used},
        {f"training with a mask can give NaN{advice}": wrong > 0},
    )


def batch_invariance(subject: Subject) -> Result:
    """Check that a batch-invariant engine's samples and their replay are the same in any batch, and time the cost."""
    _require_family(subject)
    request = subject.request(unequal=True, group_size=2)
    rows = [3, 0, 2]
    with subject.serving(batch_invariant=True) as engine:
        batch = engine.generate(request)
        alone = [subject.same(engine.generate(request, samples=[row]), batch[row]) for row in range(len(batch))]
    with subject.serving(batch_invariant=False) as engine:
        plain = engine.generate(request)
    with subject.training():
        gap = largest_gap(_replayed(subject, batch, samples=rows).detach().cpu(), batch.log_probs[rows]).item()
        with torch.no_grad():
            seconds, plain_seconds = quickest(
                subject, lambda: _replayed(subject, batch), lambda: _replayed(subject, plain)
            )
    cost = seconds / plain_seconds
    return Result.judged(
        f"gap {gap:.2g} in another batch; it costs {cost:.2f} times a plain forward pass",
        {"gap": gap, "cost": cost},
        {"a sample alone differs from itself in a batch": not all(alone), "a shuffled replay differs": gap != 0},
    )


def _require_family(subject: Subject) -> None:
    if subject.family is None:
        raise NotRun(f"{type(subject.pipeline).__name__} has no model family, and so no trajectories")


def _replayed(subject: Subject, batch: Rollout, **options: Any) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReplayMismatch)  # the row says so
        return replay(subject.trainer, batch, on_mismatch="warn", **options)


@contextlib.contextmanager
def _preferring(kernel: SDPBackend | None) -> Iterator[None]:
    """Prefer an attention kernel. The math kernel comes next, for the encoders and the VAE, which it may not suit."""
    with contextlib.ExitStack() as stack:
        if kernel is not None:
            stack.enter_context(sdpa_kernel(list(dict.fromkeys([kernel, SDPBackend.MATH])), set_priority=True))
        yield


def _has_mask(subject: Subject, batch: Rollout) -> bool:
    assert subject.family is not None
    return any(name.endswith("mask") for part in batch.batches() for name in subject.family.collate(part.conditioning))


def _kernels_behind(output: Tensor) -> list[str]:
    """Return the attention kernels that ran, by their nodes in the autograd graph. The math kernel has no node."""
    kernels, seen = set(), set()
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            fused = re.match(r"ScaledDotProduct(\w+?)Attention", node.name())
            if fused:
                kernels.add(fused[1].lower())
    return sorted(kernels) or ["math"]
