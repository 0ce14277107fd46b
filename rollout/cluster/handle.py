"""The coordinator's hold on one replica, through any number of its deaths."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, TypeVar

from rollout.cluster.client import ReplicaClient, ReplicaDied

logger = logging.getLogger(__name__)

T = TypeVar("T")
Call = Callable[[ReplicaClient], Awaitable[T]]
_START_ATTEMPTS = 3
_CLOSE_SECONDS = 10


class Life(Enum):
    LOADING = auto()
    BEHIND = auto()  # it has loaded, and may lack the group's adapters or sleep state
    SERVING = auto()
    ENDED = auto()  # it would not load, or the group is closed


class ReplicaHandle:
    """A dead replica is replaced by a new one, not restarted by Ray, which would let it take calls before it caught up.

    `on_change` is called whenever it becomes free, dies or has loaded.
    """

    def __init__(
        self,
        index: int,
        place: Callable[[], ReplicaClient],
        asleep: bool,
        on_death: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        self.index = index
        self.restarts = 0
        self.error: BaseException | None = None
        self.report: dict[str, Any] = {}
        self._place, self._on_death, self._on_change = place, on_death, on_change
        self._calls: set[asyncio.Future[Any]] = set()
        self._turn = asyncio.Lock()
        self._spawn(asleep, 1)

    @property
    def serving(self) -> bool:
        return self.life is Life.SERVING

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def call(self, call: Call[T]) -> "asyncio.Future[T]":
        """After the calls that were made before it, and whether or not anyone awaits it."""

        async def in_turn(client: ReplicaClient) -> T:
            async with self._turn:
                return await self._call_on(client, call)

        future = asyncio.ensure_future(in_turn(self.client))
        self._calls.add(future)
        future.add_done_callback(self._ended)
        return future

    def change(self, call: Call[None]) -> "asyncio.Future[None]":
        """A call that brings it to the group's state. If that fails, it serves nothing until it has caught up."""

        async def or_fall_behind(client: ReplicaClient) -> None:
            try:
                await call(client)
            except ReplicaDied:
                raise
            except Exception as error:
                logger.warning("replica %d fell behind the group, and will catch up: %.500r", self.index, error)
                if self.serving:
                    self.life = Life.BEHIND

        return self.call(or_fall_behind)

    async def aside(self, call: Call[T]) -> T:
        """At once, beside whatever it is doing."""
        return await self._call_on(self.client, call)

    async def close(self) -> None:
        loaded = self.life in (Life.BEHIND, Life.SERVING)
        self.life = Life.ENDED
        self.loading.cancel()
        if loaded:
            with contextlib.suppress(Exception):  # busy or dead: it is killed either way
                await asyncio.wait_for(self.client.close(), _CLOSE_SECONDS)
        await self.client.kill()

    def describe(self) -> dict[str, Any]:
        known: dict[str, Any] = {"index": self.index, "restarts": self.restarts}
        if self.serving:
            return known | self.report
        known |= {"node": self.report.get("node"), "host": self.report.get("host"), "adapters": {}}
        if self.error and self.life is not Life.LOADING:
            return known | {"state": "failed", "error": str(self.error)}
        return known | {"state": "restarting"}

    async def _call_on(self, client: ReplicaClient, call: Call[T]) -> T:
        if client is not self.client or self.life in (Life.LOADING, Life.ENDED):
            raise ReplicaDied(f"replica {self.index} is down")
        try:
            return await call(client)
        except ReplicaDied as death:
            if client is self.client and self.life is not Life.ENDED:
                logger.warning("replica %d died, and is being replaced: %.500s", self.index, death)
                self.restarts += 1
                self._on_death()
                self._spawn(True, _START_ATTEMPTS, client)  # asleep, as the trainer may have the device just now
                self._on_change()
            raise

    def _ended(self, future: "asyncio.Future[Any]") -> None:
        self._calls.remove(future)
        if not future.cancelled():
            future.exception()  # so that asyncio does not report one that nobody awaited
        self._on_change()

    def _spawn(self, asleep: bool, attempts: int, dead: ReplicaClient | None = None) -> None:
        self.life = Life.LOADING
        self.client = self._place()
        self.loading = asyncio.ensure_future(self._load(asleep, attempts, dead))

    async def _load(self, asleep: bool, attempts: int, dead: ReplicaClient | None) -> None:
        if dead:
            await dead.kill()
        for attempt in range(attempts):
            if attempt:
                self.client = self._place()
            try:
                self.report = await self.client.start(asleep)
            except Exception as error:
                self.error = RuntimeError(f"the replica died as it loaded: {error}") if _is_death(error) else error
                await self.client.kill()
            else:
                self.error, self.life = None, Life.BEHIND
                break
        else:
            self.life = Life.ENDED
            if dead:
                logger.error("replica %d could not be replaced: %.500r", self.index, self.error)
        self._on_change()


def _is_death(error: BaseException) -> bool:
    return isinstance(error, ReplicaDied)


def raise_first(results: list[Any]) -> None:
    """Of several replicas' outcomes. A refusal comes before a death, which is worth another try."""
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise min(errors, key=_is_death)
