"""The back end that runs a vLLM-Omni engine, with its own sampling loop."""

import contextlib
import dataclasses
import os
from typing import Any

import torch
import xxhash

from rollout.families.text import of_group
from rollout.groups import Ticket
from rollout.omni.workers import WORKER_EXTENSION, Workers
from rollout.policy import Base, Policy
from rollout.request import Request, check_int
from rollout.result import Rollout
from rollout.runners import pixels as media
from rollout.runners.loading import dtype_named
from rollout.sampling.batches import batches
from weightsync import Receipt, Update

_OFFLOADS = {"none": {}, "model": {"enable_cpu_offload": True}, "layerwise": {"enable_layerwise_offload": True}}
_PROMPT_FIELDS = (
    "negative_prompt",
    "prompt_embeds",
    "prompt_embeds_mask",
    "negative_prompt_embeds",
    "negative_prompt_embeds_mask",
)
_OURS = (
    "seed",
    "generator",
    "num_outputs_per_prompt",
    "num_inference_steps",
    "output_type",
    "lora_request",
    "lora_scale",
)


class OmniBackend:
    """`options` that are not named here go to `vllm_omni.Omni`."""

    def __init__(
        self,
        model: Any,
        *,
        device: Any,
        dtype: Any,
        autocast: Any,
        offload: str,
        max_batch_size: int | None,
        batch_invariant: bool,
        asleep: bool,
        sleep_dir: str | os.PathLike[str] | None,
        fused_lora: bool = False,
        tensor_parallel_size: int = 1,
        **options: Any,
    ) -> None:
        if batch_invariant:
            raise ValueError("batch_invariant=True needs the diffusers back end: vllm-omni runs kernels of its own")
        if not isinstance(model, str | os.PathLike):
            raise ValueError("the vllm-omni back end loads its own model classes, so it needs a folder or a hub id")
        if autocast is not None or isinstance(dtype, dict):
            raise ValueError("the vllm-omni back end has no autocast, and one dtype for all components")
        if offload not in _OFFLOADS:
            raise ValueError(f"offload must be one of {tuple(_OFFLOADS)}, not {offload!r}")
        try:
            from vllm_omni.platforms import current_omni_platform
        except ImportError as error:
            raise ImportError(f"the vllm-omni back end needs lorasync's `vllm` extra: {error}") from error
        if device is not None and str(device) != current_omni_platform.device_type:
            raise ValueError(
                f"vLLM-Omni places its workers itself, on {current_omni_platform.device_type}, not {device}"
            )
        self._options = {
            "model": os.fspath(model),
            "worker_extension_cls": WORKER_EXTENSION,
            **_OFFLOADS[offload],
            **options,
        }
        if check_int("tensor_parallel_size", tensor_parallel_size, 1) > 1:
            from vllm_omni.diffusion.data import DiffusionParallelConfig

            if "parallel_config" in options:
                raise ValueError("give tensor_parallel_size or parallel_config, not both")
            self._options["parallel_config"] = DiffusionParallelConfig(tensor_parallel_size=tensor_parallel_size)
        if dtype is not None:
            self._options["dtype"] = str(dtype_named(dtype)).removeprefix("torch.")
        self._rank_options = {"sleep_dir": sleep_dir and os.fspath(sleep_dir), "fused_lora": fused_lora}
        self._max_batch_size = max_batch_size
        self.held: dict[str, Receipt] = {}
        # vLLM-Omni shuts down when a request fails, so keep what it takes to bring a new engine to the same state.
        self._updates: dict[str, tuple[bytes, bytes, bool]] = {}
        self._staged: tuple[bytes, bytes, bool] | None = None
        self._start()
        if asleep:
            self.sleep(1, False)

    def stage(self, update: Update, *, rewind: bool, versioned: bool = True) -> Receipt:
        manifest, buffer = update.manifest, bytes(update.buffer)
        receipt = Receipt(**self._workers._call("stage", manifest, buffer, rewind, versioned)[0])
        self._staged = manifest, buffer, versioned
        return receipt

    def commit(self) -> Receipt:
        assert self._staged is not None
        receipt = Receipt(**self._workers._call("commit")[0])
        self.held[receipt.name], self._updates[receipt.name], self._staged = receipt, self._staged, None
        return receipt

    def discard(self) -> None:
        self._staged = None
        self._workers._call("discard")

    def remove(self, name: str) -> None:
        self._workers.remove_lora(name)
        del self.held[name], self._updates[name]

    def sleep(self, level: int, release_lora: bool) -> None:
        self._workers.sleep(level, release_lora=release_lora)

    def wake(self) -> None:
        self._workers.wake()

    def generate(self, request: Request, samples: range, ticket: Ticket) -> Rollout:
        media.refuse_trajectory(request, "the vllm-omni back end")
        cut = list(batches(samples, self._max_batch_size, lambda sample: sample // request.group_size))
        calls = [_arguments(request, batch) for batch in cut]
        served = self._workers.select(request.adapter, request.lora_scale, min_version=request.min_version)
        try:
            outputs = [self._omni.generate(*call, use_tqdm=False)[0] for call in calls]
        except Exception:
            self._omni.close()
            self._start()
            raise
        pixels = []
        for batch, output in zip(cut, outputs, strict=True):
            if not len(output.images):
                raise RuntimeError(f"vLLM-Omni returned no images or video: {getattr(output, 'error', None) or output}")
            found = media.as_bytes(output.images)
            pixels.append(found[0] if found.dim() == 6 else found)  # video can come as one array for the whole batch
            if len(pixels[-1]) != len(batch):
                raise RuntimeError(
                    f"this pipeline gave {len(pixels[-1])} outputs for {len(batch)}; use max_batch_size=1"
                )
        policy = Policy.serving(self._base, served, request.lora_scale)
        made = [sample for batch in cut for sample in media.samples_of(request, ticket, policy, batch)]
        return Rollout(
            made, {"media": torch.cat(pixels)}, *((served.version, served.digest) if served else (None, None))
        )

    def status(self) -> dict[str, Any]:
        return self._workers.status()

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the workers may be gone already
            self._workers._call("close")
        self._omni.close()

    def _start(self) -> None:
        from vllm_omni.entrypoints.omni import Omni

        self._omni = Omni(**self._options)
        self._workers = Workers(self._omni)
        self._workers._call("configure", self._rank_options)
        digest = xxhash.xxh3_128_hexdigest("".join(self._workers._call("base")).encode())
        self._base = Base(digest, weights={}, attention="", platform="vllm-omni")
        for manifest, buffer, versioned in self._updates.values():
            self._workers._call("stage", manifest, buffer, True, versioned)
            self._workers._call("commit")


def _arguments(request: Request, batch: list[int]) -> tuple[dict[str, Any], Any]:
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    group, inputs = batch[0] // request.group_size, dict(request.inputs or {})
    if request.prompts is None and "prompt_embeds" not in inputs:
        raise ValueError("the vllm-omni back end needs prompts, or prompt_embeds in inputs")
    prompt = {"prompt": of_group(request.prompts, group) or ""}
    prompt |= {name: of_group(inputs.pop(name), group) for name in _PROMPT_FIELDS if name in inputs}
    if "image" in inputs:
        prompt["multi_modal_data"] = {"image": inputs.pop("image")}
    if "latents" in inputs:
        inputs["latents"] = inputs["latents"][batch]
    accepted = {field.name for field in dataclasses.fields(OmniDiffusionSamplingParams)} - {*_OURS}
    if unknown := [name for name in inputs if name not in accepted or "trajectory" in name]:
        raise ValueError(f"{unknown[0]} would be ignored: it is not a sampling parameter that we pass to vLLM-Omni")
    parameters = OmniDiffusionSamplingParams(
        **{"height": request.height, "width": request.width, "guidance_scale": request.guidance_scale} | inputs,
        num_inference_steps=request.steps,
        num_outputs_per_prompt=len(batch),
        generator=[torch.Generator().manual_seed(media.torch_seed(request, sample)) for sample in batch],
    )
    return prompt, parameters
