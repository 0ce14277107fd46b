"""Many requests of one sample, sent at once to an engine with an adapter, and to vLLM-Omni's with its batching on."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import lora
import rollout
import weightsync
from benchmarks import models, omni_peer
from benchmarks.forked import STEPS, TOKENS
from benchmarks.timing import Row, Work, interleave, keeping_shortcuts

REQUESTS = 32
_TARGETS = [name for name in models.ATTENTION if name != "to_out.0"]  # which vLLM-Omni names otherwise
_ENGINES: dict[str, Any] = {
    "by default": {},
    "with `fold` and `compile`": {"shortcuts": ["fold", "compile"]},
    "with the cache too, which is less work": {"shortcuts": True},
}
_TARGET_RATIOS = dict(zip(_ENGINES, (0.9, 1.2, None), strict=True))


def run(device: torch.device) -> Iterator[Row]:
    pipeline = models.sd3(device, t5=True)
    side = pipeline.transformer.config.sample_size * pipeline.vae_scale_factor
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipeline.save_pretrained(folder)
        trainer = models.with_peft(pipeline.transformer, 32, _TARGETS)
        omni = stack.enter_context(contextlib.closing(_omni(folder, pipeline.dtype)))
        contenders = {"peer": _theirs(omni, omni_peer.save(trainer, folder), side)}
        for name, options in _ENGINES.items():
            engine = stack.enter_context(rollout.Engine(folder, device=device, dtype=pipeline.dtype, **options))
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=0))
            stack.enter_context(keeping_shortcuts(engine))
            contenders[name] = _ours(engine, side)
        times = interleave(contenders, 5)
    for name in _ENGINES:
        work = f"{REQUESTS} requests of one sample, {name}"
        yield Row(work, "vLLM-Omni's engine, batching them", times[name], times["peer"], _TARGET_RATIOS[name])


def _ours(engine: rollout.Engine, side: int) -> Work:
    """The peer's work: no step is stochastic."""
    prompts = models.prompts()
    same: dict[str, Any] = {"steps": STEPS, "guidance_scale": 1, "height": side, "width": side, "window": (0, 0)}

    def work() -> Any:
        asked = enumerate(itertools.islice(prompts, REQUESTS))
        requests = [rollout.Request(one, seed=at, inputs={"max_sequence_length": TOKENS}, **same) for at, one in asked]
        return [pending.result() for pending in [engine.submit.generate(request) for request in requests]]

    return work


def _omni(folder: str, dtype: torch.dtype) -> Any:
    from vllm_omni.entrypoints.omni import Omni

    batching = {"max_num_seqs": REQUESTS, "request_batch_max_wait_ms": 250}
    with mock.patch(omni_peer.WARM_UP):
        eager = not torch.cuda.is_available()
        return Omni(model=folder, dtype=str(dtype).removeprefix("torch."), enforce_eager=eager, **batching)


def _theirs(omni: Any, adapter: str, side: int) -> Work:
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams
    from vllm_omni.lora.request import LoRARequest

    prompts = models.prompts()
    same = {"num_inference_steps": STEPS, "guidance_scale": 1, "max_sequence_length": TOKENS}
    parameters = OmniDiffusionSamplingParams(
        height=side, width=side, seed=0, lora_request=LoRARequest("policy", 1, adapter), **same
    )

    def work() -> None:
        outputs = omni.generate(list(itertools.islice(prompts, REQUESTS)), parameters, use_tqdm=False)
        assert [len(output.images) for output in outputs] == [1] * REQUESTS

    return work
