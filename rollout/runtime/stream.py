"""A request's batches as they come."""

import weakref
from collections.abc import Callable, Iterator
from typing import Self

from rollout.result import Rollout
from rollout.runtime.batch import GenerateCall
from rollout.runtime.delivery import warned_of
from rollout.runtime.pending import progress_bar


class Stream(Iterator[Rollout]):
    """Closing it, dropping it, or interrupting the wait for a batch cancels what is left.

    The garbage collector may call `abandon` on any thread, so that must take no lock.
    """

    def __init__(self, parts: Iterator[Rollout], abandon: Callable[[], None], call: GenerateCall, bar: bool) -> None:
        self._parts = _with_bar(parts, call.steps, len(call.samples)) if bar else parts
        self._abandon = weakref.finalize(self, abandon)
        self._abandon.atexit = False

    def __next__(self) -> Rollout:
        try:
            return warned_of(next(self._parts))
        except StopIteration:
            self._abandon.detach()
            raise
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._parts = iter(())
        self._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _with_bar(parts: Iterator[Rollout], steps: int, samples: int) -> Iterator[Rollout]:
    with progress_bar(steps * samples) as bar:
        for part in parts:
            bar.update(steps * len(part))
            yield part
