"""Quicker models for what no trainer replays: the steps outside the window, and decoding."""

import copy
import functools
import logging
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

import psutil
import torch
from torch import nn

from lora.errors import quoted
from lora.hooks.folded_model import FoldedModel, runs_only_adapters
from lora.placement import is_out_of_memory
from rollout.config import EngineConfig
from rollout.families import Denoisers

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
NAMES = ("fold", "compile", "cache", "merge")
_ON_COPIES = frozenset({"fold", "compile"})
_FOLD_FRACTION = 1 / 2  # of the free memory, for folded weights
_RECOMPILE_LIMIT = 64  # for one class. Its kinds of block times a few shapes soon pass torch's own limit of 8
# Where AutoencoderKL's decoder is. A causal one counts through its cached frames, so it would compile over and over.
_PICTURE_DECODER = "diffusers.models.autoencoders.vae"


def choose_shortcuts(config: EngineConfig, *, offloaded: bool) -> frozenset[str]:
    """Return the shortcuts that an engine takes. `True` means all that suit it, and naming another is a ValueError."""
    asked = config.shortcuts
    option, suited = "", frozenset(NAMES)
    if offloaded:
        option, suited = "offloading", frozenset({"cache"})
    elif config.backend_options.get("compile"):
        option, suited = "compile=True", frozenset({"cache", "merge"})
    if isinstance(asked, bool):
        return suited if asked else frozenset()
    if not isinstance(asked, list | tuple | set | frozenset) or not all(name in NAMES for name in asked):
        raise ValueError(f"shortcuts must be True, False or a list of some of {NAMES}, not {quoted(asked)}")
    if others := sorted(set(asked) - suited):
        raise ValueError(f"the shortcut {others[0]!r} cannot go with {option}; only {sorted(suited)} can")
    return frozenset(asked)


class MemoryBudget:
    """The device's free memory, which may be spent on speed until that makes the device run out."""

    def __init__(self, device: torch.device) -> None:
        self.allowed = True
        self.device = device

    def share(self, fraction: float) -> Callable[[int], bool]:
        """Return a test of whether so many bytes fit in that fraction of what is free when the test is first made."""
        free = functools.cache(self._free)
        return lambda nbytes: self.allowed and nbytes <= fraction * free()

    def retry_without(self, work: Callable[[], Result], release: Callable[[], None]) -> Result:
        """Do `work`. If it fills the device, `release` the spare memory and retry; if that helps, spend no more."""
        try:
            return work()
        except RuntimeError as error:
            if not (self.allowed and is_out_of_memory(error)):
                raise
        self.allowed = False
        try:
            release()
            result = work()
        except BaseException:
            self.allowed = True
            raise
        logger.warning("%s ran out of memory, so the engine no longer spends any on speed", self.device)
        return result

    def _free(self) -> int:
        if self.device.type == "cpu":
            return psutil.virtual_memory().available
        cached = torch.accelerator.memory_reserved(self.device) - torch.accelerator.memory_allocated(self.device)
        return torch.accelerator.get_memory_info(self.device)[0] + cached


class Shortcuts:
    """The folded and compiled copies of one pipeline's models, kept until its adapters or weights change."""

    def __init__(self, names: Collection[str], spare: MemoryBudget) -> None:
        self.names = set(names)
        self.spare = spare
        self._adapters: Hashable = None
        self._scratch = self._new_scratch()
        self._quick: Denoisers | None = None
        self._at_work = False

    @property
    def nbytes(self) -> int:
        return self._scratch.nbytes

    @property
    def on_copies(self) -> bool:
        """Whether steps outside the window, and decoding, run on other modules. Their bits depend on the batch."""
        return bool(self.names & _ON_COPIES)

    def follow(self, adapters: Hashable) -> None:
        """Take note of which adapters are active, and drop the copies if they were made for others."""
        if adapters != self._adapters:
            self.release()
            self._adapters = adapters

    def release(self) -> None:
        """Drop the copies, before the weights move or change. Compiled code is kept by class, so it lasts."""
        self._quick = None
        self._scratch.free()
        self._scratch = self._new_scratch()

    def release_if_idle(self) -> None:
        """Drop the copies, unless a batch is using them. A push that overtakes comes between a batch's steps."""
        if not self._at_work:
            self.release()

    def denoisers(self, plain: Denoisers) -> Denoisers:
        """Return the denoisers for the steps outside the window."""
        if not self.on_copies:
            return plain
        if self._quick is None:
            copies = {name: self._scratch.of(model) for name, model in plain.modules.items()}
            if "compile" in self.names:
                _compile_blocks(plain.modules.values(), self._scratch)
            self._quick = Denoisers(types.SimpleNamespace(**copies), list(copies), plain.device)
        return self._quick

    def for_decoding(self, pipeline: Any) -> Any:
        """Return a view of the pipeline with a quicker decoder, unless its owner hooked, wrapped or compiled that."""
        vae: Any = getattr(pipeline, "vae", None)
        decoder: Any = getattr(vae, "_modules", {}).get("decoder")
        if not self.on_copies or type(decoder).__module__ != _PICTURE_DECODER or "decode" in vars(vae):
            return pipeline
        quick = self._scratch.of(decoder)
        if quick is decoder:
            return pipeline
        if "compile" in self.names:
            _compile([quick])
        view = copy.copy(pipeline)
        vars(view)["vae"] = self._scratch.copy(vae, _modules={**vae._modules, "decoder": quick})
        return view

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do `work`, and do it again without a shortcut that turns out not to suit this machine."""
        self._quick = None
        self._scratch.forget_modules()  # the pipeline's owner may have hooked or switched something since
        self._at_work = True
        try:
            return self.spare.retry_without(lambda: self._or_uncompiled(work), self.release)
        finally:
            self._at_work = False

    def _new_scratch(self) -> FoldedModel:
        return FoldedModel(self.spare.share(_FOLD_FRACTION if "fold" in self.names else 0))

    def _or_uncompiled(self, work: Callable[[], Result]) -> Result:
        """Do `work`, and do it again uncompiled if the machine has no compiler or the model does not compile."""
        if "compile" not in self.names:
            return work()
        try:
            with torch._dynamo.config.patch(
                recompile_limit=max(torch._dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
            ):
                return work()
        except torch._dynamo.exc.TorchDynamoException as error:
            why = str(error).strip().partition("\n")[0]
        logger.warning("the shortcuts go on without compiling, which failed: %s", why)
        self.names.remove("compile")
        self.release()
        return work()


def _compile_blocks(models: Collection[nn.Module], scratch: FoldedModel) -> None:
    """Compile the blocks that diffusers lists as repeated. All of one class and shape share their compiled code."""
    repeated: set[str] = set()
    for model in models:
        repeated.update(getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", None) or ())
    _compile(block for block in scratch.copies.values() if type(block).__name__ in repeated)


def _compile(copies: Iterable[nn.Module]) -> None:
    """Compile each module that has nobody else's hook inside. Code that was compiled without a hook would skip it."""
    for module in [candidate for candidate in copies if all(map(runs_only_adapters, candidate.modules()))]:
        module.compile()
