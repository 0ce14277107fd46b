"""A call that has been sent and may not have finished."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from rollout.cluster.members import original

T = TypeVar("T")


class Pending(Generic[T]):
    """Get the outcome with `result()`, or with `await`. The call goes on whether or not anyone does."""

    def __init__(self, ref: Any, finish: Callable[[Any], T]) -> None:
        self._ref = ref
        self._finish = finish
        self._value: list[T] = []

    def done(self) -> bool:
        import ray

        return bool(self._value or ray.wait([self._ref], timeout=0)[0])

    def result(self, timeout: float | None = None) -> T:
        """The value, or the call's own error. TimeoutError leaves the call running."""
        import ray

        if not self._value:
            try:
                answer = ray.get(self._ref, timeout=timeout)
            except ray.exceptions.RayTaskError as error:
                raise original(error) from None
            except ray.exceptions.RayActorError as error:
                raise RuntimeError("the engine group is closed, or the process that launched it has ended") from error
            self._value, self._ref = [self._finish(answer)], None
        return self._value[0]

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.to_thread(self.result).__await__()
