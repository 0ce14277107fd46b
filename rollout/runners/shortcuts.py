"""Quicker models for what no trainer replays: the steps outside the window, and decoding."""

import contextlib
import logging
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from lora.errors import quoted
from lora.scratch import Scratch
from rollout.config import EngineConfig
from rollout.families import Denoisers
from rollout.runners import quick_vae
from rollout.runners.spare import Spare

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

NAMES = ("fold", "compile", "cache", "merge", "decode")
_SHARE = 1 / 2  # of the free memory, for copies of weights


def chosen(config: EngineConfig, *, offloaded: bool) -> frozenset[str]:
    """`True` is all that suit the engine. The bits of all but the cache depend on the batch, or on what fits."""
    asked, option, suited = config.shortcuts, "", frozenset(NAMES)
    if config.batch_invariant or offloaded:
        option, suited = "batch_invariant=True" if config.batch_invariant else "offloading", frozenset({"cache"})
    elif config.backend_options.get("compile"):
        option, suited = "compile=True", frozenset({"cache", "merge", "decode"})
    if isinstance(asked, bool):
        return suited if asked else frozenset()
    if not isinstance(asked, list | tuple | set | frozenset) or not all(name in NAMES for name in asked):
        raise ValueError(f"shortcuts must be True, False or a list of some of {NAMES}, not {quoted(asked)}")
    if others := sorted(set(asked) - suited):
        raise ValueError(f"the shortcut {others[0]!r} cannot go with {option}; only {sorted(suited)} can")
    return frozenset(asked)


class Shortcuts:
    def __init__(self, names: Collection[str], spare: Spare) -> None:
        self.names = set(names)
        self.spare = spare
        self._adapters: Hashable = None
        self._scratch: Scratch | None = None
        self._quick: Denoisers | None = None

    @property
    def nbytes(self) -> int:
        return self._scratch.nbytes if self._scratch else 0

    def follow(self, adapters: Hashable) -> None:
        """Say which are active."""
        if adapters != self._adapters:
            self.release()
            self._adapters = adapters

    def release(self) -> None:
        """Before the weights move or change. Compiled code is kept by class, not by module, so it lasts."""
        self._quick = None
        if self._scratch:
            self._scratch.free()
        self._scratch = None

    def denoisers(self, plain: Denoisers) -> Denoisers:
        if not self.names & {"fold", "compile"}:
            return plain
        if self._quick is None:
            scratch = self._scratch = self._scratch or Scratch(self.spare.share(_SHARE if "fold" in self.names else 0))
            scratch.forget_modules()
            copies = {name: scratch.of(model) for name, model in plain.modules.items()}
            if "compile" in self.names:
                _compile_blocks(plain.modules.values(), scratch)
            self._quick = Denoisers(types.SimpleNamespace(**copies), list(copies), plain.device)
        return self._quick

    @contextlib.contextmanager
    def decoding(self, pipeline: Any) -> Iterator[Any]:
        """The pipeline to decode with. Copying a decoder is quick beside running it, so no copy is kept."""
        if "decode" not in self.names:
            yield pipeline
            return
        scratch = Scratch(self.spare.share(_SHARE), channels_last=True)
        try:
            yield quick_vae.view(pipeline, scratch, compile="compile" in self.names)
        finally:
            scratch.free()

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do `work`, and do it again without a shortcut that turns out not to suit this machine."""
        self._quick = None  # the pipeline's owner may have hooked or switched something since
        return self.spare.or_without(lambda: self._or_uncompiled(work), self.release)

    def _or_uncompiled(self, work: Callable[[], Result]) -> Result:
        """A machine may have no compiler, and a model may have code that it cannot take."""
        if "compile" not in self.names:
            return work()
        try:
            return work()
        except torch._dynamo.exc.TorchDynamoException as error:
            why = str(error).strip().partition("\n")[0]
        logger.warning("the shortcuts go on without compiling, which failed: %s", why)
        self.names.remove("compile")
        self.release()
        return work()


def _compile_blocks(models: Collection[nn.Module], scratch: Scratch) -> None:
    """Those that diffusers lists as repeated. All of one class and shape share their compiled code."""
    repeated: set[str] = set()
    for model in models:
        repeated.update(getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", None) or ())
    for copy in scratch.copies.values():
        if type(copy).__name__ in repeated:
            copy.compile()
