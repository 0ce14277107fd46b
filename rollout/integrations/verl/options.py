"""What VeRL-Omni's configuration asks of the engine. All that cannot be honoured is refused together, at start."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from rollout.config import dtype_named
from rollout.integrations.verl import NAME
from rollout.integrations.verl.sampling import Params, request_for
from rollout.integrations.verl.token_ids import FAMILIES, SD3_TOKENIZERS

_ENGINE_KWARGS = ("max_batch_size", "offload", "prompt_cache_bytes")
_LARGEST_DEFAULT_BATCH = 64

_ONE_CARD = "a replica has one card"
_OWN_WEIGHTS = "the engine loads the transformer from the model's own folder"
# By path under actor_rollout_ref: the value that we honour, and why no other.
_FIXED = {
    "rollout.tensor_model_parallel_size": (1, _ONE_CARD),
    "rollout.data_parallel_size": (1, _ONE_CARD),
    "rollout.pipeline_model_parallel_size": (1, _ONE_CARD),
    "rollout.expert_parallel_size": (1, _ONE_CARD),
    "rollout.rollout_attn_backend": ("TORCH_SDPA", "attention is torch's own; set model.attn_backend=native too"),
    "rollout.quantization": (None, "the engine does not quantise"),
    "rollout.step_execution": (False, "requests join a batch only at its start"),
    "rollout.external_lib": (None, "pipelines for vLLM-Omni are not run"),
    "rollout.llm_calculate_log_probs": (False, "the text encoder generates nothing"),
    "rollout.multi_turn.enable": (False, "a request is one turn"),
    "rollout.prometheus.enable": (False, "there is no HTTP server"),
    "rollout.profiler.enable": (False, "the server has no profiler"),
    "model.algorithm": ("flow_grpo", "no other algorithm is supported"),
    "model.lora.merge": (False, "the engine takes adapters, not whole weights"),
    "model.config_path": (None, _OWN_WEIGHTS),
    "model.transformer_subfolder": ("transformer", _OWN_WEIGHTS),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """What a server needs of VeRL-Omni's configuration."""

    folder: str  # on the node where they were read
    architecture: str
    dtype: torch.dtype
    sleeps: bool
    engine: Mapping[str, Any]  # further arguments of `Engine`
    sampling: Mapping[str, Params]  # for training and for validation, by where each is configured

    @classmethod
    def read(cls, rollout: Any, model: Any) -> Self:
        """Read the dataclasses of `actor_rollout_ref.rollout` and `.model`. A `ValueError` lists what is refused."""
        config = {"rollout": rollout, "model": model}
        sampling = {
            path: {**_at(config, f"{path}.pipeline", {}), **_at(config, f"{path}.algo", {})}
            for path in ("rollout", "rollout.val_kwargs")
        }
        engine_kwargs = dict(_at(config, f"rollout.engine_kwargs.{NAME}", {}))
        refusals = [*_refusals(config), *_refused_kwargs(engine_kwargs), *_refused_sampling(sampling)]
        if refusals:
            listed = "".join(f"\n- actor_rollout_ref.{refusal}" for refusal in refusals)
            raise ValueError(f"the rollout engine {NAME} cannot honour this configuration:{listed}")
        return cls(
            folder=model.local_path,
            architecture=model.architecture,
            dtype=dtype_named(rollout.dtype),
            sleeps=bool(rollout.free_cache_engine and rollout.get("enable_sleep_mode", True)),
            engine={"max_batch_size": min(rollout.max_num_seqs, _LARGEST_DEFAULT_BATCH), **engine_kwargs},
            sampling=sampling,
        )


def _refusals(config: Mapping[str, Any]) -> Iterator[str]:
    for path, (wanted, reason) in _FIXED.items():
        value = _at(config, path, wanted)
        if value != wanted:
            yield f"{path}={value!s:.200}: {reason}. Set it to {'null' if wanted is None else wanted}"
    load_format = _at(config, "rollout.load_format", "")
    if "dummy" in load_format:
        yield f"rollout.load_format={load_format}: the engine loads its own base weights. Set it to safetensors"
    if _at(config, "model.lora_rank", 0) <= 0 and not _at(config, "model.lora_adapter_path"):
        yield "model.lora_rank=0: the engine takes adapters, not whole weights. Give it a rank"
    architecture = _at(config, "model.architecture")
    if architecture not in FAMILIES:
        yield f"model.architecture={architecture}: the model must be one of {list(FAMILIES)}"
    tokenizers = _at(config, "model.extra_tokenizers", {})
    if architecture == "StableDiffusion3Pipeline" and not all(name in tokenizers for name in SD3_TOKENIZERS):
        yield f"model.extra_tokenizers: SD3's encoders need the ids of {list(SD3_TOKENIZERS)}. Name both"


def _refused_kwargs(engine_kwargs: Mapping[str, Any]) -> Iterator[str]:
    for name in engine_kwargs:
        if name not in _ENGINE_KWARGS:
            yield f"rollout.engine_kwargs.{NAME}.{name}: unknown. Choose from {list(_ENGINE_KWARGS)}"


def _refused_sampling(sampling: Mapping[str, Params]) -> Iterator[str]:
    for path, params in sampling.items():
        try:
            request_for(params)
        except ValueError as error:
            yield f"{path}.pipeline or .algo: {error}"


def _at(config: Any, path: str, default: Any = None) -> Any:
    """Return the value at a dotted path, or `default` if it is null or this release has no such option."""
    for name in path.split("."):
        config = config.get(name)
        if config is None:
            return default
    return config
