"""The caller's end of a call to a coordinator."""

import asyncio
import contextlib
import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollout.cluster.carried import RemoteError
from rollout.cluster.ray_replicas import original
from rollout.cluster.sequencer import CallNumber
from rollout.errors import Cancelled
from rollout.result import Rollout
from weightsync import UpdateError

_WAIT_SECONDS = 0.02


@dataclass(frozen=True)
class RemoteOutcome:
    coordinator: Any
    stamp: CallNumber
    ref: Any
    gives_refs: bool = False  # whose values are what the caller wants

    def wait(self, timeout: float | None) -> bool:
        return _wait([self.ref], timeout)

    def get(self, timeout: float | None) -> Any:
        if not self.wait(timeout):
            raise _going_on(timeout)
        answer = _unless_cancelled(fetch(self.ref))
        return fetch(answer) if self.gives_refs else answer

    async def get_async(self) -> Any:
        with _own_errors():
            answer = _unless_cancelled(await self.ref)
            return await asyncio.gather(*answer) if self.gives_refs else answer

    def cancel(self) -> bool:
        if _wait([self.ref], 0):
            return False
        with contextlib.suppress(RuntimeError):  # the group has ended, and the call with it
            return fetch(self.coordinator.cancel.remote(self.stamp))
        return False

    def progress(self) -> float:
        return fetch(self.coordinator.progress.remote(self.stamp))


@dataclass(frozen=True)
class TimedOutcome(RemoteOutcome):
    """A push with a timeout. The coordinator keeps to that, so `end` is reached only if it has stopped answering."""

    end: float = math.inf  # by time.monotonic

    def wait(self, timeout: float | None) -> bool:
        left = max(self.end - time.monotonic(), 0.0)
        return super().wait(left if timeout is None else min(timeout, left)) or time.monotonic() >= self.end

    def get(self, timeout: float | None) -> Any:
        if not self.wait(timeout):
            raise _going_on(timeout)
        if not super().wait(_WAIT_SECONDS):
            raise self._given_up()
        return _unless_cancelled(fetch(self.ref))

    async def get_async(self) -> Any:
        try:
            async with asyncio.timeout(max(self.end - time.monotonic(), 1.0)) as limit:
                return await super().get_async()
        except TimeoutError:
            if limit.expired():
                raise self._given_up() from None
            raise

    def _given_up(self) -> UpdateError:
        tell(self.coordinator.cancel, self.stamp)
        return UpdateError(
            "the update timed out with no word from the group's coordinator, and may yet be taken; status() will tell"
        )


def fetch(refs: Any) -> Any:
    import ray

    with _own_errors():
        return ray.get(refs)


def streamed(answers: Iterator[Any]) -> Iterator[Rollout]:
    while _wait([answers], None) and (answer := next(answers, None)) is not None:
        yield from fetch(fetch(answer))


def tell(method: Any, stamp: CallNumber) -> None:
    """Call a coordinator's method and wait for nothing. Once Ray has shut down, any use of it would start it again."""
    import ray

    if ray.is_initialized():
        with contextlib.suppress(Exception):  # the handle may be from a cluster that has ended
            method.remote(stamp)


def _wait(refs: list[Any], timeout: float | None) -> bool:
    """A little at a time, as inside one wait Ray looks for Ctrl-C only once a second."""
    import ray

    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not ray.wait(refs, timeout=min(max(deadline - time.monotonic(), 0), _WAIT_SECONDS))[0]:
        if time.monotonic() >= deadline:
            return False
    return True


def _going_on(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the call has not ended after {timeout:g} s, and goes on")


def _unless_cancelled(answer: Any) -> Any:
    if isinstance(answer, Cancelled):
        raise answer
    return answer


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        cause = original(error)
        # Ray's error refers to the original, and that cycle would keep the caller's refs in the object store.
        raise cause.opened() if isinstance(cause, RemoteError) else copy.copy(cause) from None
    except ray.exceptions.ObjectLostError as error:
        raise RuntimeError("some samples were lost with their node before they were fetched; ask again") from error
    except ray.exceptions.ActorUnavailableError as error:
        message = (
            "the engine group is closed, or its coordinator has ended or is paused; if paused, the call may yet be made"
        )
        raise RuntimeError(message) from error
    except ray.exceptions.RayActorError as error:
        message = "the engine group is closed, or its coordinator or the process that launched it has ended"
        raise RuntimeError(message) from error
