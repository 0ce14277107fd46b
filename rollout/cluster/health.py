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
_PROBE_SECONDS = 20.0  # for a silent replica's node to say what it is doing
_KILL_SECONDS = 20.0
_CLOSE_SECONDS = 10.0
_REVIVE_SECONDS = 300.0  # between tries to replace a replica that has failed
_FALSE_STARTS = 3  # how many processes in a row may die before they have served


@dataclass(frozen=True)
class Timeouts:
    """The seconds that a replica is given before it is replaced."""

    start: float = 1800.0  # to load
    stall: float = 30.0  # to answer, unless its process is computing
    step: float = 1800.0  # for one denoising step, or any other one call


class Phase(Enum):
    """The stage that a replica's process has reached."""

    LOADING = auto()
    BEHIND = auto()  # it has loaded, and may lack the group's adapters or sleep state
    SERVING = auto()
    DEAD = auto()


class ReplicaProcess:
    """One process of a replica: the calls that it has yet to answer, and a watchdog that ends it if it hangs.

    `on_change` is called with it whenever it becomes free, falls behind, answers after a silence, or dies.
    """

    def __init__(
        self, client: ReplicaClient, timeouts: Timeouts, on_change: Callable[["ReplicaProcess"], None]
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
        self._timeouts = timeouts
        self._on_change = on_change
        self._unanswered: dict[asyncio.Future[Any], bool] = {}  # oldest first, and whether each was made aside
        self._turn = asyncio.Lock()
        self._report_numbers = itertools.count(1)
        self._newest_report = 0
        self._watching = spawn(self._watch())

    @property
    def busy(self) -> bool:
        """Whether a call is unanswered, other than those made aside."""
        return not all(self._unanswered.values())

    @property
    def unresponsive(self) -> bool:
        """Whether it has been silent for too long to be given work."""
        return self.silence >= self._timeouts.stall / 3

    def call(self, call: Call[T], *, aside: bool = False) -> "asyncio.Future[T]":
        """Make a call after those before it, or at once if `aside`. It is made whether or not anyone awaits it."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(_mark_retrieved)
        if self.phase is Phase.DEAD:
            answer.set_exception(ReplicaDied(self.cause))
        else:
            self._unanswered[answer] = aside
            spawn(self._run_call(call, aside, answer))
        return answer

    def change(self, call: Call[None]) -> "asyncio.Future[None]":
        """Make a call that applies the group's state. If it fails, the replica serves nothing until it catches up."""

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
        """Bring `report` up to date, and return whether the replica answered."""
        number = next(self._report_numbers)
        try:
            status = await self.call(lambda client: client.status(), aside=True)
        except Exception:
            return False
        if number > self._newest_report:  # answers can pass each other
            self.report = self.report | status
            self._newest_report = number
        return True

    def end(self, cause: str) -> None:
        """Mark the process as dead and kill it. Its calls fail at once, even if it never dies."""
        if self.phase is Phase.DEAD:
            return
        self.phase, self.cause = Phase.DEAD, cause
        self._watching.cancel()
        unanswered, self._unanswered = self._unanswered, {}
        for answer in unanswered:
            if not answer.done():
                answer.set_exception(ReplicaDied(cause))
        spawn(self._kill())
        self._on_change(self)

    async def _run_call(self, call: Call[T], aside: bool, answer: "asyncio.Future[T]") -> None:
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
        self._unanswered.pop(answer, None)
        del answer  # its error refers to this frame, and that cycle would keep the call's refs in the object store
        if not aside:
            self._on_change(self)

    async def _kill(self) -> None:
        with contextlib.suppress(Exception):  # its node may be out of reach
            await asyncio.wait_for(self.client.kill(), _KILL_SECONDS)
        self.gone.set()

    async def _watch(self) -> None:
        """End the process if it makes no progress or stops answering.

        This counts ticks and not the clock, so that a pause of the coordinator's own is held against no replica.
        """
        stall, step = self._timeouts.stall, self._timeouts.step
        tick = min(1.0, stall / 10, step / 10)
        pulse = self.call(lambda client: client.pulse(), aside=True)
        self.overdue = not (await asyncio.wait([pulse], timeout=stall))[0]
        await asyncio.wait([pulse])  # until then it may have no process
        self.overdue = False
        steps = 0
        last_seen = None  # the count of steps and the oldest unanswered call, a tick ago
        stuck = 0.0  # seconds for which neither has changed
        excused = 0.0  # seconds of the present silence that the node has explained
        while True:
            await asyncio.sleep(tick)
            oldest = next(iter(self._unanswered), None) if self.phase is not Phase.LOADING else None
            stuck = stuck + tick if oldest and last_seen == (steps, oldest) else 0.0
            last_seen = steps, oldest
            if stuck >= step:
                return self.end(f"it made no progress for {step:g} s, which is its step_timeout")
            if pulse.done():
                if not pulse.exception():
                    steps = pulse.result()
                excused = 0.0
                pulse = self.call(lambda client: client.pulse(), aside=True)
                was_unresponsive = self.unresponsive
                self.silence = 0.0
                if was_unresponsive:
                    self._on_change(self)
                continue
            self.silence += tick
            if self.silence - excused >= stall:
                condition = await self._condition()
                at_work = condition == "computing" or (condition == "idle" and self.phase is Phase.LOADING)
                if not (pulse.done() or at_work):
                    seen = f"its process is {condition}" if condition else "nor has its node"
                    return self.end(f"it has not answered for {self.silence:.0f} s, and {seen}")
                excused = self.silence

    async def _condition(self) -> Condition | None:
        try:
            return await asyncio.wait_for(self.client.condition(), _PROBE_SECONDS)
        except Exception:
            return None


def _mark_retrieved(answer: "asyncio.Future[Any]") -> None:
    """Read a future's error, so that asyncio does not report one that nobody awaited."""
    if not answer.cancelled():
        answer.exception()


class ReplicaSettings(NamedTuple):
    """What all of a group's handles have in common."""

    timeouts: Timeouts
    check_identity: Callable[[Mapping[str, str]], None]
    on_death: Callable[[], None]
    on_change: Callable[[ReplicaProcess], None]  # as a `ReplicaProcess`'s, and also when one has loaded or failed


class ReplicaHandle:
    """One replica of a group, through all the processes that it has in turn.

    A dead process is replaced by a new one. A restart by Ray would let it take calls before it had caught up. A replica
    that cannot be replaced has `failed`. It is tried again now and then, or when `revive` is called.
    """

    def __init__(
        self, index: int, place: Callable[[], ReplicaClient], settings: ReplicaSettings, asleep: bool, founder: bool
    ) -> None:
        self.index = index
        self.restarts = 0
        self.failed = False
        self.notices: Sequence[str] = ()
        self._place = place
        self._settings = settings
        self._last_error: Exception | None = None
        self._location: dict[str, Any] = {"node": None, "host": None}
        self._revived = asyncio.Event()
        self.process = ReplicaProcess(place(), settings.timeouts, settings.on_change)
        self._supervisor = spawn(self._supervise(asleep, founder))

    @property
    def loading(self) -> bool:
        """Whether a process is on its way."""
        return self.process.phase in (Phase.LOADING, Phase.DEAD) and not self.failed and not self._supervisor.done()

    @property
    def error(self) -> Exception | None:
        """Why it does not serve, if that is more than a matter of time."""
        if self.failed:
            return self._last_error
        return self.process.error if self.process.phase is Phase.BEHIND else None

    def revive(self) -> None:
        """Try a failed replica again now."""
        self.failed = False
        self._revived.set()

    async def close(self) -> None:
        """End the replica for good, letting it clean up first if it can."""
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])
        process = self.process
        self.failed = False
        if process.phase in (Phase.BEHIND, Phase.SERVING):
            with contextlib.suppress(Exception):  # busy or dead: it is killed either way
                await asyncio.wait_for(process.call(lambda client: client.close(), aside=True), _CLOSE_SECONDS)
        process.end("the engine group is closed")
        await process.gone.wait()
        self._settings.on_change(self.process)

    def describe(self) -> dict[str, Any]:
        """Return the replica's entry in `status()`."""
        process = self.process
        entry: dict[str, Any] = {"index": self.index, "restarts": self.restarts}
        if process.phase is Phase.SERVING and not process.unresponsive:
            return entry | process.report
        entry |= self._location | {"adapters": {}}
        if process.phase is Phase.SERVING:
            error = f"process {process.report.get('pid')} has not answered for {process.silence:.0f} s"
            return entry | {"state": "unresponsive", "error": error}
        if self.error:
            return entry | {"state": "failed", "error": brief(str(self.error))}
        if process.overdue:
            entry["error"] = "no process has answered for it yet: Ray has no room for one, or it is slow to import"
        return entry | {"state": "restarting"}

    async def _supervise(self, asleep: bool, founder: bool) -> None:
        """Start the process, and replace it each time that it dies."""
        tries = 1  # whoever is adding it hears of a failure at once
        while True:
            process = self.process
            self._last_error = await self._until_death(asleep, founder)
            tries = _FALSE_STARTS if process.has_served else tries - 1
            if not tries or isinstance(self._last_error, IdentityMismatch):
                await self._wait_to_retry()
                tries = 1
            self.process = ReplicaProcess(self._place(), self._settings.timeouts, self._settings.on_change)
            asleep, founder = True, False  # the trainer may have the device just now

    async def _until_death(self, asleep: bool, founder: bool) -> Exception:
        """Load the present process, wait until it is dead, and return what ended it."""
        process = self.process
        limit = self._settings.timeouts.start
        try:
            start = process.call(lambda client: client.start(asleep, founder))
            if not (await asyncio.wait([start], timeout=limit))[0]:
                raise TimeoutError(f"the replica did not start within {limit:g} s, which is its start_timeout")
            process.report, identity, notices = start.result()
            self._location = {key: process.report.get(key) for key in self._location}
            self._settings.check_identity(identity)
            self._take_notices(notices)
        except Exception as error:
            process.end(str(error))
            await process.gone.wait()
            return RuntimeError(f"the replica died as it loaded: {error}") if isinstance(error, ReplicaDied) else error
        if process.phase is Phase.LOADING:
            process.phase = Phase.BEHIND
            self._settings.on_change(self.process)
        await process.gone.wait()
        logger.warning("replica %d died, and is being replaced: %.500s", self.index, process.cause)
        self.restarts += 1
        self._settings.on_death()
        return RuntimeError(f"the replica died as it caught up with the group: {process.cause}")

    def _take_notices(self, notices: Sequence[str]) -> None:
        """Keep a process's warnings. No caller waits for a replacement, so its new ones go to the log."""
        for notice in notices:
            if self.restarts and notice not in self.notices:
                logger.warning("replica %d: %s", self.index, notice)
        self.notices = notices

    async def _wait_to_retry(self) -> None:
        """Mark the replica as failed until it is time to try again."""
        if self.restarts:
            logger.error("replica %d could not be replaced: %.500s", self.index, self._last_error)
        self.failed = True
        self._revived.clear()
        self._settings.on_change(self.process)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REVIVE_SECONDS):
                await self._revived.wait()
        self.failed = False
