"""One engine behind the calls that verl makes of a rollout server. It runs as an asynchronous Ray actor."""

import asyncio
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from lora.errors import quoted
from rollout.backends.diffusers.loading import load_pipeline
from rollout.engine import Engine
from rollout.errors import Cancelled
from rollout.families import register_family
from rollout.integrations.verl import NAME, sampling
from rollout.integrations.verl.options import Options
from rollout.integrations.verl.sampling import Output, Params
from rollout.integrations.verl.token_ids import FAMILIES, SD3_TOKENIZERS, Ids, Prompt
from rollout.runtime.pending import Pending
from weightsync import Receipt, Update, UpdateError

_GRACE = "VERL_OMNI_ABORT_DRAIN_TIMEOUT_S"  # VeRL-Omni's own setting, and its default
_GRACE_SECONDS = 120
_SELECTORS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_BLOCK = re.compile(r"^(transformer\.)?(transformer_blocks\.\d+\.)?")


class Server:
    """A rollout server, to which each call is one sample.

    The engine is batch-invariant, so calls share batches and none affects another.
    """

    def __init__(self, options: Options, device: str) -> None:
        self._sleeps = options.sleeps
        self._grace = float(os.environ.get(_GRACE, _GRACE_SECONDS))
        self._family = FAMILIES[options.architecture]
        register_family(self._family)
        self._pipeline = load_pipeline(options.folder, options.dtype)
        for path, params in options.sampling.items():
            self._check_fits(path, params)
        self._engine = Engine(self._pipeline, device=device, batch_invariant=True, **options.engine)
        self._running: dict[asyncio.Future, tuple[str, Pending]] = {}  # each answer's request id and call
        self._paused = False  # from an abort until `resume_generation`
        self._holding: asyncio.Event | None = None  # what calls wait for while paused; with none they are aborted
        self._steps: dict[int | None, int | None] = {}  # the trainer's step at each version's last push
        self._peft_config: Mapping[str, Any] | None = None

    async def generate(
        self,
        prompt_ids: Ids,
        sampling_params: Params,
        request_id: str,
        negative_prompt_ids: Ids | None = None,
        extra_prompt_ids: Mapping[str, Ids] | None = None,
        negative_extra_prompt_ids: Mapping[str, Ids] | None = None,
        **others: Any,
    ) -> Output:
        """Sample one image from token ids. A call that is cancelled or rejected gets an answer that says "aborted"."""
        for name, value in others.items():
            is_empty = value is None or (isinstance(value, list | dict | int) and not value)
            if not is_empty:
                raise ValueError(f"{name} would be ignored: {NAME} samples images from token ids alone")
        prompt, negative = Prompt(prompt_ids, extra_prompt_ids), Prompt(negative_prompt_ids, negative_extra_prompt_ids)
        arguments = self._family.arguments(self._pipeline, prompt, negative, sampling_params)
        request = sampling.request_for(sampling_params, **arguments)
        while self._holding:
            await self._holding.wait()
        if self._paused:
            return sampling.aborted(sampling_params, {"global_steps": None})
        pending = self._engine.submit.generate(request)
        answer = asyncio.ensure_future(pending)
        self._running[answer] = request_id, pending
        try:
            sample = await answer
        except Cancelled:
            return sampling.aborted(sampling_params, {"global_steps": None})
        finally:
            pending.cancel()  # if the caller has gone
            del self._running[answer]
        labels = {
            "global_steps": self._steps.get(sample.version),
            "lora_version": sample.version,
            "lora_digest": sample.digest,
        }
        return sampling.completed(sample, sampling_params, labels)

    async def abort_all_requests(self, reject_request: bool = False) -> dict[str, Any]:
        """Give running calls the grace period, and cancel the rest. New ones wait, or with `reject_request` abort."""
        self._paused = True
        if reject_request:
            self._stop_holding()
        else:
            self._holding = self._holding or asyncio.Event()
        if self._running and self._grace > 0:
            await asyncio.wait(list(self._running), timeout=self._grace)
        request_ids = await self._cancel(dict(self._running))
        return {"aborted_count": len(request_ids), "request_ids": request_ids}

    async def abort_request(self, request_id: str) -> dict[str, Any]:
        calls = {answer: call for answer, call in self._running.items() if call[0] == request_id}
        return {"aborted": bool(await self._cancel(calls)), "request_id": request_id}

    async def resume_generation(self) -> None:
        self._paused = False
        self._stop_holding()

    async def sleep(self) -> None:
        """Sleep, if so configured. Calls that an abort was holding are aborted, so that they try an awake replica."""
        if self._sleeps:
            self._stop_holding()
            await self._engine.submit.sleep()

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._engine.submit.wake()

    async def push(
        self, update: Update, step: int | None, peft_config: Mapping[str, Any], layers: Sequence[str]
    ) -> Receipt:
        """Serve an adapter, unless its `layers` are fewer than those that its config trains."""
        check_layers(self._pipeline.transformer, peft_config, layers)
        receipt = await self._engine.submit.update_lora(update)
        self._steps[receipt.version] = step
        return receipt

    async def collective_rpc(self, method: str, kwargs: Mapping[str, Any]) -> None:
        """Keep the config of the tensors that VeRL-Omni is about to broadcast to a standalone replica."""
        if method != "set_pending_lora_peft_config":
            raise NotImplementedError(f"{NAME} has no worker method {quoted(method)}")
        self._peft_config = kwargs["peft_config"]

    async def announced_config(self) -> Mapping[str, Any] | None:
        """Return the config that `collective_rpc` was last given."""
        return self._peft_config

    async def status(self) -> dict[str, Any]:
        return self._engine.status()

    async def _cancel(self, calls: Mapping[asyncio.Future, tuple[str, Pending]]) -> list[str]:
        """Cancel the calls and wait for all to end. Return the ids of those that were cancelled in time."""
        request_ids = [request_id for request_id, pending in calls.values() if pending.cancel()]
        if calls:
            await asyncio.wait(list(calls))
        return request_ids

    def _stop_holding(self) -> None:
        if self._holding:
            self._holding.set()
            self._holding = None

    def _check_fits(self, path: str, params: Params) -> None:
        """Refuse parameters that only the model can judge, such as a size."""
        anything = Prompt([0], dict.fromkeys(SD3_TOKENIZERS, (0,)))
        try:
            arguments = self._family.arguments(self._pipeline, anything, anything, params)
            request = sampling.request_for(params, **arguments)
            self._family.schedule(self._pipeline, request.steps, self._family.settings(self._pipeline, request))
        except ValueError as error:
            raise ValueError(f"{NAME} cannot honour actor_rollout_ref.{path}.pipeline: {error}") from None


