"""Ray may deliver one caller's calls to an async actor out of order. This puts them back."""

import asyncio
from collections import defaultdict
from typing import NamedTuple


class Stamp(NamedTuple):
    """Which call this is: its handle, and how many that handle had sent before."""

    caller: str
    number: int


class Sequencer:
    def __init__(self) -> None:
        self._next: dict[str, int] = defaultdict(int)
        self._awaited: dict[Stamp, asyncio.Event] = {}

    async def admit(self, stamp: Stamp) -> None:
        """Returns in the caller's order. The next call cannot run until this one first awaits something."""
        await self.admitted(Stamp(stamp.caller, stamp.number - 1))
        self._next[stamp.caller] = stamp.number + 1
        if event := self._awaited.pop(stamp, None):
            event.set()

    async def admitted(self, stamp: Stamp) -> None:
        """Returns once that call has been."""
        if stamp.number >= self._next[stamp.caller]:
            await self._awaited.setdefault(stamp, asyncio.Event()).wait()
