"""The back end that runs a vLLM-Omni engine, with its own sampling loop."""

import contextlib
import dataclasses
import importlib.util
import itertools
import logging
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import huggingface_hub
import torch

from rollout.config import AUTO, EngineConfig
from rollout.omni import stopping
from rollout.omni.calls import calls_for
from rollout.omni.parcels import Parcel, Post
from rollout.omni.process import OmniProcess, environment_for
from rollout.omni.rpc import WORKER_EXTENSION, Output, Ranks, Stopped
from rollout.omni.weights.spool import Extent, Spool
from rollout.request import Request, check_int
from rollout.result import Rollout
from rollout.runners.loading import dtype_named
from rollout.runtime import interrupts
from rollout.runtime.batch import Control, Plan, Share, Work
from rollout.runtime.executor import Inputs, Prepared
from rollout.runtime.identity import check_identity
from rollout.runtime.state import Depth, State
from weightsync import Receipt, Update
from weightsync.base_record import BaseRecord
from weightsync.weights.total import Term
from weightsync.weights.update import WeightsUpdate

logger = logging.getLogger(__name__)

_OFFLOADS = {"none": {}, "model": {"enable_cpu_offload": True}, "layerwise": {"enable_layerwise_offload": True}}


class _Staged(NamedTuple):
    receipt: Receipt
    number: int  # under which the ranks hold it
    manifest: bytes
    parcel: Parcel


class _StagedWeights(NamedTuple):
    receipt: Receipt
    number: int
    names: list[str]
    total: Term[Extent]  # the sum of the updates, with this one


