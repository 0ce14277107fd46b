"""A coordinator's work that goes on whatever becomes of the call that caused it."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_running: set["asyncio.Task[Any]"] = set()  # the loop itself holds tasks weakly


def spawn(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """In a context of its own: Ray finds a call's children by their context, and `ray.cancel` cancels them too."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task
