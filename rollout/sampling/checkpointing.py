"""Making gradient checkpoints recompute as they first computed. All that leans on torch's internals for it is here.

A checkpoint runs its block again during the backward pass, long after `replay` has put the caller's settings back.
torch's own `context_fn` has to be given by whoever calls `checkpoint`, and that is the trainer. So while a replay runs,
torch's two kinds of checkpoint are wrapped; those made by another thread meanwhile pass through as they are.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd.graph import saved_tensors_hooks
from torch.utils import _python_dispatch, checkpoint

Environment = Callable[[], contextlib.AbstractContextManager[Any]]

_environment: contextvars.ContextVar[Environment | None] = contextvars.ContextVar("environment", default=None)
_lock = threading.Lock()
_users = 0
_unwrap = contextlib.ExitStack()


@contextlib.contextmanager
def recomputing_in(environment: Environment) -> Iterator[None]:
    """Make the checkpoints of this block recompute inside `environment()`, with the context variables they had."""
    global _users
    with _lock:
        if not _users:
            _wrap(checkpoint._CheckpointFrame, "__init__")
            _wrap(checkpoint.CheckpointFunction, "forward")  # use_reentrant=True
        _users += 1
    token = _environment.set(environment)
    try:
        yield
    finally:
        _environment.reset(token)
        with _lock:
            _users -= 1
            if not _users:
                _unwrap.close()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hide work from checkpoints. It must be work that their other pass will not repeat, and that needs no gradient."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(saved_tensors_hooks(lambda _: None, lambda nothing: nothing))
        # A selective checkpoint counts operations, with a mode of its own.
        while type(_python_dispatch._get_current_dispatch_mode()).__module__ == checkpoint.__name__:
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        yield


def _wrap(owner: type, name: str) -> None:
    """Patch a checkpoint's method, whose arguments are the object that lasts until backward and the function to run."""
    original = getattr(owner, name)

    def wrapper(holder: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(holder, _remembering(function), *args, **kwargs)

    _unwrap.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, wrapper)


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, made to recompute in the current environment and context variables."""
    environment = _environment.get()
    if environment is None:
        return function
    variables = contextvars.copy_context()

    def run(*args: Any) -> Any:
        with environment(), recomputing_in(environment):
            return function(*args)

    # A reentrant checkpoint calls it for the forward pass too, where all is in place already.
    return lambda *args: function(*args) if _environment.get() else variables.copy().run(run, *args)
