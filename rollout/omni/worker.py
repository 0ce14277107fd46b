"""One vLLM-Omni worker's pipeline, with our adapters and our sleep."""

import functools
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from lora.names import components_of, denoisers_of
from rollout import base_weights
from rollout.finite import finite_rows
from rollout.omni import stopping
from rollout.omni.models import Outline, outline_of
from rollout.omni.parcels import Address, Mailbox
from rollout.omni.recording import Overrides, order_in
from rollout.omni.weights import staging
from rollout.omni.weights.plan import Claims, Plan
from rollout.policy import Base
from rollout.request import check_scales
from rollout.runtime.new_weights import StagedWeights
from rollout.runtime.stack import Stack
from rollout.runtime.state import Depth
from rollout.runtime.worker import Worker
from rollout.scales import POLICY, Scales
from sleepwake import Sleeper
from weightsync import Receipt, Update, UpdateError
from weightsync.receiver import Staged
from weightsync.weights.buckets import Bucket
from weightsync.weights.manifest import WeightsManifest

Fields = dict[str, Any]  # a receipt, as it crosses vLLM-Omni's RPC
_DENOISERS = ("transformer", "transformer_2", "dit", "unet")


class OmniWorker(Worker):
    def __init__(
        self, runner: Any, device: torch.device, sleep_dir: str | None = None, fused_lora: bool = False
    ) -> None:
        super().__init__(runner.pipeline, device, Sleeper(runner.pipeline, directory=sleep_dir), fused_lora)
        self._runner = runner
        self._selected = check_scales(POLICY)  # whichever versions the names have at the time
        self._version: Stack | None = None  # this comes before it
        self._overrides: Overrides | None = None
        self._solver = getattr(runner.pipeline, "_sample_solver", None)
        self._encoders: object = None
        self._captured: object = None  # what any CUDA graphs of the runner's have recorded
        self._staged: dict[int, Staged | StagedWeights] = {}
        self._claims: Claims = {}
        self._staged_claims: Claims = {}
        self._finite: torch.Tensor | None = None
        self._mailbox = Mailbox()

    def update_of(self, manifest: bytes, buffer: Address | bytes) -> Update:
        return Update(manifest, self._mailbox.opened(buffer))

    def stage_numbered(self, number: int, manifest: bytes, buffer: Address | bytes, versioned: bool) -> Receipt:
        self._staged[number] = self.stage(self.update_of(manifest, buffer), versioned=versioned)
        return self._staged[number].receipt

    def plan_weights(self, manifest: WeightsManifest) -> Plan:
        """An offloader hands its weights back, until the update is committed or discarded."""
        pipeline = self._runner.pipeline
        if getattr(pipeline, "lora_is_fused", False):
            raise UpdateError(
                f"{manifest.title} is refused: vLLM-Omni has fused its lora_path into the weights, and new ones would "
                "lack it. Push that adapter with update_lora instead"
            )
        self._suspend_offloading()
        return Plan(manifest, pipeline, self._claims)

    def stage_planned(self, plan: Plan, buckets: Sequence[Bucket]) -> StagedWeights:
        self._staged_claims = plan.claims
        return staging.stage(plan, buckets, self.sleeper)

    def commit_weights(self, staged: StagedWeights) -> None:
        base = self._base
        self._release_graphs_unless(None)
        super().commit_weights(staged)
        self._base, self._claims = base_weights.following(base, self.changed.digests), self._staged_claims
        self.resume_offloading()

    def discard(self, staged: Staged | StagedWeights) -> None:
        super().discard(staged)
        if isinstance(staged, StagedWeights):
            self.resume_offloading()

    def keep_numbered(self, number: int, staged: StagedWeights) -> None:
        self._staged[number] = staged

    def weights_version(self) -> int | None:
        return self.state.weights_version

    def commit_numbered(self, number: int, in_use: list[Fields]) -> None:
        self.commit(self._staged.pop(number), [Receipt(**fields) for fields in in_use])

    def discard_numbered(self, number: int) -> None:
        if (staged := self._staged.pop(number, None)) is not None:
            self.discard(staged)

    def release_version(self, fields: Fields) -> None:
        self.release(Receipt(**fields))

    def select(self, adapter: str | dict[str, float] | None, scale: float, min_version: int | None) -> Receipt | None:
        """Choose the adapters for the requests that follow."""
        scales = check_scales(adapter, scale)
        served = self.state.resolve(scales, min_version)
        self._selected = scales
        return served.last

    def resolve(self, scales: dict[str, float], min_version: int | None) -> list[Any]:
        return self.state.resolve(Scales(scales.items()), min_version).encode()

    def select_version(self, stack: list[Any]) -> None:
        """Choose one version of each, which may be retired, until `deselect_version`."""
        self.state.check_awake()
        self._version = Stack.decode(stack)

    def deselect_version(self) -> None:
        self._version = None

    def outline(self) -> Outline:
        return self._outline

    def stop_at(self, signal: str) -> None:
        """From now on, stop a request when this file appears."""
        stopping.obey(self._runner, Path(signal))

    def remove(self, name: str) -> None:
        """If it was selected, the requests that follow go without it."""
        super().remove(name)
        if name != POLICY:
            self._selected = Scales(entry for entry in self._selected.items() if entry[0] != name)

    def base(self) -> str:
        """The digest of this rank's part of the denoisers."""
        return self._base.digest

    def identity(self) -> dict[str, str]:
        pipeline = self._runner.pipeline
        denoisers = denoisers_of(pipeline)
        others = {name: one for name, one in components_of(pipeline).items() if name not in denoisers}
        weights = {" and ".join(denoisers): self._base.digest} | base_weights.identity(others, self.device)
        # vLLM-Omni's denoisers keep no config, and its scheduler need not be the checkpoint's.
        stored = {"denoiser": self._runner.od_config.tf_model_config, "checkpoint": self._outline}
        holders = {name: SimpleNamespace(config=config) for name, config in stored.items()}
        return weights | base_weights.settings_identity(SimpleNamespace(**vars(pipeline) | others | holders))

    def others(self) -> list[str]:
        """A line for each component but the denoisers of which this rank's part has new weights."""
        return self.weights_outside(denoisers_of(self._runner.pipeline))

    def base_record(self) -> dict[str, Any]:
        layout = f"vllm-omni on {torch.distributed.get_world_size()} ranks"
        return base_weights.record(denoisers_of(self._runner.pipeline), self._base, layout).encode()

    def note_pixels(self, pixels: object) -> None:
        """vLLM-Omni makes pictures of these, in which NaN would be black."""
        self._finite = finite_rows(pixels) if isinstance(pixels, torch.Tensor) and pixels.dim() > 1 else None

    def finite(self) -> list[bool] | None:
        """For each of the last batch's samples, where that is known."""
        return None if self._finite is None else self._finite.tolist()

    def status(self) -> dict[str, Any]:
        return self.state.describe() | self.measure()

    def close(self) -> None:
        self._mailbox = Mailbox()
        super().close()

    def before_request(self, requests: Sequence[Any] = ()) -> None:
        for request in requests:
            self._prepare(request.prompt if isinstance(request.prompt, dict) else {}, request.sampling_params)
        stack = self._version or self.state.resolve(self._selected, None)
        self.activate(stack)
        self.resume_offloading()  # if new weights were waiting on the host
        self._release_graphs_unless((stack, self.lora_addresses))
        encoders = self.encoder_key(stack, _DENOISERS)
        if encoders != self._encoders:
            self._runner.clear_prompt_embed_cache()
            self._encoders = encoders

    def set_level(self, level: int, lora_released: bool) -> None:
        self.set_depth(Depth(level, lora_released))

    def set_depth(self, depth: Depth) -> None:
        """vLLM-Omni's offloaders keep weights to themselves, so they hand them back for the length of a sleep."""
        if depth.level and not self.sleeper.asleep:
            self._release_graphs_unless(None)
            self._suspend_offloading()
        try:
            super().set_depth(depth)
        finally:
            self.resume_offloading()

    def resume_offloading(self) -> None:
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
        """Embeddings travel on the host, and vLLM-Omni's pipelines use them where and as they find them."""
        prompt |= {name: one.to(self.device) for name, one in prompt.items() if isinstance(one, torch.Tensor)}
        if order_in(parameters):
            self._overrides = self._overrides or Overrides(self._runner.pipeline)
            dtype = self._runner.od_config.dtype
            prompt |= {name: one.to(dtype) for name, one in prompt.items() if name.endswith("_embeds")}
        if self._solver:  # Wan would take the last request's
            parameters.extra_args = {"sample_solver": self._solver, **(parameters.extra_args or {})}

    def _release_graphs_unless(self, captured: object) -> None:
        """A graph runs no hook and keeps its addresses, so it must not outlive a sleep or any update."""
        if captured is None or captured != self._captured:
            self._runner.release_captured_graphs()
        self._captured = captured

    def _suspend_offloading(self) -> None:
        if (offloader := self._runner.offload_backend) and offloader.enabled:
            self._release_graphs_unless(None)
            offloader.disable()
