"""A call that has been made and may not have finished."""

import math
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, Protocol, TypeVar

from tqdm.auto import tqdm

from rollout.request import check_float

T = TypeVar("T")
_BAR_SECONDS = 0.2


class Outcome(Protocol):
    """A call's other end: in this process, or in a group's coordinator."""

    def wait(self, timeout: float | None) -> bool:
        """Whether it has ended."""

    def get(self, timeout: float | None) -> Any: ...

    async def get_async(self) -> Any: ...

    def cancel(self) -> bool: ...

    def progress(self) -> float: ...


class Known:
    """The outcome of a call that ended as it was made."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def wait(self, timeout: float | None) -> bool:
        return True

    def get(self, timeout: float | None) -> Any:
        return self._value

    async def get_async(self) -> Any:
        return self._value

    def cancel(self) -> bool:
        return False

    def progress(self) -> float:
        return 1.0


class Pending(Generic[T]):
    """Get the outcome with `result()`, or with `await`, which holds no thread. The call goes on whether or not anyone
    does, until it is cancelled.
    """

    def __init__(self, outcome: Outcome, finish: Callable[[Any], T], bar_steps: int | None = None) -> None:
        self._outcome: Outcome | None = outcome  # let go once there is a value, as it holds that value's parts
        self._finish = finish
        self._bar_steps = bar_steps

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        outcome = self._outcome
        return outcome is None or outcome.wait(0)

    def result(self, timeout: float | None = None) -> T:
        """The value, or the call's own error. TimeoutError and Ctrl-C leave the call running."""
        timeout = None if timeout in (None, math.inf) else check_float("timeout", timeout)
        if outcome := self._outcome:
            if self._bar_steps:
                timeout = _show_bar(outcome, self._bar_steps, timeout)
            self._keep(outcome.get(timeout))
        return self._value

    def cancel(self) -> bool:
        """Stop a request within one denoising step, or another verb if it has not begun.

        Returns whether it was in time. If so, `result` raises `Cancelled` as soon as the work has stopped.
        """
        outcome = self._outcome
        return outcome is not None and outcome.cancel()

    def __await__(self) -> Generator[Any, None, T]:
        if outcome := self._outcome:
            self._keep((yield from outcome.get_async().__await__()))
        return self._value

    def _keep(self, answer: Any) -> None:
        if self._outcome:
            self._value = self._finish(answer)
            self._outcome = None


def blocking(pending: Pending[T]) -> T:
    """Its result, for a caller who has no other hold on it: if the wait is interrupted, the call is cancelled."""
    try:
        return pending.result()
    except KeyboardInterrupt:
        pending.cancel()
        raise


def progress_bar(steps: int) -> tqdm:
    """It counts each sample's denoising steps."""
    return tqdm(total=steps, desc="sampling", unit="step")


def _show_bar(outcome: Outcome, steps: int, timeout: float | None) -> float | None:
    """Until the call ends or the time is up. Returns the time that is left."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    with progress_bar(steps) as bar:
        while (left := deadline - time.monotonic()) > 0:
            if outcome.wait(min(left, _BAR_SECONDS)):
                outcome.get(None)
                bar.update(steps - bar.n)
                return None
            bar.update(max(round(outcome.progress() * steps) - bar.n, 0))
    return 0


def as_is(value: Any) -> Any:
    return value
