"""The order in which a coordinator's calls run. Nothing here knows of Ray."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator


class Gate:
    """First come, first served. Shared turns overlap each other; an exclusive one overlaps none."""

    def __init__(self) -> None:
        self._open: dict[asyncio.Future[None], bool] = {}

    @contextlib.asynccontextmanager
    async def turn(self, *, exclusive: bool) -> AsyncIterator[None]:
        earlier = [other for other, alone in self._open.items() if exclusive or alone]
        own = asyncio.get_running_loop().create_future()
        self._open[own] = exclusive
        try:
            if earlier:
                await asyncio.wait(earlier)
            yield
        finally:
            del self._open[own]
            own.set_result(None)


class Sequencer:
    """Ray may deliver one caller's calls to an async actor out of order. This puts them back."""

    def __init__(self) -> None:
        self._next: dict[str, int] = defaultdict(int)
        self._early: dict[tuple[str, int], asyncio.Event] = {}

    async def admit(self, caller: str, number: int) -> None:
        """Returns in the caller's order. The next call cannot run until this one first awaits something."""
        if number > self._next[caller]:
            await self._early.setdefault((caller, number), asyncio.Event()).wait()
        self._next[caller] = number + 1
        if waiting := self._early.pop((caller, number + 1), None):
            waiting.set()
