"""Which modules are running, from Python's frames, and how code that asks is kept out of `torch.compile`.

Nothing here imports Dynamo, which takes as long to import as the rest of torch.
"""

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.utils import checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])

_CALL = nn.Module.__call__.__code__

never_compiled = torch._disable_dynamo  # `torch.compiler.disable`, which waits for the first call to import Dynamo


def only_inlined(function: Function) -> Function:
    """Have `torch.compile` trace a function only as part of its caller, because its result depends on the caller."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def is_in_call_of(module: nn.Module, frame: FrameType | None) -> bool:
    """Return whether `frame` runs inside a call of `module`, or of a shallow copy that shares its hooks."""
    while frame is not None:
        if frame.f_code is _CALL and frame.f_locals["self"]._forward_hooks is module._forward_hooks:
            return True
        frame = frame.f_back
    return False


def is_in_forward(frame: FrameType | None) -> bool:
    """Return whether `frame` runs inside the `forward` of the innermost module that is being called.

    A module's hooks run outside its `forward`, so those that offload, cast or gather weights do not count.
    """
    callers: list[CodeType] = []
    while frame is not None and frame.f_code is not _CALL:
        callers.append(frame.f_code)
        frame = frame.f_back
    forward = frame and getattr(frame.f_locals["self"].forward, "__code__", None)  # it may have any name
    if any(code is forward or code.co_name == "forward" for code in callers):
        return True
    # What a checkpoint computes again in the backward pass was part of a `forward`.
    return any(code.co_filename == checkpoint.__file__ for code in callers)
