"""Putting each caller's calls back in order, as Ray may deliver them to an async actor in any."""

import asyncio
import contextlib
from collections import OrderedDict
from typing import NamedTuple

from rollout.cluster.protocols import spawn

_GAP_SECONDS = 10.0  # after which a call that has not arrived is taken to have been cancelled on its way
_IDLE_SECONDS = 3600.0
_IDLE_CALLERS = 1024  # the most that are kept, once they have been idle that long


class CallNumber(NamedTuple):
    """Which call this is: its handle, and how many that handle had sent before."""

    caller: str
    number: int


class _Progress(NamedTuple):
    admitted: int = 0  # how many of a caller's calls
    at: float = 0.0  # the time of the last


class Sequencer:
    """Admits each caller's calls in the order that they were sent.

    A process that dies never says that it has gone, so the callers that have been idle longest are dropped.
    If one of those calls again, that call waits out one gap, and the order is kept.
    """

    def __init__(self) -> None:
        self._callers: OrderedDict[str, _Progress] = OrderedDict()  # the longest idle first
        self._arrived: set[CallNumber] = set()  # and not yet admitted
        self._awaited: dict[CallNumber, asyncio.Event] = {}

    async def admit(self, stamp: CallNumber) -> None:
        """Return in the caller's order. The next call cannot run until this one first awaits something."""
        self._arrived.add(stamp)
        try:
            await self._take_turn(stamp)
        except asyncio.CancelledError:
            spawn(self._take_turn(stamp))  # or the next call would wait for this one as for a lost one
            raise

    async def admitted(self, stamp: CallNumber) -> None:
        """Return once that call has been admitted, or will not be."""
        while stamp.number >= self._count(stamp.caller):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GAP_SECONDS):
                    await self._awaited.setdefault(stamp, asyncio.Event()).wait()
            if not any(other.caller == stamp.caller and other <= stamp for other in self._arrived):
                self._wake(stamp)
                return

    async def forget(self, stamp: CallNumber) -> None:
        """Drop what is kept for a caller, whose last call this is."""
        await self.admit(stamp)
        del self._callers[stamp.caller]

    async def _take_turn(self, stamp: CallNumber) -> None:
        await self.admitted(CallNumber(stamp.caller, stamp.number - 1))
        self._arrived.discard(stamp)
        now = asyncio.get_running_loop().time()
        self._callers[stamp.caller] = _Progress(max(self._count(stamp.caller), stamp.number + 1), now)
        self._callers.move_to_end(stamp.caller)
        self._wake(stamp)
        while len(self._callers) > _IDLE_CALLERS and next(iter(self._callers.values())).at < now - _IDLE_SECONDS:
            self._callers.popitem(last=False)

    def _count(self, caller: str) -> int:
        return self._callers.get(caller, _Progress()).admitted

    def _wake(self, stamp: CallNumber) -> None:
        if event := self._awaited.pop(stamp, None):
            event.set()
