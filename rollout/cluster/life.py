"""One replica's process as the coordinator sees it: the calls that it owes an answer, and whether it is still there.

LOADING -> BEHIND <-> SERVING, and from any of them to DEAD
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from rollout.cluster.background import spawn
from rollout.cluster.client import Condition, ReplicaClient, ReplicaDied

logger = logging.getLogger(__name__)

T = TypeVar("T")
Call = Callable[[ReplicaClient], Awaitable[T]]
_PROBE_SECONDS = 20.0  # for its node to say what it is doing
_KILL_SECONDS = 20.0


@dataclass(frozen=True)
class Timeouts:
    """The seconds that a replica has for each of these."""

    start: float = 1800.0  # to load
    stall: float = 30.0  # to answer, unless its process is computing
    step: float = 1800.0  # for one denoising step, or any other one call


class Phase(Enum):
    LOADING = auto()
    BEHIND = auto()  # it has loaded, and may lack the group's adapters or sleep state
    SERVING = auto()
    DEAD = auto()


class ReplicaProcess:
    """`on_change` is called with it whenever it becomes free, falls behind, answers after a silence, or dies."""

    def __init__(
        self, client: ReplicaClient, patience: Timeouts, on_change: Callable[["ReplicaProcess"], None]
    ) -> None:
        self.client = client
        self.phase = Phase.LOADING
        self.has_served = False
        self.error: Exception | None = None  # why it could not catch up
        self.report: dict[str, Any] = {}
        self.cause = ""  # of its death
        self.silence = 0.0
        self.overdue = False  # no process has answered for it yet, and by now one should have
        self.gone = asyncio.Event()  # it is dead, and has been killed
        self._patience, self._on_change = patience, on_change
        self._owed: dict[asyncio.Future[Any], bool] = {}  # oldest first, and whether each was made aside
        self._turn = asyncio.Lock()
        self._reports, self._reported = itertools.count(1), 0
        self._watching = spawn(self._watch())

    @property
    def busy(self) -> bool:
        return not all(self._owed.values())

    @property
    def unresponsive(self) -> bool:
        return self.silence >= self._patience.stall / 3

    def call(self, call: Call[T], *, aside: bool = False) -> "asyncio.Future[T]":
        """After the calls before it, or `aside` at once. It is made whether or not anyone awaits it."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(_heard)
        if self.phase is Phase.DEAD:
            answer.set_exception(ReplicaDied(self.cause))
        else:
            self._owed[answer] = aside
            spawn(self._make(call, aside, answer))
        return answer

    def change(self, call: Call[None]) -> "asyncio.Future[None]":
        """A call that brings it to the group's state. If that fails, it serves nothing until it has caught up."""

        async def or_fall_behind(client: ReplicaClient) -> None:
            try:
                await call(client)
            except ReplicaDied:
                raise
            except Exception as error:
                if self.phase is Phase.SERVING:
                    logger.warning("a replica fell behind the group, and will catch up: %.500r", error)
                    self.phase = Phase.BEHIND

        return self.call(or_fall_behind)

    async def refresh(self) -> bool:
        """Bring its report up to date. False if it could not give one."""
        number = next(self._reports)
        try:
            status = await self.call(lambda client: client.status(), aside=True)
        except Exception:
            return False
        if number > self._reported:  # answers can pass each other
            self.report, self._reported = self.report | status, number
        return True

    def end(self, cause: str) -> None:
        """Its calls fail at once, even if the process never dies."""
        if self.phase is Phase.DEAD:
            return
        self.phase, self.cause = Phase.DEAD, cause
        self._watching.cancel()
        owed, self._owed = self._owed, {}
        for answer in owed:
            if not answer.done():
                answer.set_exception(ReplicaDied(cause))
        spawn(self._kill())
        self._on_change(self)

    async def _make(self, call: Call[T], aside: bool, answer: "asyncio.Future[T]") -> None:
        try:
            async with contextlib.nullcontext() if aside else self._turn:
                if self.phase is not Phase.DEAD:
                    result = await call(self.client)
                    if not answer.done():
                        answer.set_result(result)
        except ReplicaDied as death:
            self.end(str(death))
        except Exception as error:
            if not answer.done():
                answer.set_exception(error)
        self._owed.pop(answer, None)
        del answer  # its error refers to this frame, and that cycle would keep the call's refs in the object store
        if not aside:
            self._on_change(self)

    async def _kill(self) -> None:
        with contextlib.suppress(Exception):  # its node may be out of reach
            await asyncio.wait_for(self.client.kill(), _KILL_SECONDS)
        self.gone.set()

    async def _watch(self) -> None:
        """It counts ticks and not the clock, so that a pause of the coordinator's own is held against no replica."""
        stall, step = self._patience.stall, self._patience.step
        tick = min(1.0, stall / 10, step / 10)
        pulse = self.call(lambda client: client.pulse(), aside=True)
        self.overdue = not (await asyncio.wait([pulse], timeout=stall))[0]
        await asyncio.wait([pulse])  # until then it may have no process
        self.overdue = False
        steps, mark, stuck, excused = 0, None, 0.0, 0.0
        while True:
            await asyncio.sleep(tick)
            oldest = next(iter(self._owed), None) if self.phase is not Phase.LOADING else None
            stuck, mark = stuck + tick if oldest and mark == (steps, oldest) else 0.0, (steps, oldest)
            if stuck >= step:
                return self.end(f"it made no progress for {step:g} s, which is its step_timeout")
            if pulse.done():
                steps, excused = steps if pulse.exception() else pulse.result(), 0.0
                pulse = self.call(lambda client: client.pulse(), aside=True)
                was_unresponsive, self.silence = self.unresponsive, 0.0
                if was_unresponsive:
                    self._on_change(self)
                continue
            self.silence += tick
            if self.silence - excused >= stall:
                condition = await self._condition()
                if not (
                    pulse.done() or condition == "computing" or (condition == "idle" and self.phase is Phase.LOADING)
                ):
                    seen = f"its process is {condition}" if condition else "nor has its node"
                    return self.end(f"it has not answered for {self.silence:.0f} s, and {seen}")
                excused = self.silence

    async def _condition(self) -> Condition | None:
        try:
            return await asyncio.wait_for(self.client.condition(), _PROBE_SECONDS)
        except Exception:
            return None


def _heard(answer: "asyncio.Future[Any]") -> None:
    """So that asyncio does not report an error that nobody awaited."""
    if not answer.cancelled():
        answer.exception()
