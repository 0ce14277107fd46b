"""Where a trainer's weights, LoRA's aside, differ from those that the engine had when it made a rollout."""

from collections.abc import Iterator, Sequence

import torch

from rollout.families import Denoisers
from rollout.policy import Base, Policy
from rollout.trainer import causes
from weightsync.base_tensors import base_tensors
from weightsync.weights.marks import Trained, trained_in


def pushed_weights(denoisers: Denoisers, policy: Policy) -> list[Trained]:
    """The trained weights that an update had set on the engine. No value is read."""
    if not (policy.base and policy.base.pushed):
        return []
    return [weight for weight in trained_in(denoisers.modules) if weight.tensor.name in policy.base.pushed]


def are_unchanged(weights: list[Trained], policy: Policy) -> bool:
    """Whether the weights are as they were pushed. A rank with no part of any cannot tell, and says no."""
    return not weights or (any(weight.size for weight in weights) and not any(moved_names(weights, policy)))


def moved_names(weights: list[Trained], policy: Policy) -> Iterator[str]:
    """The names of those that are not as pushed. Smallest first, so that after an optimiser step little is read."""
    assert policy.base is not None
    for weight in sorted((weight for weight in weights if weight.size), key=lambda weight: weight.size):
        held = policy.base.weights[weight.tensor.name]
        if not weight.is_as_pushed(held.dtype, held.digest, policy.weights_version):
            yield weight.tensor.name


def unpushed_names(denoisers: Denoisers, base: Base | None) -> list[str]:
    """The names of the weights that require grad, and that no update had set."""
    pushed = base.pushed if base else ()
    return [tensor.name for tensor in base_tensors(denoisers.modules) if tensor.trained and tensor.name not in pushed]


def unpushed_cause(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [
        "trained parameters outside the adapter never reach the engine unless they are pushed: "
        f"{causes.some_of(names)}. Freeze them with requires_grad_(False), or push them with update_weights"
    ]


def moved_cause(names: Sequence[str], weights_version: int | None) -> list[str]:
    if not names:
        return []
    return [
        f"trained weights have changed since weights version {weights_version}, as after an optimiser step or an EMA "
        f"swap: {causes.some_of(names)}. Push them again with update_weights"
    ]


def differences(denoisers: Denoisers, base: Base | None, weights_version: int | None) -> list[str]:
    """Name the weights that differ from the engine's. This hashes every weight, and under FSDP2 gathers them."""
    # Read first, whatever the rollout has: the other ranks are gathering too.
    own = {tensor.name: (tensor, tensor.digest()) for tensor in base_tensors(denoisers.modules)}
    if base is None or causes.by_vllm_omni(base):
        return unpushed_cause(unpushed_names(denoisers, base)) if weights_version is None else []
    changed = []
    for name, (tensor, digest) in own.items():
        theirs = base.weights.get(name)
        if digest and (theirs is None or (theirs.dtype == tensor.dtype_name and theirs.digest != digest)):
            changed.append(tensor)
    buffers = [tensor.name for tensor in changed if tensor.is_buffer and tensor.name in base.pushed]
    other = [tensor.name for tensor in changed if not tensor.trained and tensor.name not in buffers]
    other += [name for name in base.weights if name not in own and name.partition(".")[0] in denoisers.modules]
    trained = [tensor.name for tensor in changed if tensor.trained]
    unfrozen = all(tensor.trained for tensor, _ in own.values() if isinstance(tensor.stored, torch.nn.Parameter))
    advice = ""
    if trained and unfrozen and not base.pushed:  # it may only be as loaded, with nothing frozen yet
        other, trained = other + trained, []
        advice = ". If they are being trained, push them with update_weights"
    found = moved_cause([name for name in trained if name in base.pushed] + buffers, weights_version)
    found += unpushed_cause([name for name in trained if name not in base.pushed])
    if other:
        found.append(f"other base weights: the trainer's differ from the engine's in {causes.some_of(other)}{advice}")
    return found
