"""The caller's end of a call to a coordinator."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollout.cluster.ray_replicas import original
from rollout.cluster.sequencer import Stamp
from rollout.result import Rollout


@dataclass(frozen=True)
class RemoteOutcome:
    coordinator: Any
    stamp: Stamp
    ref: Any
    gives_refs: bool = False  # whose values are what the caller wants

    def wait(self, timeout: float | None) -> bool:
        import ray

        return bool(ray.wait([self.ref], timeout=timeout)[0])

    def get(self, timeout: float | None) -> Any:
        answer = fetch(self.ref, timeout)
        return fetch(answer) if self.gives_refs else answer

    async def get_async(self) -> Any:
        with _own_errors():
            answer = await self.ref
            return await asyncio.gather(*answer) if self.gives_refs else answer

    def cancel(self) -> bool:
        with contextlib.suppress(RuntimeError):  # the group has ended, and the call with it
            return fetch(self.coordinator.cancel.remote(self.stamp))
        return False

    def progress(self) -> float:
        return fetch(self.coordinator.progress.remote(self.stamp))


def fetch(refs: Any, timeout: float | None = None) -> Any:
    import ray

    with _own_errors():
        return ray.get(refs, timeout=timeout)


def streamed(answers: Iterator[Any]) -> Iterator[Rollout]:
    for answer in answers:
        yield from fetch(fetch(answer))


def abandon(coordinator: Any, stamp: Stamp) -> None:
    """Cancel a call without waiting. Once Ray has shut down, any use of it would start it again."""
    import ray

    if ray.is_initialized():
        with contextlib.suppress(Exception):  # the handle may be from a cluster that has ended
            coordinator.cancel.remote(stamp)


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise original(error) from None
    except ray.exceptions.RayActorError as error:
        raise RuntimeError("the engine group is closed, or the process that launched it has ended") from error
