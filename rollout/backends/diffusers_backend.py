"""The default back end: a diffusers pipeline in this process, sampled by our loop."""

import dataclasses
import os
import traceback
from collections.abc import Mapping
from typing import Any

import torch

from lora.names import components_of, denoisers_of
from lora.placement import concrete
from rollout import base_weights
from rollout.backends.managed import ManagedModel
from rollout.families import Denoisers, Family, family_for
from rollout.groups import Ticket
from rollout.policy import Policy
from rollout.request import Request, check_int
from rollout.result import Rollout
from rollout.runners import pipeline_call
from rollout.runners import pixels as media
from rollout.runners.loading import DType, default_device, dtype_named, load_pipeline
from rollout.runners.prompt_cache import PromptCache
from rollout.sampling import samplers
from rollout.sampling.loop import Loop
from rollout.sampling.precision import Precision
from rollout.sampling.spec import Sample, SamplingSpec
from sleepwake import Sleeper
from sleepwake.offload import foreign_offload

Made = tuple[list[Sample], dict[str, torch.Tensor]]


class DiffusersBackend(ManagedModel):
    def __init__(
        self,
        model: Any,
        *,
        device: torch.device | str | None,
        dtype: DType | Mapping[str, DType] | None,
        autocast: DType | None,
        offload: str,
        max_batch_size: int | None,
        batch_invariant: bool,
        asleep: bool,
        sleep_dir: str | os.PathLike[str] | None,
        compile: bool = False,
        fused_lora: bool = False,
        prompt_cache_bytes: int = 1 << 30,
    ) -> None:
        if batch_invariant and (compile or fused_lora):
            option = "compile" if compile else "fused_lora"
            raise ValueError(f"batch_invariant=True cannot go with {option}=True, whose kernels take the whole batch")
        self._batch_invariant = bool(batch_invariant)
        self._autocast = None if autocast is None else dtype_named(autocast)
        self._max_batch_size = max_batch_size
        self._exact = not (compile or fused_lora)
        self._cache = PromptCache(check_int("prompt_cache_bytes", prompt_cache_bytes, 0))
        self._pipeline = load_pipeline(model, dtype)
        device = concrete(device or default_device())
        self._family = family_for(self._pipeline)
        if self._family:
            self._family.prepare(self._pipeline)
            self._denoisers = Denoisers(self._pipeline, self._family.denoisers, device, compile=compile)
        elif compile or batch_invariant:
            option = "compile" if compile else "batch_invariant"
            raise ValueError(f"{option}=True needs a model family, and {type(self._pipeline).__name__} has none")
        denoisers = self._denoisers.modules if self._family else denoisers_of(self._pipeline)
        self._base = base_weights.describe(denoisers, device)
        sleeper = Sleeper(self._pipeline, device=device, offload=offload, directory=sleep_dir)
        super().__init__(self._pipeline, device, sleeper, fused_lora)
        if asleep:
            self.sleep(1, False)
        elif offload == "none":
            for module in components_of(self._pipeline).values():
                if not foreign_offload(module):
                    torch.nn.Module.to(module, device)

    def generate(self, request: Request, samples: range, ticket: Ticket) -> Rollout:
        served = self.serve(request.adapter, request.lora_scale, request.min_version)
        policy = Policy.serving(self._base, served, request.lora_scale)
        precision = Precision.current(self._autocast)
        try:
            with torch.inference_mode(False), torch.no_grad(), precision.applied(self.device):
                if self._family is None:
                    made = self._run_stock(request, samples, ticket, policy, precision)
                else:
                    encoders = self.encoder_state(served, request.lora_scale, self._family.denoisers)
                    made = self._run_family(self._family, request, samples, ticket, policy, encoders)
        except torch.OutOfMemoryError as error:
            # Its frames would hold the activations for as long as the caller holds the error, so keep only their text.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            error.__traceback__ = error.__context__ = None
            raise error
        finally:
            self.sleeper.evict()
        return Rollout(*made, *((served.version, served.digest) if served else (None, None)))

    def status(self) -> dict[str, Any]:
        return super().status() | {"prompt_cache_bytes": self._cache.nbytes}

    def _run_stock(
        self, request: Request, samples: range, ticket: Ticket, policy: Policy, precision: Precision
    ) -> Made:
        with precision.autocasting(self.device):
            results = list(pipeline_call.run(self._pipeline, request, samples, self._max_batch_size))
        made = [sample for batch, _ in results for sample in media.samples_of(request, ticket, policy, batch)]
        return made, {"media": torch.cat([pixels for _, pixels in results])}

    def _run_family(
        self, family: Family, request: Request, samples: range, ticket: Ticket, policy: Policy, encoders: Any
    ) -> Made:
        """Encode all, denoise all, decode all: offloaded, each component then comes to the device once."""
        pipeline = self._pipeline
        if unknown := [name for name in request.inputs or () if name not in (*family.inputs, "latents")]:
            raise ValueError(
                f"{unknown[0]} would be ignored: {family.name} takes the inputs {[*family.inputs, 'latents']}"
            )
        settings = family.settings(pipeline, request)
        schedule = family.schedule(pipeline, request.steps, settings)
        sampler, eta = samplers.choose(request.sampler, request.eta, schedule)
        window = request.window or (0, request.steps)
        spec = SamplingSpec(
            family=family.name,
            settings=settings,
            schedule=schedule,
            sampler=sampler,
            eta=eta,
            window=window,
            shared_noise=request.shared_noise,
            precision=Precision.current(self._autocast),
            exact=self._exact,
            batch_invariant=self._batch_invariant,
            wide_outputs=None,
        )
        shape = tuple(family.latent_shape(pipeline, settings))
        given = _given_latents(request, shape)

        cached = self._cache.for_request(pipeline, encoders)
        groups = dict.fromkeys(sample // request.group_size for sample in samples)
        conditionings = {
            group: {
                name: tensor.cpu()
                for name, tensor in family.condition(pipeline, request, group, settings, cached).items()
            }
            for group in groups
        }
        loop = Loop(family, self._denoisers, spec, request, conditionings, shape, given, self._max_batch_size)
        runs = loop.run(samples)
        # As they turned out: torch settles some of its switches at first use.
        spec = dataclasses.replace(
            spec, precision=Precision.current(self._autocast), wide_outputs=self._denoisers.wide_outputs
        )
        tensors = {
            name: torch.cat([getattr(run, name) for run in runs]) for name in ("latents", "log_probs", "final_latents")
        }
        # One at a time, each on the host as bytes before the next begins: decoding is where memory peaks.
        singles = (self._denoisers.upload(latents) for latents in tensors["final_latents"].split(1))
        tensors["media"] = torch.cat([media.quantised(family.decode(pipeline, one, settings)).cpu() for one in singles])
        made = []
        for run in runs:
            made += media.samples_of(request, ticket, policy, run.samples, spec, conditionings)
        return made, tensors


def _given_latents(request: Request, shape: tuple[int, ...]) -> torch.Tensor | None:
    latents = (request.inputs or {}).get("latents")
    if latents is None:
        return None
    wanted = (request.groups if request.shared_noise else request.size, *shape)
    if not isinstance(latents, torch.Tensor) or latents.shape != wanted:
        each = "group, as the noise is shared" if request.shared_noise else "sample"
        raise ValueError(
            f"latents must have the shape {wanted}, one for each {each}, not {tuple(getattr(latents, 'shape', ()))}"
        )
    return latents.detach().to("cpu", torch.float32).contiguous()
