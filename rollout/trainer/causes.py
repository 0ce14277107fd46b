"""The settings and base weights that can make a trainer's log-probs differ. Each check returns sentences.

None here needs a collective.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lora import fsdp
from lora.peft.layers import lora_layers
from rollout.families import Denoisers
from rollout.result import base_weights
from rollout.result.policy import VLLM_OMNI, Base, Policy
from rollout.result.rollout import Rollout, batch_rows, samples_of
from rollout.sampling import precision
from rollout.trainer.scoring import spec_of
from weightsync.base import base_tensors, dtype_name
from weightsync.weights.marks import Trained, trained_in

_MAKE_IT_LIKE = "make the engine with like=trainer, once the trainer is wrapped"


class AutocastWatch:
    """A record of the autocast under which a denoiser's layers really run.

    It takes a hook to see that, as accelerate turns its own autocast on inside `forward`.
    """

    def __init__(self, denoisers: Denoisers) -> None:
        self.seen: set[str | None] = set()
        self._denoisers = denoisers

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Add to `seen` the autocast of each forward pass in the block."""
        with contextlib.ExitStack() as stack:
            # A hook would have compiled code compiled again.
            for model in () if self._denoisers.compiled else self._denoisers.modules.values():
                layer = next((module for module in model.modules() if isinstance(module, nn.Linear)), None)
                if layer:
                    stack.enter_context(layer.register_forward_pre_hook(self._look))
            yield

    def _look(self, *_: Any) -> None:
        kind = self._denoisers.device.type
        self.seen.add(dtype_name(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None)


def in_settings(denoisers: Denoisers, rollout: Rollout, rows: Sequence[int], watch: AutocastWatch) -> list[str]:
    """Return every cause that is found without comparing the values of adapters or weights."""
    base = base_of(rollout, rows)
    return [
        *_dtypes(denoisers, base),
        *_autocast(rollout, rows, watch),
        *_fsdp_inputs(denoisers, base),
        *merged(denoisers),
        *dropout(denoisers),
        *_compilation(denoisers, rollout, rows),
        *_cut_batch(rollout, rows),
        *_kernels(denoisers, rollout, rows, base),
    ]


def dropout(denoisers: Denoisers) -> list[str]:
    """Return the cause that the trainer has dropout on, if it has."""
    if any(isinstance(layer, nn.Dropout) and layer.p and layer.training for layer in denoisers.layers):
        return [
            "the trainer's model has dropout switched on, so it cannot repeat the engine's log-probs; "
            "set lora_dropout=0 or call .eval()"
        ]
    return []


def _dtypes(denoisers: Denoisers, base: Base | None) -> list[str]:
    tensors = base_tensors(denoisers.modules)
    weights = base.weights if base else {}
    differing = [
        tensor for tensor in tensors if tensor.name in weights and weights[tensor.name].dtype != tensor.dtype_name
    ]
    if not differing:
        return []
    own = differing[0].dtype_name
    theirs = weights[differing[0].name].dtype
    cause = (
        f"the base weights have another dtype: {own} on the trainer and {theirs} on the engine, in "
        f"{some_of([tensor.name for tensor in differing])}. Load both with from_pretrained(dtype=...), as .to() and "
        f"mixed-precision policies also narrow what it keeps in float32; or {_MAKE_IT_LIKE}"
    )
    if any(tensor.trained for tensor in differing) and own == "float32" and theirs in ("bfloat16", "float16"):
        cause += f". For float32 master weights, give the engine its denoiser in float32, and autocast={theirs!r}"
    return [cause]


def _autocast(rollout: Rollout, rows: Sequence[int], watch: AutocastWatch) -> list[str]:
    engines = {spec_of(samples_of(rollout)[row]).precision.autocast for row in rows}
    return [
        f"the trainer's forward turns on autocast to {name}, as accelerate's mixed precision does, and the engine's "
        f"did not. Give the engine autocast={name!r}, or {_MAKE_IT_LIKE}"
        for name in sorted(filter(None, watch.seen - engines))
    ]


def _fsdp_inputs(denoisers: Denoisers, base: Base | None) -> list[str]:
    settings = sorted(set().union(*map(fsdp.input_casts, denoisers.modules.values())))
    if not settings or base_weights.repeats_casts(base):
        return []
    return [
        "FSDP's mixed-precision policy rounds inputs, such as timesteps and rotary tables. "
        f"Set {' and '.join(f'{name}=False' for name in settings)}, or {_MAKE_IT_LIKE}"
    ]


def merged(denoisers: Denoisers) -> list[str]:
    """Return the cause that the trainer has merged an adapter, if it has."""
    if any(layer.merged for model in denoisers.modules.values() for layer in lora_layers(model)):
        return ["the trainer has merged an adapter into its weights, which rounds it. Unmerge it"]
    return []


def _compilation(denoisers: Denoisers, rollout: Rollout, rows: Sequence[int]) -> list[str]:
    specs = [spec_of(samples_of(rollout)[row]) for row in rows]
    causes = []
    if not all(spec.exact for spec in specs) and not _by_vllm_omni(base_of(rollout, rows)):
        causes.append("compilation or fused kernels on the engine: it has compile=True or fused_lora=True")
    if denoisers.compiled and not all(spec.batch_invariant for spec in specs):
        causes.append(
            "compilation: the trainer's model goes through torch.compile, whose kernels round in their own way"
        )
    return causes


def _cut_batch(rollout: Rollout, rows: Sequence[int]) -> list[str]:
    for places in batch_rows(rollout, rows):
        sample = samples_of(rollout)[rows[places[0]]]
        if len(places) < sample.batch_size and not spec_of(sample).batch_invariant:
            return [
                f"a cut batch: {len(places)} of the {sample.batch_size} samples that the engine ran together are "
                "replayed without the rest. Leave batch_invariant=False out, or replay whole rollout.batches()"
            ]
    return []


def _kernels(denoisers: Denoisers, rollout: Rollout, rows: Sequence[int], base: Base | None) -> list[str]:
    if _by_vllm_omni(base):
        return [
            "the engine was vLLM-Omni, whose model code rounds in its own way; see docs/guides/vllm-omni.md. "
            "Its base weights cannot be compared with the trainer's, so for a larger gap check those and their dtype"
        ]
    causes = []
    if base:
        casts = base_weights.repeats_casts(base) and any(map(fsdp.policies_of, denoisers.modules.values()))
        attention = str(dataclasses.replace(base_weights.module_settings(denoisers.modules), casts=casts))
        if attention != base.attention:
            causes.append(f"other attention code: the trainer has {attention}, and the engine had {base.attention}")
        platform = base_weights.platform(denoisers.device)
        if platform != base.platform:
            causes.append(
                f"another device or release: the trainer is on {platform}, and the engine was on {base.platform}"
            )
    recorded = spec_of(samples_of(rollout)[rows[0]]).precision.switches
    own = precision.read_switches()
    for name in recorded.keys() - precision.repeatable_switches(recorded).keys():
        if recorded[name] != own[name]:
            causes.append(f"other attention code: the trainer has {own[name]}, and the engine had {recorded[name]}")
    if denoisers.device.type == "cuda" and recorded.get("cudnn_benchmark"):
        causes.append("torch.backends.cudnn.benchmark was on for the engine, so each process picks kernels by timing")
    workspace = recorded.get("blas_workspace", own["blas_workspace"])
    if denoisers.device.type == "cuda" and workspace != own["blas_workspace"]:
        causes.append(
            f"another cuBLAS workspace: the trainer has {own['blas_workspace']!r}, and the engine had {workspace!r}. "
            "Start both with the same CUBLAS_WORKSPACE_CONFIG and CUBLASLT_WORKSPACE_SIZE"
        )
    return causes


def pushed_weights(denoisers: Denoisers, policy: Policy) -> list[Trained]:
    """Return the trained weights that an update had set on the engine. No value is read."""
    if not (policy.base and policy.base.pushed):
        return []
    return [weight for weight in trained_in(denoisers.modules) if weight.tensor.name in policy.base.pushed]


def are_unchanged(weights: list[Trained], policy: Policy) -> bool:
    """Return whether the weights are as they were pushed. A rank with no part of any cannot tell, and says no."""
    return not weights or (any(weight.size for weight in weights) and not any(moved_names(weights, policy)))


def moved_names(weights: list[Trained], policy: Policy) -> Iterator[str]:
    """Yield the names of the weights that have changed since they were pushed.

    The smallest come first, so that after an optimiser step little is read.
    """
    assert policy.base is not None
    for weight in sorted((weight for weight in weights if weight.size), key=lambda weight: weight.size):
        held = policy.base.weights[weight.tensor.name]
        if not weight.is_as_pushed(held.dtype, held.digest, policy.weights_version):
            yield weight.tensor.name


def unpushed_names(denoisers: Denoisers, base: Base | None) -> list[str]:
    """Return the names of the weights that require grad, and that no update had set."""
    pushed = base.pushed if base else ()
    return [tensor.name for tensor in base_tensors(denoisers.modules) if tensor.trained and tensor.name not in pushed]


def unpushed_cause(names: Sequence[str]) -> list[str]:
    """Return the cause that these trained weights were never pushed, if there are any."""
    if not names:
        return []
    return [
        "trained parameters outside the adapter never reach the engine unless they are pushed: "
        f"{some_of(names)}. Freeze them with requires_grad_(False), or push them with update_weights"
    ]


def moved_cause(names: Sequence[str], weights_version: int | None) -> list[str]:
    """Return the cause that these weights have changed since their push, if there are any."""
    if not names:
        return []
    return [
        f"trained weights have changed since weights version {weights_version}, as after an optimiser step or an EMA "
        f"swap: {some_of(names)}. Push them again with update_weights"
    ]


def in_weights(denoisers: Denoisers, base: Base | None, weights_version: int | None) -> list[str]:
    """Name the weights that differ from the engine's. This hashes every weight, and under FSDP2 gathers them."""
    # Read first, whatever the rollout has: the other ranks are gathering too.
    own = {tensor.name: (tensor, tensor.digest()) for tensor in base_tensors(denoisers.modules)}
    if base is None or _by_vllm_omni(base):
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
    causes = moved_cause([name for name in trained if name in base.pushed] + buffers, weights_version)
    causes += unpushed_cause([name for name in trained if name not in base.pushed])
    if other:
        causes.append(f"other base weights: the trainer's differ from the engine's in {some_of(other)}{advice}")
    return causes


def some_of(names: Sequence[str]) -> str:
    """List the first three names for a message, and count the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def base_of(rollout: Rollout, rows: Sequence[int]) -> Base | None:
    """Return the first base that these samples record, or None."""
    return next(filter(None, (samples_of(rollout)[row].policy.base for row in rows)), None)


def _by_vllm_omni(base: Base | None) -> bool:
    """Return whether vLLM-Omni was the engine that had this base."""
    return base is not None and base.platform == VLLM_OMNI
