"""One vLLM-Omni worker's pipeline, with our adapters and our sleep."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from lora.names import components_of, denoisers_of
from rollout.backends.worker import StagedWeights, Worker
from rollout.omni import stopping
from rollout.omni.mapped_files import AdapterReader, Address, MappedBuckets
from rollout.omni.models import Outline, outline_of
from rollout.omni.recording import Overrides, order_in
from rollout.omni.weights.plan import Claims, LoadPlan, Read, stage
from rollout.request import check_scales
from rollout.result import base_weights
from rollout.result.policy import POLICY, Base, Scales
from rollout.runtime.state import SleepDepth
from rollout.runtime.work import Stack
from rollout.sampling.finite import finite_rows
from sleepwake import Sleeper
from weightsync import Receipt, Update, UpdateError
from weightsync.base import BaseRecord
from weightsync.receiver import Staged
from weightsync.weights.manifest import WeightsManifest

_DENOISERS = ("transformer", "transformer_2", "dit", "unet")


class OmniWorker(Worker):
    """The worker on one rank, whose methods an executor reaches through `Ranks.call`.

    The executor numbers each update, to commit or discard it later.
    """

    def __init__(
        self, runner: Any, device: torch.device, sleep_dir: str | None = None, fused_lora: bool = False
    ) -> None:
        super().__init__(runner.pipeline, device, Sleeper(runner.pipeline, directory=sleep_dir), fused_lora)
        self._runner = runner
        self._selected = check_scales(POLICY)  # whichever versions the names have at the time
        self._pinned: Stack | None = None  # it overrides the selection
        self._overrides: Overrides | None = None
        self._solver = getattr(runner.pipeline, "_sample_solver", None)
        self._encoder_key: object = None
        self._captured: object = None  # what any CUDA graphs of the runner's have recorded
        self._staged: dict[int, Staged | StagedWeights] = {}
        self._claims: Claims = {}
        self._plans: dict[int, LoadPlan | None] = {}  # of the updates of weights; None until one is made
        self._finite: torch.Tensor | None = None
        self._adapter_reader = AdapterReader()

    def stage_adapter(self, number: int, manifest: bytes, sent: Address | bytes, versioned: bool) -> Receipt:
        """Verify an adapter and bind this rank's shard of it."""
        self._staged[number] = self.stage(Update(manifest, self._adapter_reader.opened(sent)), versioned=versioned)
        return self._staged[number].receipt

    @torch.inference_mode(False)
    def plan_weights(self, number: int, manifest: WeightsManifest) -> set[Read]:
        """Return the parts of an update that this rank would load. An offloader is off until the update ends."""
        pipeline = self._runner.pipeline
        if getattr(pipeline, "lora_is_fused", False):
            raise UpdateError(
                f"{manifest.title} is refused: vLLM-Omni has fused its lora_path into the weights, and new ones would "
                "lack it. Push that adapter with update_lora instead"
            )
        self._plans[number] = None
        self._suspend_offloading()
        self._plans[number] = plan = LoadPlan(manifest, pipeline, self._claims)
        return plan.reads()

    @torch.inference_mode(False)
    def stage_planned(self, number: int, reads: list[set[Read]], buckets: Sequence[Address]) -> list[str]:
        """Load planned weights into a new host copy, given every rank's `reads`. Return our name for each tensor."""
        plan = self._plans[number]
        assert plan
        plan.check(reads)
        self._staged[number] = stage(plan, MappedBuckets(buckets), self.sleeper)
        return list(plan.names)

    def commit_numbered(self, number: int, in_use: Collection[Receipt]) -> None:
        """Serve a staged update."""
        plan = self._plans.get(number)
        if plan:
            base = self._base
            self._release_graphs_unless(None)
            self.commit(self._staged[number], in_use)
            self._base = base_weights.with_digests(base, self.changed.digests)
            self._claims = plan.claims
        else:
            self.commit(self._staged[number], in_use)
        del self._staged[number]
        self.discard_numbered(number)

    def discard_numbered(self, number: int) -> None:
        """Drop whatever is left of an update, however far it got on this rank."""
        if number in self._staged:
            self.discard(self._staged.pop(number))
        if number in self._plans:
            del self._plans[number]
            self.resume_offloading()

    def select(self, scales: Scales, min_version: int | None) -> Receipt | None:
        """Choose the adapters for the requests that follow, by name. Return the last."""
        served = self.state.resolve(scales, min_version)
        self._selected = scales
        return served.last

    def pin(self, stack: Stack) -> tuple[str, list[str]]:
        """Serve these versions, which may be retired, until `unpin`.

        Return the digest of this rank's part of the denoisers, and a line for each other component with new weights.
        """
        self.state.check_awake()
        self._pinned = stack
        return self._base.digest, self.weights_outside(denoisers_of(self._runner.pipeline))

    def unpin(self) -> None:
        self._pinned = None

    def outline(self) -> Outline:
        return self._outline

    def stop_at(self, signal: Path) -> None:
        """From now on, stop a request when this file appears."""
        stopping.install_check(self._runner, signal)

    def remove(self, name: str) -> None:
        """Drop an adapter. If it was selected, the requests that follow go without it."""
        super().remove(name)
        if name != POLICY:
            self._selected = Scales(entry for entry in self._selected.items() if entry[0] != name)

    def identity(self) -> dict[str, str]:
        pipeline = self._runner.pipeline
        denoisers = denoisers_of(pipeline)
        others = {name: component for name, component in components_of(pipeline).items() if name not in denoisers}
        weights = {" and ".join(denoisers): self._base.digest} | base_weights.identity(others, self.device)
        # vLLM-Omni's denoisers keep no config, and its scheduler need not be the checkpoint's.
        stored = {"denoiser": self._runner.od_config.tf_model_config, "checkpoint": self._outline}
        holders = {name: SimpleNamespace(config=config) for name, config in stored.items()}
        return weights | base_weights.settings_identity(SimpleNamespace(**vars(pipeline) | others | holders))

    def base_record(self) -> BaseRecord:
        layout = f"vllm-omni on {torch.distributed.get_world_size()} ranks"
        return base_weights.record(denoisers_of(self._runner.pipeline), self._base, layout)

    def note_pixels(self, pixels: object) -> None:
        """Note which samples are finite, before vLLM-Omni makes pictures, in which NaN would be black."""
        self._finite = finite_rows(pixels) if isinstance(pixels, torch.Tensor) and pixels.dim() > 1 else None

    def finite(self) -> list[bool] | None:
        """Return whether each of the last batch's samples was finite, if that is known."""
        return None if self._finite is None else self._finite.tolist()

    def status(self) -> dict[str, Any]:
        return self.state.describe() | self.measure()

    def close(self) -> None:
        self._adapter_reader = AdapterReader()
        super().close()

    def before_request(self, requests: Sequence[Any] = ()) -> None:
        """Prepare the requests' inputs, activate their adapters, and drop graphs and embeddings that are stale."""
        for request in requests:
            self._prepare(request.prompt if isinstance(request.prompt, dict) else {}, request.sampling_params)
        stack = self._pinned or self.state.resolve(self._selected, None)
        self.activate(stack)
        self.resume_offloading()  # if new weights were waiting on the host
        self._release_graphs_unless((stack, self.lora_addresses))
        encoders = self.encoder_key(stack, _DENOISERS)
        if encoders != self._encoder_key:
            self._runner.clear_prompt_embed_cache()
            self._encoder_key = encoders

    def set_depth(self, depth: SleepDepth) -> None:
        """Sleep or wake. vLLM-Omni's offloaders keep weights to themselves, so they are off during a sleep."""
        if depth.level and not self.sleeper.asleep:
            self._release_graphs_unless(None)
            self._suspend_offloading()
        try:
            super().set_depth(depth)
        finally:
            self.resume_offloading()

    def resume_offloading(self) -> None:
        """Turn vLLM-Omni's offloader back on, unless the weights are asleep."""
        offloader = self._runner.offload_backend
        if offloader and not offloader.enabled and not self.sleeper.asleep:
            self.sleeper.close()  # the offloader is about to move the weights, so the next sleep starts afresh
            offloader.enable(self._runner.pipeline)

    @functools.cached_property
    def _base(self) -> Base:
        return base_weights.describe(denoisers_of(self._runner.pipeline), self.device)

    @functools.cached_property
    def _outline(self) -> Outline:
        return outline_of(self._runner.pipeline, self._runner.od_config)

    def _prepare(self, prompt: dict[str, Any], parameters: Any) -> None:
        """Adjust a request in place before the pipeline sees it.

        Embeddings travel on the host, and vLLM-Omni's pipelines neither move nor cast them.
        """
        prompt |= {name: value.to(self.device) for name, value in prompt.items() if isinstance(value, torch.Tensor)}
        if order_in(parameters):
            self._overrides = self._overrides or Overrides(self._runner.pipeline)
            dtype = self._runner.od_config.dtype
            prompt |= {name: value.to(dtype) for name, value in prompt.items() if name.endswith("_embeds")}
        if self._solver:  # Wan would take the last request's
            parameters.extra_args = {"sample_solver": self._solver, **(parameters.extra_args or {})}

    def _release_graphs_unless(self, captured: object) -> None:
        """Release the CUDA graphs unless they were recorded for `captured`. None always releases them.

        A graph runs no hook and keeps its addresses, so it must not outlive a sleep or any update.
        """
        if captured is None or captured != self._captured:
            self._runner.release_captured_graphs()
        self._captured = captured

    def _suspend_offloading(self) -> None:
        offloader = self._runner.offload_backend
        if offloader and offloader.enabled:
            self._release_graphs_unless(None)
            offloader.disable()
