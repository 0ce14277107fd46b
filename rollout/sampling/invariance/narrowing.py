"""Intercepting torch's functions only in the modules that need it.

Interception costs half as much again as a model's own Python, and most modules run whole anyway. So the first call of
a model is surveyed, and later calls with the same layout are intercepted only where that one took another route.

An engine keeps its surveys for one batch, during which its model cannot change. A trainer's last for one version of
the policy, and only while its model has the same modules, parameters and adapters.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from lora.names import modules_in

_STATES = 4  # of one trainer, such as with its adapter on and off
_CALL = nn.Module.__call__.__code__
_READERS = frozenset(
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in (
        *("item", "tolist", "numpy", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"),
        *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    )
    if hasattr(owner, name)
)

Switches = list[tuple["weakref.ref[nn.Module]", bool]]
Surveys = dict[Hashable, Switches]  # by model and layout of inputs

_trainers: "weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Surveys]]" = weakref.WeakKeyDictionary()


class Survey:
    """The record of which modules needed interception in one call of a model."""

    def __init__(self) -> None:
        self._needing: set[nn.Module] = set()  # those whose own code, or hooks, took a route other than the whole
        self._reads_values = False  # then its next call may have other operations, as a mixture of experts does

    def note_route(self) -> None:
        """Record that the running module has an operation that cannot run on the whole batch."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not _CALL:
            frame = frame.f_back
        assert frame is not None
        self._needing.add(frame.f_locals["self"])

    def note_function(self, function: Any, args: tuple[Any, ...]) -> None:
        """Record whether a function that has no rule reads a tensor's values."""
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            self._reads_values |= any(isinstance(one, Tensor) and one.dtype == torch.bool for one in indices)
        elif function in _READERS or (function is torch.where and len(args) == 1):
            self._reads_values = True

    def switches(self, model: nn.Module) -> "Switches":
        """Return the modules in which interception is to be switched on or off."""
        # No switch would reach a module that was compiled in place, or one that is made afresh in each call.
        reached = {module for module in modules_in(model) if module._compiled_call_impl is None}
        if self._reads_values or not self._needing <= reached:
            return []
        quiet = [model]
        for module in self._needing:
            quiet.extend(_called_children(module))
        intercepted = dict.fromkeys(quiet, False) | dict.fromkeys(self._needing, True)
        return [(weakref.ref(module), on) for module, on in intercepted.items()]


def trainers_surveys(layers: Sequence[nn.Module], scope: Hashable) -> Surveys:
    """Return the surveys of a model with these `layers`, as it is now. `scope` has the version and its settings."""
    state: list[Any] = [scope]
    for layer in layers:
        attributes = layer.__dict__
        state.append(id(layer))
        if attributes["_parameters"]:
            state += [
                (weight.dtype, weight.requires_grad)
                for weight in attributes["_parameters"].values()
                if weight is not None
            ]
        if attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]:
            state += *attributes["_forward_hooks"], *attributes["_forward_pre_hooks"]
        if "processor" in attributes:
            state += id(attributes["processor"]), getattr(attributes["processor"], "_attention_backend", None)
        if "_active_adapter" in attributes:  # PEFT's
            state += (
                repr(attributes["_active_adapter"]),
                attributes.get("_disable_adapters"),
                len(attributes.get("merged_adapters", ())),
            )
    known = _trainers.setdefault(layers[0], {})
    surveys = known.setdefault(tuple(state), {})
    if len(known) > _STATES:
        del known[next(iter(known))]
    return surveys


@contextlib.contextmanager
def switching(mode: TorchFunctionMode, switches: Switches) -> Iterator[None]:
    """Switch `mode` on or off in each listed module. Registering hooks at each call would cost half of the saving."""
    before = []
    try:
        for reference, on in switches:
            module = reference()
            if module is not None:
                attributes = vars(module)
                before.append((attributes, attributes.get("_call_impl")))
                attributes["_call_impl"] = functools.partial(
                    _with_mode if on else _without_mode, mode, module._call_impl
                )
        yield
    finally:
        for attributes, call in before:
            attributes.pop("_call_impl", None)
            if call:
                attributes["_call_impl"] = call


def _with_mode(mode: TorchFunctionMode, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _get_current_function_mode() is mode:
        return call(*args, **kwargs)
    with mode:
        return call(*args, **kwargs)


def _without_mode(mode: TorchFunctionMode, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _get_current_function_mode() is not mode:  # it is off already, or lies under a mode of the model's own
        return call(*args, **kwargs)
    mode.__exit__(None, None, None)
    try:
        return call(*args, **kwargs)
    finally:
        mode.__enter__()


def _called_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _called_children(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
