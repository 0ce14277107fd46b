"""Ray may deliver one caller's calls to an async actor out of order. This puts them back."""

import asyncio
import contextlib
from typing import NamedTuple

_GAP_SECONDS = 10.0  # after which a call that has not arrived is taken to have been cancelled on its way


class Stamp(NamedTuple):
    """Which call this is: its handle, and how many that handle had sent before."""

    caller: str
    number: int


class Sequencer:
    def __init__(self) -> None:
        self._next: dict[str, int] = {}
        self._arrived: set[Stamp] = set()  # and not yet admitted
        self._awaited: dict[Stamp, asyncio.Event] = {}

    async def admit(self, stamp: Stamp) -> None:
        """Returns in the caller's order. The next call cannot run until this one first awaits something."""
        self._arrived.add(stamp)
        try:
            await self.admitted(Stamp(stamp.caller, stamp.number - 1))
        finally:
            self._arrived.discard(stamp)
        self._next[stamp.caller] = max(self._next.get(stamp.caller, 0), stamp.number + 1)
        self._wake(stamp)

    async def admitted(self, stamp: Stamp) -> None:
        """Returns once that call has been, or will not be."""
        while stamp.number >= self._next.get(stamp.caller, 0):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GAP_SECONDS):
                    await self._awaited.setdefault(stamp, asyncio.Event()).wait()
            if not any(other.caller == stamp.caller and other <= stamp for other in self._arrived):
                self._wake(stamp)
                return

    async def forget(self, stamp: Stamp) -> None:
        """Drop what is kept for a caller, whose last call this is."""
        await self.admit(stamp)
        del self._next[stamp.caller]

    def _wake(self, stamp: Stamp) -> None:
        if event := self._awaited.pop(stamp, None):
            event.set()