class OmniExecutor:
    """`options` that are not named here go to `vllm_omni.Omni`."""

    device = torch.device("cpu")  # this process computes nothing

    def __init__(self, config: EngineConfig, *, fused_lora: bool = False, **options: Any) -> None:
        self._options = _omni_options(config, **options)
        self._environment = environment_for(config.device)  # a later start must take the same cards
        self._kind = None if config.device is None else torch.device(config.device).type
        self._rank_options: dict[str, Any] = {
            "sleep_dir": config.sleep_dir and os.fspath(config.sleep_dir),
            "fused_lora": fused_lora,
        }
        self._max_batch_size = config.max_batch_size
        self.state = State()
        # A failed request can leave vLLM-Omni unusable, so keep what it takes to bring a new one to the same state.
        self._held: dict[Receipt, _Staged] = {}
        self._spool = Spool(self._rank_options["sleep_dir"])
        self._total: Term[Extent] | None = None
        self._numbers = itertools.count()
        self._post = Post()
        self._lock = threading.RLock()  # vLLM-Omni's client takes one call at a time
        self._stop_signal = stopping.new_signal()
        self._depth = Depth()
        self._identity: dict[str, str] = {}
        self._omni: Ranks | None = None  # while it is not running
        self._start()
        if config.asleep:
            self.sleep(1, False)

    def stage(self, update: Update, *, versioned: bool = True) -> _Staged:
        number, parcel = next(self._numbers), self._post.pack(update.buffer)
        try:
            fields = self._send(number, update.manifest, parcel, versioned)
        except Exception:
            self._discard(number)  # on the ranks that took it
            raise
        return _Staged(Receipt(**fields), number, update.manifest, parcel)

    def stage_weights(self, update: WeightsUpdate) -> _StagedWeights:
        number, held = next(self._numbers), self._spool.hold(update)
        names = self._send_weights(number, held)
        try:
            return _StagedWeights(held.manifest.receipt, number, names, self._spool.added(self._total, held, names))
        except BaseException:
            self._discard(number)
            raise

    def commit(self, staged: _Staged | _StagedWeights, in_use: Collection[Receipt]) -> None:
        if isinstance(staged, _StagedWeights):
            with self._on_all_or_none():
                self._commit_weights(staged.number)
            self._total = staged.total
            self.state.record(staged.receipt, ())
            return
        with self._on_all_or_none():
            self._call("commit_numbered", staged.number, [dataclasses.asdict(receipt) for receipt in in_use])
        if displaced := self.state.displaced_by(staged.receipt, in_use):
            self._post.take_back(self._held.pop(displaced).parcel)
        self.state.record(staged.receipt, in_use)
        self._held[staged.receipt] = staged

    def discard(self, staged: _Staged | _StagedWeights) -> None:
        self._discard(staged.number)

    def release(self, receipt: Receipt) -> None:
        if self.state.release(receipt):
            parcel = self._held.pop(receipt).parcel
            if self._omni:
                self._call("release_version", dataclasses.asdict(receipt))
            self._post.take_back(parcel)

    def remove(self, name: str) -> None:
        self.state.named(name)
        with self._on_all_or_none():
            self._call("remove", name)
        del self._held[self.state.adapters.pop(name)]

    def sleep(self, level: int, release_lora: bool) -> None:
        self.set_depth(self._depth.deepened(level, release_lora))

    def wake(self) -> None:
        self.set_depth(Depth())

    def set_depth(self, depth: Depth) -> None:
        self._call("set_level", *depth)
        self._depth, self.state.level = depth, depth.level

    def identity(self) -> dict[str, str]:
        return self._identity

    def base_record(self) -> BaseRecord:
        return BaseRecord.decode(self._call("base_record"))

    def usable_after(self, error: Exception) -> bool:
        """A failed request has started new workers, with new devices' contexts, unless that failed too."""
        return self._omni is not None

    def prepare(self, request: Request, share: Share, control: Control) -> Prepared:
        calls = calls_for(request, share, self._outline)
        inputs = {(share.ticket.call, group): call for group, call in calls.items()}
        return Prepared(Plan({group: group for group in calls}, self._max_batch_size), inputs)

    def run(self, work: Work, inputs: Inputs, control: Control) -> list[Rollout | None]:
        results: list[Rollout | None] = []
        for rows in work.rows:
            control.check()
            group = inputs[rows.call, rows.identities()[0][0]]
            self._call("select_version", work.stack.encode())
            output = self._generate(group.prompt, group.sampling_parameters(rows), control)
            policy = self.state.policy(self._base, work.stack, others=self._others)
            results.append(group.rollout(output, rows, policy, self._call("finite")))
        return results

    def measure(self) -> dict[str, Any]:
        status: dict[str, Any] = {}
        with self._lock, contextlib.suppress(Stopped):  # the next call starts another
            if self._omni:
                with self._ranks() as ranks:
                    status = ranks.status()
        known = self.state.describe()
        return {key: value for key, value in status.items() if key not in known}

    def close(self) -> None:
        if self._omni:
            with contextlib.suppress(Exception):  # the workers may be gone already
                self._call("close")
        self._stop()
        self._held, self._post = {}, Post()
        self._total, self._spool = None, Spool(self._rank_options["sleep_dir"])

    def _generate(self, prompt: dict[str, Any], parameters: dict[str, Any], control: Control) -> Output:
        def generate() -> Output:
            with self._ranks() as ranks:
                return ranks.generate(prompt, parameters)

        outcome = stopping.run_stoppably(generate, control, self._stop_signal)
        if error := outcome.exception():
            logger.warning("a request failed in vLLM-Omni, so that is started again: %.500r", error)
            with self._lock:
                self._stop()
                self._start()
        return outcome.result()

    @contextlib.contextmanager
    def _on_all_or_none(self) -> Iterator[None]:
        """If some ranks have made a change and others not, all start again from the state before it."""
        try:
            yield
        except Exception as error:
            logger.warning("a change failed in vLLM-Omni, so that is started again: %.500r", error)
            with self._lock:
                self._stop()
            raise

    def _send(self, number: int, manifest: bytes, parcel: Parcel, versioned: bool) -> dict[str, Any]:
        return self._post.send(parcel, lambda sent: self._call("stage_numbered", number, manifest, sent, versioned))

    def _discard(self, number: int) -> None:
        if self._omni:
            self._call("discard_numbered", number)

    def _send_weights(self, number: int, weights: Term[Extent]) -> list[str]:
        with self._ranks() as ranks:
            return ranks.stage_weights(number, weights.manifest.encode(), self._spool.address(weights.held))[0]

    def _commit_weights(self, number: int) -> None:
        with self._ranks() as ranks:
            ranks.call("commit_numbered", number, [])
            self._base, self._others = ranks.base(), ranks.others()

    def _call(self, verb: str, *args: Any) -> Any:
        """The first rank's result."""
        with self._ranks() as ranks:
            return ranks.call(verb, *args)[0]

    @contextlib.contextmanager
    def _ranks(self) -> Iterator[Ranks]:
        with self._lock:
            ranks = self._omni or self._start()
            try:
                with interrupts.held():
                    yield ranks
            except Stopped:
                self._stop()
                raise

    def _start(self) -> Ranks:
        self._omni = ranks = OmniProcess(self._options, self._environment, self._kind)
        try:
            self._restore(ranks)
        except BaseException:
            self._stop()
            raise
        return ranks

    def _stop(self) -> None:
        omni, self._omni = self._omni, None
        if omni:
            omni.close()

    def _restore(self, omni: Ranks) -> None:
        """Bring new workers to this engine's state."""
        self._call("configure", self._rank_options)
        self._call("stop_at", str(self._stop_signal))
        ranks = omni.call("identity")
        if len(ranks) < (wanted := getattr(self._options.get("parallel_config"), "world_size", 1)):
            raise ValueError(
                f"parallel_config asks for {wanted} ranks, but vLLM-Omni's own settings for this model overrode it "
                f"and started {len(ranks)}. Give its fields as options of their own, such as cfg_parallel_size=2"
            )
        identity = {name: "".join(rank.get(name, "") for rank in ranks) for name in ranks[0]}
        self._identity = self._identity or identity
        check_identity(identity, self._identity)
        self._base, self._others = omni.base(), omni.others()
        self._outline = self._call("outline")
        if self._total:
            number = next(self._numbers)
            self._send_weights(number, self._total)
            self._commit_weights(number)
        retired = [dataclasses.asdict(receipt) for receipt in self.state.retired]
        for receipt in self.state.held():
            _, number, manifest, parcel = self._held[receipt]
            self._send(number, manifest, parcel, receipt.version is not None)
            self._call("commit_numbered", number, retired)
        if self._depth.level:
            self.set_depth(self._depth)


