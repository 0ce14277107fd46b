"""The time that an update has. Either that runs out first, or the update comes to stand: never both."""

import math
import numbers
import threading
import time
from collections.abc import Callable
from enum import Enum

from weightsync import UpdateError
from weightsync.refs import TIMEOUT


class Step(Enum):
    """Each value says why an update timed out at that step."""

    QUEUED = "the calls before it had not ended; an adapter passes requests with overtake=True"
    STAGING = "its refs are unresolved, so that it is lost or the link is slow; or it is large, or a replica not ready"
    STORING = "its checkpoint was still being written"
    STANDING = ""


class Deadline:
    """Whoever makes it calls `expire` when `left` is up. With no `timeout`, only fetching the bytes has a limit."""

    def __init__(self, timeout: float | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout, self._clock = timeout, clock
        self._end = clock() + (math.inf if timeout is None else timeout)
        self._step = Step.QUEUED
        self._expired = False
        self._lock = threading.Lock()

    @property
    def left(self) -> float | None:
        """None if there is no end."""
        return None if self._end == math.inf else max(self._end - self._clock(), 0.0)

    @property
    def to_fetch(self) -> float:
        return TIMEOUT if self._timeout is None else max(self._end - self._clock(), 0.0)

    def enter(self, step: Step) -> None:
        """Raises if the time has run out."""
        with self._lock:
            if self._expired:
                raise self._error()
            self._step = step

    def expire(self) -> UpdateError | None:
        """The error for the caller, unless the update already stands."""
        with self._lock:
            self._expired = self._step is not Step.STANDING
            return self._error() if self._expired else None

    def _error(self) -> UpdateError:
        return UpdateError(
            f"the update timed out after {self._timeout:g} s, and nothing has changed: {self._step.value}. "
            "Push it again, perhaps with a longer timeout"
        )


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and (not isinstance(timeout, numbers.Real) or not float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds, not {timeout!r:.200}")
    return None if timeout is None else float(timeout)
