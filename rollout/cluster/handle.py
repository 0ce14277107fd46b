"""One replica's place in a group, through any number of its deaths."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lora.errors import brief
from rollout.cluster.background import spawn
from rollout.cluster.client import ReplicaClient, ReplicaDied
from rollout.cluster.life import Phase, ReplicaProcess, Timeouts
from rollout.runtime.identity import IdentityMismatch

logger = logging.getLogger(__name__)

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