def _omni_options(config: EngineConfig, tensor_parallel_size: int = 1, **options: Any) -> dict[str, Any]:
    if config.batch_invariant:
        raise ValueError("batch_invariant=True needs the diffusers back end: vllm-omni runs kernels of its own")
    if config.shortcuts:
        raise ValueError("shortcuts need the diffusers back end: vllm-omni runs the denoiser itself")
    if not isinstance(config.model, str | os.PathLike):
        raise ValueError("the vllm-omni back end loads its own model classes, so it needs a folder or a hub id")
    if config.autocast is not None or isinstance(config.dtype, Mapping):
        raise ValueError("the vllm-omni back end has no autocast, and one dtype for all components")
    if config.dtype == AUTO:
        raise ValueError(
            'the vllm-omni back end has no dtype="auto": it takes one dtype, whatever is stored. '
            "Name that dtype, or leave it out for bfloat16"
        )
    if config.offload not in _OFFLOADS:
        raise ValueError(f"offload must be one of {tuple(_OFFLOADS)}, not {config.offload!r}")
    if not importlib.util.find_spec("vllm_omni"):
        raise ImportError("the vllm-omni back end needs lorasync's `vllm` extra: vllm_omni is not installed")
    made = {"model": os.fspath(config.model), "worker_extension_cls": WORKER_EXTENSION, **_OFFLOADS[config.offload]}
    made |= options
    if options.get("revision") and not os.path.exists(config.model):  # its pipelines would load the main branch
        made["model"] = huggingface_hub.snapshot_download(os.fspath(config.model), revision=options["revision"])
    if check_int("tensor_parallel_size", tensor_parallel_size, 1) > 1:
        if "parallel_config" in options:
            raise ValueError("give tensor_parallel_size or parallel_config, not both")
        made["tensor_parallel_size"] = tensor_parallel_size
    if config.dtype is not None:
        made["dtype"] = str(dtype_named(config.dtype)).removeprefix("torch.")
    return made
