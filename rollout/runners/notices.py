"""Warnings about how an engine started, for whoever started it, in this process or another."""

import contextlib
import contextvars
from collections.abc import Iterator

from lora.errors import warn_user

_collected: contextvars.ContextVar[list[str]] = contextvars.ContextVar("notices")


def warn(message: str) -> None:
    """At the user's own line, unless it is being collected."""
    if (collected := _collected.get(None)) is not None:
        collected.append(message)
        return
    warn_user(message)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """The messages, to be passed on. An error takes them as notes, since they may be why it happened."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    except Exception as error:
        for message in collected:
            error.add_note(message)
        raise
    finally:
        _collected.reset(token)
