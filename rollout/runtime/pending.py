"""Handing a call's result to its caller: as a `Pending`, or as a `Stream` of batches.

Warnings about the samples are issued here, as they belong on the caller's thread.
"""

import math
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, Protocol, Self, TypeVar

from torch import Tensor
from tqdm.auto import tqdm

from lora.errors import warn_user
from lora.validation import check_float
from rollout.result.rollout import Rollout, samples_of
from rollout.runtime.work import GenerateCall
from rollout.sampling.finite import finite_rows

T = TypeVar("T")
_BAR_SECONDS = 0.2
_SHOWN = 8  # the most non-finite samples that a warning lists


class Outcome(Protocol):
    """The source of a call's result: in this process, or in a group's coordinator."""

    def wait(self, timeout: float | None) -> bool:
        """Wait up to `timeout` seconds, and return whether the call has ended."""

    def get(self, timeout: float | None) -> Any: ...

    async def get_async(self) -> Any: ...

    def cancel(self) -> bool: ...

    def progress(self) -> float: ...


class FinishedOutcome:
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
    """A call that has been made and may not have finished. The methods of an engine's or a group's `submit` return one.

    Get the call's value with `result()`, or with `await pending`, which does not block a thread. The call runs whether
    or not you wait for it. Only `cancel` stops it: cancelling an asyncio task that awaits it does not.
    """

    def __init__(self, outcome: Outcome, finish: Callable[[Any], T], bar_steps: int | None = None) -> None:
        self._outcome: Outcome | None = outcome  # let go once there is a value, as it holds that value's parts
        self._finish = finish
        self._bar_steps = bar_steps

    def done(self) -> bool:
        """Return whether the call has ended, with either a value or an error."""
        outcome = self._outcome
        return outcome is None or outcome.wait(0)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the call, and return its value or raise its error.

        Neither a timeout nor Ctrl-C stops the call, so you can wait for it again.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            TimeoutError: The call has not ended after `timeout` seconds.
            Cancelled: The call was cancelled, or its engine was closed.
        """
        timeout = None if timeout in (None, math.inf) else check_float("timeout", timeout)
        if outcome := self._outcome:
            if self._bar_steps:
                timeout = _show_bar(outcome, self._bar_steps, timeout)
            self._keep(outcome.get(timeout))
        return self._value

    def cancel(self) -> bool:
        """Try to cancel the call, and return whether it was cancelled in time.

        A request stops within one denoising step, and its memory is freed. Some parallel layouts of vLLM-Omni stop only
        between batches. A push, a removal, a sleep or a wake can be cancelled only until it begins, and after that it
        runs to its end.

        If this returns `True`, `result` raises `Cancelled` as soon as the work has stopped.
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
    """Wait for a call's result. Ctrl-C cancels the call, as the caller has no other handle on it."""
    try:
        return pending.result()
    except KeyboardInterrupt:
        pending.cancel()
        raise


class Stream(Iterator[Rollout]):
    """An iterator that yields a `Rollout` for each of a request's batches. The `stream` method returns it.

    The remaining batches are cancelled if you call `close`, leave the stream's `with` block, drop the stream, or press
    Ctrl-C while waiting for a batch.
    """

    def __init__(self, parts: Iterator[Rollout], abandon: Callable[[], None], call: GenerateCall, bar: bool) -> None:
        self._parts = _with_bar(parts, call.steps, len(call.samples)) if bar else parts
        # The garbage collector may call `abandon` on any thread, so that must take no lock.
        self._abandon = weakref.finalize(self, abandon)
        self._abandon.atexit = False

    def __next__(self) -> Rollout:
        try:
            return warn_if_non_finite(next(self._parts))
        except StopIteration:
            self._abandon.detach()
            raise
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancel the remaining batches, and end the iteration."""
        self._parts = iter(())
        self._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def as_is(value: Any) -> Any:
    return value


def delivered(parts: Iterable[Rollout]) -> Rollout:
    """Join a request's batches into one rollout, and warn of any samples that are not finite."""
    return warn_if_non_finite(Rollout.concat(parts))


def delivered_media(parts: Iterable[Rollout]) -> Tensor:
    """Join the pixels that `decode` made, and warn of any that are not finite."""
    decoded = Rollout.concat(parts)
    rows = (~decoded.finite).nonzero().flatten().tolist()
    if rows:
        message = f"{len(rows)} of {len(decoded)} latents, from row {rows[0]}, are non-finite or decode to NaN or Inf"
        warn_user(message)
    return decoded.media


def warn_if_non_finite(rollout: Rollout) -> Rollout:
    """Warn if any of a rollout's samples is not finite, and return the rollout."""
    rows = (~rollout.finite).nonzero().flatten().tolist()
    if rows:
        first = samples_of(rollout)[rows[0]]
        shown = ", ".join(map(str, rows[:_SHOWN])) + (", ..." if len(rows) > _SHOWN else "")
        version = "" if first.policy.version is None else f" and version {first.policy.version}"
        warn_user(
            f"{len(rows)} of {len(rollout)} samples ({shown}) are non-finite, at seed {first.seed}{version}. "
            f"The first has NaN or Inf in {_first_non_finite(rollout[rows[0]])}. Leave them out with "
            "rollout[rollout.finite]. The usual causes are float16, and an adapter that has diverged"
        )
    return rollout


def _first_non_finite(rollout: Rollout) -> str:
    """Describe the earliest place at which a rollout of one sample shows NaN or Inf."""
    (sample,) = samples_of(rollout)
    if (
        sample.finite_pixels
        and rollout.audio is not None
        and (sample.spec is None or finite_rows(rollout.final_latents))
    ):
        return "its sound"
    if sample.spec is None:
        return "its pixels, from the pipeline's own denoising or decoding"
    if not all(tensor.isfinite().all() for tensor in (sample.conditioning or {}).values()):
        return "its conditioning, from encoding the prompt, and so in its latents"
    start, stop = sample.spec.window
    columns = finite_rows(rollout.latents[0]).tolist()
    if not columns[0]:
        return f"its latents, from denoising before step {start}" if start else "the latents that it started from"
    if not all(columns):
        return f"its latents, from denoising step {start + columns.index(False) - 1}"
    if not finite_rows(rollout.final_latents):
        return f"its final latents, from denoising at step {stop} or later"
    if not finite_rows(rollout.log_probs):
        return f"its log-probs, at step {start + rollout.log_probs[0].isfinite().tolist().index(False)}"
    return "its predictions" if sample.finite_pixels else "its pixels, from decoding in the VAE"


def _progress_bar(steps: int) -> tqdm:
    """Return a bar that counts each sample's denoising steps."""
    return tqdm(total=steps, desc="sampling", unit="step")


def _show_bar(outcome: Outcome, steps: int, timeout: float | None) -> float | None:
    """Show a progress bar until the call ends or the time is up, and return the time that is left."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    with _progress_bar(steps) as bar:
        while (left := deadline - time.monotonic()) > 0:
            if outcome.wait(min(left, _BAR_SECONDS)):
                outcome.get(None)
                bar.update(steps - bar.n)
                return None
            bar.update(max(round(outcome.progress() * steps) - bar.n, 0))
    return 0


def _with_bar(parts: Iterator[Rollout], steps: int, samples: int) -> Iterator[Rollout]:
    with _progress_bar(steps * samples) as bar:
        for part in parts:
            bar.update(steps * len(part))
            yield part
