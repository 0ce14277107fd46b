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
    """A call's identity: its handle, and how many calls that handle had sent before."""

    caller: str
    number: int


class _Progress(NamedTuple):
    admitted: int = 0  # how many of a caller's calls
    at: float = 0.0  # the time of the last


class Sequencer:
    """A gate that admits each caller's calls in the order that they were sent.

    A process that dies never says that it has gone, so the callers that have been idle longest are dropped.
    If one of those calls again, that call waits out one gap, and the order is kept.
    """

    def __init__(self) -> None:
        self._callers: OrderedDict[str, _Progress] = OrderedDict()  # the longest idle first
        self._arrived: set[CallNumber] = set()  # and not yet admitted
        self._awaited: dict[CallNumber, asyncio.Event] = {}

    async def admit(self, call_id: CallNumber) -> None:
        """Wait for a call's turn in its caller's order. The next call cannot run until this one awaits something."""
        self._arrived.add(call_id)
        try:
            await self._take_turn(call_id)
        except asyncio.CancelledError:
            spawn(self._take_turn(call_id))  # or the next call would wait for this one as for a lost one
            raise

    async def admitted(self, call_id: CallNumber) -> None:
        """Return once that call has been admitted, or will not be."""
        while call_id.number >= self._count(call_id.caller):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GAP_SECONDS):
                    await self._awaited.setdefault(call_id, asyncio.Event()).wait()
            if not any(other.caller == call_id.caller and other <= call_id for other in self._arrived):
                self._wake(call_id)
                return

    async def forget(self, call_id: CallNumber) -> None:
        """Drop what is kept for a caller, whose last call this is."""
        await self.admit(call_id)
        del self._callers[call_id.caller]

    async def _take_turn(self, call_id: CallNumber) -> None:
        await self.admitted(CallNumber(call_id.caller, call_id.number - 1))
        self._arrived.discard(call_id)
        now = asyncio.get_running_loop().time()
        self._callers[call_id.caller] = _Progress(max(self._count(call_id.caller), call_id.number + 1), now)
        self._callers.move_to_end(call_id.caller)
        self._wake(call_id)
        while len(self._callers) > _IDLE_CALLERS and next(iter(self._callers.values())).at < now - _IDLE_SECONDS:
            self._callers.popitem(last=False)

    def _count(self, caller: str) -> int:
        return self._callers.get(caller, _Progress()).admitted

    def _wake(self, call_id: CallNumber) -> None:
        if event := self._awaited.pop(call_id, None):
            event.set()