def check_layers(transformer: nn.Module, peft_config: Mapping[str, Any], pushed: Collection[str]) -> None:
    """Raise `UpdateError` if the paths `pushed` lack a layer that PEFT adapts under this config."""
    missing = missing_layers(transformer, peft_config, pushed)
    if missing:
        targets = ",".join(sorted({_BLOCK.sub("", path) for path in pushed}))
        raise UpdateError(
            f"the push is refused: it has {len(pushed)} layers, and lacks {len(missing)} that its config trains, such "
            f"as {missing[:3]}. With FSDP2 or layered_summon, VeRL-Omni sends only the layers inside the blocks. "
            f"To train just those that it sent, set actor_rollout_ref.model.target_modules=[{targets}]"
        )


def missing_layers(transformer: nn.Module, peft_config: Mapping[str, Any], pushed: Collection[str]) -> list[str]:
    """Return the modules that PEFT adapts under this config, less those among the paths `pushed`."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    selectors = {name: peft_config[name] for name in _SELECTORS if peft_config.get(name) is not None}
    if not selectors.get("target_modules"):
        return []
    modules = dict(transformer.named_modules())
    if selectors["target_modules"] == "all-linear":
        selectors["target_modules"] = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    config = LoraConfig(**selectors)
    present = {path.removeprefix("transformer.") for path in pushed}
    if not present <= modules.keys():  # it is for another model, which the engine will say
        return []
    return [name for name in modules if name and name not in present and check_target_module_exists(config, name)]
