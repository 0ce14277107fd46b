"""The known reasons why a trainer's log-probs differ from the engine's, each as a list of sentences.

None here needs a collective.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lora import fsdp, marks
from lora.formats import live
from lora.names import components_of
from rollout import base_weights, peft_layers
from rollout.families import Denoisers
from rollout.policy import VLLM_OMNI, Applied, Base
from rollout.result import Rollout, batch_rows, samples_of
from rollout.sampling import switches
from rollout.trainer.batching import spec_of
from weightsync.base_tensors import base_tensors

GUESSED_SCALE = (
    "a guessed scale: the engine has the trainer's tensors with alpha equal to rank, as a state dict or a file with no "
    "config is read. Push Adapter.from_peft(model), or give from_state_dict the LoraConfig"
)


class AutocastWatch:
    """Sees the autocast under which a denoiser's layers really run: accelerate turns its own on inside `forward`."""

    def __init__(self, denoisers: Denoisers) -> None:
        self.seen: set[str | None] = set()
        self._denoisers = denoisers

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # A hook would have compiled code compiled again.
            for model in () if self._denoisers.compiled else self._denoisers.modules.values():
                if layer := next((module for module in model.modules() if isinstance(module, nn.Linear)), None):
                    stack.enter_context(layer.register_forward_pre_hook(self._look))
            yield

    def _look(self, *_: Any) -> None:
        kind = self._denoisers.device.type
        self.seen.add(_name(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None)


def gap_between(replayed: Tensor, recorded: Tensor) -> Tensor:
    """The largest difference, which is infinite where only one side has a NaN."""
    same = (replayed == recorded) | (replayed.isnan() & recorded.isnan())
    return (replayed - recorded).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max()


def local(denoisers: Denoisers, rollout: Rollout, rows: Sequence[int], watch: AutocastWatch) -> list[str]:
    """All those that need no judgement of which adapter the trainer has."""
    base = base_of(rollout, rows)
    found = [*_dtypes(denoisers, base), *_autocast(rollout, rows, watch), *_fsdp_inputs(denoisers)]
    found += [*_merged(denoisers), *dropout(denoisers), *_compilation(denoisers, rollout, rows)]
    return found + _cut_batch(rollout, rows) + _kernels(denoisers, rollout, rows, base)


def base_of(rollout: Rollout, rows: Sequence[int]) -> Base | None:
    return next(filter(None, (samples_of(rollout)[row].policy.base for row in rows)), None)


def by_vllm_omni(base: Base | None) -> bool:
    return base is not None and base.platform == VLLM_OMNI


def active_adapters(denoisers: Denoisers) -> list[str]:
    names: dict[str, None] = {}
    for layer in _lora_layers(denoisers):
        if not layer.disable_adapters:
            names |= dict.fromkeys(name for name in layer.active_adapters if name in layer.lora_A)
    return list(names)


def trains_lora(denoisers: Denoisers) -> bool:
    """Whether an adapter that is on requires grad."""
    for layer in _lora_layers(denoisers):
        for name in set(layer.active_adapters) & set(layer.lora_A):
            if any(weight.requires_grad for weight in live.factors_of(layer, name)[1].parameters()):
                return True
    return False


def left_out(denoisers: Denoisers, trained: Applied) -> list[str]:
    """For denoisers that have the trained adapter too, but were not in the snapshot that was pushed."""
    found = {name: marks.find(model, trained.digest) for name, model in denoisers.modules.items()}
    adapter_name = next((mark.adapter_name for mark in found.values() if mark), None)
    return [
        f"an adapter that was not served: the trainer's {name} has {adapter_name!r} too, and the push left that out. "
        "Call Adapter.from_peft on an object that has all the denoisers"
        for name, model in denoisers.modules.items()
        if adapter_name and not found[name] and next(live.layers_with(model, adapter_name), None)
    ]


def lora_has_effect(denoisers: Denoisers) -> bool:
    """Whether this rank's part of some B that is on, and is being trained, is no longer zero. This reads them."""
    for model in denoisers.modules.values():
        shards = fsdp.shards_of(model)
        for layer in live.layers_with(model, None):
            for name in set(layer.active_adapters) & set(layer.lora_A):
                up = live.factors_of(layer, name)[1]
                shard = shards.get((up, "weight"))
                values, is_trained = (shard.local, shard.trained) if shard else (up.weight, up.weight.requires_grad)
                if is_trained and values.any():
                    return True
    return False


def unpushed(denoisers: Denoisers, base: Base | None) -> list[str]:
    """The names of the weights that require grad, and that no update had set."""
    pushed = base.pushed if base else ()
    return [tensor.name for tensor in base_tensors(denoisers.modules) if tensor.trained and tensor.name not in pushed]


def trained(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [
        f"trained parameters outside the adapter never reach the engine unless they are pushed: {some_of(names)}. "
        "Freeze them with requires_grad_(False), or push them with update_weights"
    ]


def moved(names: Sequence[str], weights_version: int | None) -> list[str]:
    if not names:
        return []
    return [
        f"trained weights have changed since weights version {weights_version}, as after an optimiser step or an EMA "
        f"swap: {some_of(names)}. Push them again with update_weights"
    ]


def computing_dtype(model: nn.Module, adapter_name: str) -> torch.dtype | None:
    """The dtype to which FSDP casts the adapter's factors, if it does."""
    shards = fsdp.shards_of(model)
    for layer in live.layers_with(model, adapter_name) if shards else ():
        shard = shards.get((live.factors_of(layer, adapter_name)[0], "weight"))
        if shard and shard.dtype != shard.local.dtype:
            return shard.dtype
    return None


def factor_dtype(model: nn.Module, adapter_name: str, pushed: torch.dtype | None) -> list[str]:
    """`pushed` is the dtype in which the engine has the factors, if that is not simply the one they are stored in."""
    cast = computing_dtype(model, adapter_name)
    layer = next(live.layers_with(model, adapter_name), None)
    if layer is None:
        return []
    down, shards = live.factors_of(layer, adapter_name)[0], fsdp.shards_of(model)
    stored = shards[down, "weight"].local.dtype if (down, "weight") in shards else down.weight.dtype
    if (pushed or stored) == (cast or stored):
        return []
    return [
        f"another dtype: the trainer computes the adapter in {_name(cast or stored)}, and the engine was given it in "
        f"{_name(pushed or stored)}. Push Adapter.from_peft(model, dtype={cast or stored})"
    ]


def lora_scale(trained: Applied) -> list[str]:
    if trained.scale in (None, 1):
        return []
    return [
        f"the rollout was made with lora_scale={trained.scale:g}, or that scale for {trained.name!r} in its stack, "
        "which the trainer does not apply. Sample at 1"
    ]


@contextlib.contextmanager
def without_weight(denoisers: Denoisers, model: Any, trained: Applied) -> Iterator[set[str]]:
    """For its length, takes the rollout's scale off the adapters to which `set_adapters` gave it. Yields those."""
    roots = dict(denoisers.modules) if isinstance(model, nn.Module) else components_of(model)
    adapters = [] if trained.scale in (None, 1) else peft_layers.active_in(roots)
    weighted = [adapter for adapter in adapters if adapter.weight() == trained.scale]
    with contextlib.ExitStack() as stack:
        for adapter in weighted:
            stack.enter_context(adapter.unweighted())
        yield {adapter.name for adapter in weighted}


def dropout(denoisers: Denoisers) -> list[str]:
    if any(isinstance(layer, nn.Dropout) and layer.p and layer.training for layer in denoisers.layers):
        return [
            "the trainer's model has dropout switched on, so it cannot repeat the engine's log-probs; "
            "set lora_dropout=0 or call .eval()"
        ]
    return []


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _dtypes(denoisers: Denoisers, base: Base | None) -> list[str]:
    tensors = base_tensors(denoisers.modules)
    weights = base.weights if base else {}
    other = [one for one in tensors if one.name in weights and weights[one.name].dtype != one.dtype_name]
    if not other:
        return []
    own, theirs = other[0].dtype_name, weights[other[0].name].dtype
    cause = (
        f"the base weights have another dtype: {own} on the trainer and {theirs} on the engine, in "
        f"{some_of([one.name for one in other])}. Load both with from_pretrained(dtype=...), as .to() and "
        "mixed-precision policies also narrow what it keeps in float32"
    )
    if any(one.trained for one in other) and own == "float32" and theirs in ("bfloat16", "float16"):
        cause += f". For float32 master weights, give the engine its denoiser in float32, and autocast={theirs!r}"
    return [cause]


def _autocast(rollout: Rollout, rows: Sequence[int], watch: AutocastWatch) -> list[str]:
    engines = {spec_of(samples_of(rollout)[row]).precision.autocast for row in rows}
    return [
        f"the trainer's forward turns on autocast to {name}, as accelerate's mixed precision does, and the engine's "
        f"did not. Give the engine autocast={name!r}"
        for name in sorted(filter(None, watch.seen - engines))
    ]


def _fsdp_inputs(denoisers: Denoisers) -> list[str]:
    settings = sorted(set().union(*map(fsdp.input_casts, denoisers.modules.values())))
    if not settings:
        return []
    return [
        "FSDP's mixed-precision policy rounds inputs, such as timesteps and rotary tables. "
        f"Set {' and '.join(f'{name}=False' for name in settings)}"
    ]


def _merged(denoisers: Denoisers) -> list[str]:
    if any(layer.merged for layer in _lora_layers(denoisers)):
        return ["the trainer has merged an adapter into its weights, which rounds it. Unmerge it"]
    return []


def _compilation(denoisers: Denoisers, rollout: Rollout, rows: Sequence[int]) -> list[str]:
    specs = [spec_of(samples_of(rollout)[row]) for row in rows]
    found = []
    if not all(spec.exact for spec in specs) and not by_vllm_omni(base_of(rollout, rows)):
        found.append("compilation or fused kernels on the engine: it has compile=True or fused_lora=True")
    if denoisers.compiled and not all(spec.batch_invariant for spec in specs):
        found.append(
            "compilation: the trainer's model goes through torch.compile, whose kernels round in their own way"
        )
    return found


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
    if by_vllm_omni(base):
        return [
            "the engine was vLLM-Omni, whose model code rounds in its own way; docs/backends.md has the usual gaps. "
            "Its base weights cannot be compared with the trainer's, so for a larger gap check those and their dtype"
        ]
    found = []
    if base and (attention := base_weights.attention(denoisers.modules)) != base.attention:
        found.append(f"other attention code: the trainer has {attention}, and the engine had {base.attention}")
    if base and (platform := base_weights.platform(denoisers.device)) != base.platform:
        found.append(f"another device or release: the trainer is on {platform}, and the engine was on {base.platform}")
    recorded, own = spec_of(samples_of(rollout)[rows[0]]).precision.switches, switches.read()
    for name in recorded.keys() - switches.repeatable(recorded).keys():
        if recorded[name] != own[name]:
            found.append(f"other attention code: the trainer has {own[name]}, and the engine had {recorded[name]}")
    if denoisers.device.type == "cuda" and recorded.get("cudnn_benchmark"):
        found.append("torch.backends.cudnn.benchmark was on for the engine, so each process picks kernels by timing")
    workspace = recorded.get("blas_workspace", own["blas_workspace"])
    if denoisers.device.type == "cuda" and workspace != own["blas_workspace"]:
        found.append(
            f"another cuBLAS workspace: the trainer has {own['blas_workspace']!r}, and the engine had {workspace!r}. "
            "Start both with the same CUBLAS_WORKSPACE_CONFIG and CUBLASLT_WORKSPACE_SIZE"
        )
    return found


def _lora_layers(denoisers: Denoisers) -> Iterator[Any]:
    for model in denoisers.modules.values():
        yield from live.layers_with(model, None)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
