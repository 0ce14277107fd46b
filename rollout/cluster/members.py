"""The coordinator's hold on one replica, through any number of its deaths."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from rollout.cluster.replica import Replica

_START_ATTEMPTS = 3


class Died(Exception):
    """The replica died during a call. Its replacement is on the way."""


def original(error: BaseException) -> BaseException:
    """The error as it was raised, without the wrappers that each hop through Ray adds."""
    import ray

    while isinstance(error, ray.exceptions.RayTaskError):
        wrapper, error = error, error.cause
        if not getattr(error, "__notes__", None):  # the first hop knows where it happened
            error.add_note(f"Raised in {wrapper}")
    return error


class Member:
    """A dead actor is replaced by a new one, not restarted by Ray: that would let it take calls before it caught up."""

    def __init__(
        self, index: int, options: dict[str, Any], blueprint: Any, asleep: bool, on_death: Callable[[], None]
    ) -> None:
        self.index = index
        self.restarts = 0
        self.load = 0
        self.lock = asyncio.Lock()
        self.error: BaseException | None = None
        self.report: dict[str, Any] = {}
        self._options, self._blueprint, self._on_death = options, blueprint, on_death
        self._closed = False
        self._spawn(asleep, 1)

    @property
    def loaded(self) -> bool:
        return self.starting.done() and self._loaded

    def _spawn(self, asleep: bool, attempts: int) -> None:
        import ray

        self.current = False  # has the group's adapters and sleep state
        self._loaded = False
        self.actor = ray.remote(Replica).options(**self._options).remote()
        self.starting = asyncio.ensure_future(self._start(asleep, attempts))

    async def _start(self, asleep: bool, attempts: int) -> None:
        import ray

        for attempt in range(attempts):
            if attempt:
                self.actor = ray.remote(Replica).options(**self._options).remote()
            try:
                self.report = await self.actor.start.remote(self._blueprint, asleep)
            except Exception as error:
                self.error = original(error)
                ray.kill(self.actor)
            else:
                self.error, self._loaded = None, True
                return

    async def call(self, method: str, *args: Any, returns: int = 1) -> Any:
        """The method's result; with several, the first and then refs to the others."""
        import ray

        if not self.loaded:
            raise Died
        actor = self.actor
        refs = getattr(actor, method).options(num_returns=returns).remote(*args)
        self.load += 1
        try:
            return await refs if returns == 1 else (await refs[0], *refs[1:])
        except ray.exceptions.RayTaskError as error:
            raise original(error) from None
        except ray.exceptions.RayError as error:
            self._replace(actor)
            raise Died(f"replica {self.index} died: {type(error).__name__}") from None
        finally:
            self.load -= 1

    def _replace(self, actor: Any) -> None:
        import ray

        if actor is self.actor and not self._closed:
            ray.kill(actor)
            self.restarts += 1
            self._on_death()
            self._spawn(True, _START_ATTEMPTS)  # asleep, as the trainer may have the device just now

    async def close(self) -> None:
        import ray

        self._closed = True
        self.current = False
        if self.loaded:
            with contextlib.suppress(Exception):  # busy or dead: it is killed either way
                await asyncio.wait_for(self.call("close"), 10)
        self.starting.cancel()
        self._loaded = False
        ray.kill(self.actor)
        with contextlib.suppress(ray.exceptions.RayError):
            while True:  # killing is asynchronous
                await self.actor.__ray_ready__.remote()
                await asyncio.sleep(0.02)
