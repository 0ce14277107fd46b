"""One replica as the coordinator sees it: its process, whether that is alive, and its replacement when it dies.

LOADING -> BEHIND <-> SERVING, and from any of them to DEAD
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from lora.errors import brief
from rollout.backends.executor import IdentityMismatch
from rollout.cluster.protocols import Condition, ReplicaClient, ReplicaDied, spawn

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


_FALSE_STARTS = 3  # lives running that end before they have served
_REVIVE_SECONDS = 300.0
_CLOSE_SECONDS = 10.0


class ReplicaSettings(NamedTuple):
    """What all of a group's handles have in common."""

    patience: Timeouts
    check_identity: Callable[[Mapping[str, str]], None]
    on_death: Callable[[], None]
    on_change: Callable[[ReplicaProcess], None]  # as a `ReplicaProcess`'s, and also when one has loaded or failed


class ReplicaHandle:
    """A dead replica is replaced by a new one, not restarted by Ray, which would let it take calls before it caught up.

    One that cannot be replaced has `failed`. It is tried again now and then, or when `revive` is called.
    """

    def __init__(
        self, index: int, place: Callable[[], ReplicaClient], terms: ReplicaSettings, asleep: bool, founder: bool
    ) -> None:
        self.index = index
        self.restarts = 0
        self.failed = False
        self.notices: Sequence[str] = ()
        self._place, self._terms = place, terms
        self._false_start: Exception | None = None
        self._where: dict[str, Any] = {"node": None, "host": None}
        self._revived = asyncio.Event()
        self.life = ReplicaProcess(place(), terms.patience, terms.on_change)
        self._living = spawn(self._live(asleep, founder))

    @property
    def loading(self) -> bool:
        return self.life.phase in (Phase.LOADING, Phase.DEAD) and not self.failed and not self._living.done()

    @property
    def error(self) -> Exception | None:
        """Why it does not serve, if that is more than a matter of time."""
        return self._false_start if self.failed else self.life.error if self.life.phase is Phase.BEHIND else None

    def revive(self) -> None:
        self.failed = False
        self._revived.set()

    async def close(self) -> None:
        self._living.cancel()
        await asyncio.wait([self._living])
        life, self.failed = self.life, False
        if life.phase in (Phase.BEHIND, Phase.SERVING):
            with contextlib.suppress(Exception):  # busy or dead: it is killed either way
                await asyncio.wait_for(life.call(lambda client: client.close(), aside=True), _CLOSE_SECONDS)
        life.end("the engine group is closed")
        await life.gone.wait()
        self._terms.on_change(self.life)

    def describe(self) -> dict[str, Any]:
        life = self.life
        known: dict[str, Any] = {"index": self.index, "restarts": self.restarts}
        if life.phase is Phase.SERVING and not life.unresponsive:
            return known | life.report
        known |= self._where | {"adapters": {}}
        if life.phase is Phase.SERVING:
            error = f"process {life.report.get('pid')} has not answered for {life.silence:.0f} s"
            return known | {"state": "unresponsive", "error": error}
        if self.error:
            return known | {"state": "failed", "error": brief(str(self.error))}
        if life.overdue:
            known["error"] = "no process has answered for it yet: Ray has no room for one, or it is slow to import"
        return known | {"state": "restarting"}

    async def _live(self, asleep: bool, founder: bool) -> None:
        tries = 1  # whoever is adding it hears of a failure at once
        while True:
            life, self._false_start = self.life, await self._until_death(asleep, founder)
            tries = _FALSE_STARTS if life.has_served else tries - 1
            if not tries or isinstance(self._false_start, IdentityMismatch):
                await self._rest()
                tries = 1
            self.life = ReplicaProcess(self._place(), self._terms.patience, self._terms.on_change)
            asleep, founder = True, False  # the trainer may have the device just now

    async def _until_death(self, asleep: bool, founder: bool) -> Exception:
        """Returns what ended its present life."""
        life, limit = self.life, self._terms.patience.start
        try:
            start = life.call(lambda client: client.start(asleep, founder))
            if not (await asyncio.wait([start], timeout=limit))[0]:
                raise TimeoutError(f"the replica did not start within {limit:g} s, which is its start_timeout")
            life.report, identity, notices = start.result()
            self._where = {key: life.report.get(key) for key in self._where}
            self._terms.check_identity(identity)
            self._take_notices(notices)
        except Exception as error:
            life.end(str(error))
            await life.gone.wait()
            return RuntimeError(f"the replica died as it loaded: {error}") if isinstance(error, ReplicaDied) else error
        if life.phase is Phase.LOADING:
            life.phase = Phase.BEHIND
            self._terms.on_change(self.life)
        await life.gone.wait()
        logger.warning("replica %d died, and is being replaced: %.500s", self.index, life.cause)
        self.restarts += 1
        self._terms.on_death()
        return RuntimeError(f"the replica died as it caught up with the group: {life.cause}")

    def _take_notices(self, notices: Sequence[str]) -> None:
        """No caller waits for a replacement, so what is new in its notices goes to the log."""
        for notice in notices:
            if self.restarts and notice not in self.notices:
                logger.warning("replica %d: %s", self.index, notice)
        self.notices = notices

    async def _rest(self) -> None:
        if self.restarts:
            logger.error("replica %d could not be replaced: %.500s", self.index, self._false_start)
        self.failed = True
        self._revived.clear()
        self._terms.on_change(self.life)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REVIVE_SECONDS):
                await self._revived.wait()
        self.failed = False
