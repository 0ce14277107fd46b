"""Who is reading a parameter, from Python's frames and from those that torch.compile is tracing."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])

_CALL = nn.Module.__call__.__code__
_adapting: set[CodeType] = set()


def adapting(function: Function) -> Function:
    """Mark a function that runs a layer and adds its adapters, though the layer may not have been called."""
    _adapting.add(function.__code__)
    return function


def goes_round(layer: nn.Module, frame: FrameType | None) -> bool:
    """Whether `frame` runs under some module's `forward`, but not under a call of `layer`.

    A hook is under no `forward` of its own module, so whatever offloads, casts or gathers weights does not count.
    """
    passed: list[CodeType] = []
    in_forward = None
    while frame is not None:
        code = frame.f_code
        if code is _CALL:
            module = frame.f_locals["self"]
            if module is layer:
                return False
            if in_forward is None:
                in_forward = _has_forward(passed) or getattr(module.forward, "__code__", None) in passed
        passed.append(code)
        frame = frame.f_back
    if in_forward is None:
        in_forward = _has_forward(passed)
    return in_forward and _adapting.isdisjoint(passed)


@torch.compiler.assume_constant_result
def traced_code_goes_round() -> bool:
    """The same while tracing, for the caller's `layer`. An argument would tie the compiled code to that one layer."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    traced: Any = InstructionTranslator.current_tx().output.current_tx
    layer = _traced_local(traced, "layer")
    while traced is not None:
        is_call = traced.f_code.co_name in ("_call_impl", _CALL.co_name)
        if traced.f_code in _adapting or (is_call and _traced_local(traced, "self") is layer):
            return False
        traced = getattr(traced, "parent", None)
    frame: FrameType | None = sys._getframe()  # tracing may have begun inside the layer's call
    while frame is not None:
        if frame.f_code in _adapting or (frame.f_code is _CALL and frame.f_locals["self"] is layer):
            return False
        frame = frame.f_back
    return True


def _traced_local(traced: Any, name: str) -> object:
    variable = traced.symbolic_locals[name]
    if name in traced.f_code.co_cellvars:
        variable = traced.output.side_effects.load_cell(variable)
    return variable.realize().value


def _has_forward(codes: list[CodeType]) -> bool:
    """What a checkpoint computes again in the backward pass was under one."""
    return any(code.co_name == "forward" or code.co_filename == checkpoint.__file__ for code in codes)
