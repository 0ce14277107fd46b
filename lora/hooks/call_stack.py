"""Who is reading a parameter, from Python's frames."""

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch import nn
from torch._dynamo.eval_frame import set_code_exec_strategy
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
    if is_under(layer, frame):
        return False
    passed: list[CodeType] = []
    while frame is not None and frame.f_code is not _CALL:
        passed.append(frame.f_code)
        frame = frame.f_back
    forward = frame and getattr(frame.f_locals["self"].forward, "__code__", None)  # which may have any name
    # What a checkpoint computes again in the backward pass was under a `forward`.
    return any(code is forward or code.co_name == "forward" or code.co_filename == _CHECKPOINT for code in passed)


def is_under(module: nn.Module, frame: FrameType | None) -> bool:
    """Whether `frame` runs under a call of `module`, or under a function that is `adapting`."""
    while frame is not None:
        code = frame.f_code
        if (code is _CALL and frame.f_locals["self"] is module) or id(code) in _adapting:
            return True
        frame = frame.f_back
    return False
