"""Who is reading a parameter, from Python's frames and from those that torch.compile is tracing."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.utils import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])

_CALL = nn.Module.__call__.__code__
_CHECKPOINT = checkpoint.__file__
_adapting: set[int] = set()  # by id, as hashing code is slow


def adapting(function: Function) -> Function:
    """Mark a function that runs a layer and adds its adapters, though the layer may not have been called."""
    _adapting.add(id(function.__code__))
    return function


def only_inlined(function: Function) -> Function:
    """Compile it as part of its caller, and never alone: what it returns depends on who that is."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def goes_round(layer: nn.Module, frame: FrameType | None) -> bool:
    """Whether `frame` runs under some module's `forward`, but not under a call of `layer`.

    A hook is under no `forward` of its own module, so whatever offloads, casts or gathers weights does not count.
    """
    if _is_adapted(layer, frame):
        return False
    passed: list[CodeType] = []
    while frame is not None and frame.f_code is not _CALL:
        passed.append(frame.f_code)
        frame = frame.f_back
    forward = frame and getattr(frame.f_locals["self"].forward, "__code__", None)  # which may have any name
    # What a checkpoint computes again in the backward pass was under a `forward`.
    return any(code is forward or code.co_name == "forward" or code.co_filename == _CHECKPOINT for code in passed)


@torch.compiler.assume_constant_result
def traced_code_goes_round() -> bool | None:
    """The same while tracing, for the caller's `layer`. An argument would tie the compiled code to that one layer.

    None where the code that is being compiled could run both under the layer's call and not.
    """
    root: Any = InstructionTranslator.current_tx()
    traced = root.output.current_tx
    layer = _traced_local(traced, "layer")
    while traced is not None:
        is_call = traced.f_code.co_name in ("_call_impl", _CALL.co_name)
        if id(traced.f_code) in _adapting or (is_call and _traced_local(traced, "self") is layer):
            return False
        traced = getattr(traced, "parent", None)
    is_inside = _is_adapted(layer, sys._getframe())
    if not root.one_graph and (is_inside or any(value is layer for value in root.f_locals.values())):
        return None
    return not is_inside  # with fullgraph=True, only the user's own entry leads here


def _is_adapted(layer: object, frame: FrameType | None) -> bool:
    while frame is not None:
        code = frame.f_code
        if (code is _CALL and frame.f_locals["self"] is layer) or id(code) in _adapting:
            return True
        frame = frame.f_back
    return False


def _traced_local(traced: Any, name: str) -> object:
    variable = traced.symbolic_locals[name]
    if name in traced.f_code.co_cellvars:
        variable = traced.output.side_effects.load_cell(variable)
    return variable.realize().value
