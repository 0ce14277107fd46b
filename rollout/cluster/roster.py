"""Which replicas a group has, and waiting for some that can work."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

from rollout.cluster.client import ReplicaDied
from rollout.cluster.handle import ReplicaHandle
from rollout.cluster.life import Phase, ReplicaProcess, Timeouts
from rollout.runtime.identity import check_identity

T = TypeVar("T")


class Roster:
    def __init__(self, patience: Timeouts) -> None:
        self.handles: list[ReplicaHandle] = []
        self.joining: list[ReplicaHandle] = []  # loaded, and of use to a call that is waiting for a replica
        self.patience = patience
        self._identity: Mapping[str, str] | None = None
        self._changed = asyncio.Event()
        # Kept up as replicas change, so that handing out a task takes no look at all of them.
        self.serving: list[ReplicaProcess] = []
        self._places: dict[ReplicaProcess, int] = {}  # in `serving`
        self._maybe_free: set[int] = set()

    def lives(self, *phases: Phase) -> list[ReplicaProcess]:
        return [handle.life for handle in (*self.handles, *self.joining) if handle.life.phase in phases]

    def check_identity(self, found: Mapping[str, str]) -> None:
        """The first replica to load pins it."""
        if self._identity is None:
            self._identity = found
        check_identity(found, self._identity)

    def first_free(self, taken: Container[ReplicaProcess]) -> ReplicaProcess | None:
        """One that is passed over is not looked at again until `notify` names it."""
        while self._maybe_free:
            place = min(self._maybe_free)
            life = self.serving[place]
            if not (life.busy or life.unresponsive or life in taken):
                return life
            self._maybe_free.remove(place)
        return None

    def notify(self, life: ReplicaProcess) -> None:
        """That replica has changed."""
        self._changed.set()
        if (life.phase is Phase.SERVING) != (life in self._places):
            self.recount()
        elif life in self._places:
            self._maybe_free.add(self._places[life])

    def recount(self) -> None:
        """After a change to `handles` or `joining`."""
        self._changed.set()
        self.serving = self.lives(Phase.SERVING)
        self._places = {life: place for place, life in enumerate(self.serving)}
        self._maybe_free = set(self._places.values())

    async def until_loaded(self, added: Sequence[ReplicaHandle]) -> None:
        """Raises the first of their errors."""
        while not (errors := [one.error for one in added if one.error]) and any(one.loading for one in added):
            await self._next_change()
        if errors:
            raise errors[0]

    async def until_some(self, find: Callable[[], Awaitable[list[ReplicaProcess]]]) -> list[ReplicaProcess]:
        """While any replica is loading. Those that have failed get one more try, as the cause may have gone."""
        end, revived = asyncio.get_running_loop().time() + self.patience.start, False
        while not (lives := await find()):
            if not any(handle.loading for handle in self.handles):
                failed = [handle for handle in self.handles if handle.failed]
                if revived or not failed:
                    errors = (handle.error for handle in self.handles if handle.error)
                    raise RuntimeError(f"no replica can serve: {next(errors, 'the group is starting, or closed')}")
                revived = True
                for handle in failed:
                    handle.revive()
            try:
                async with asyncio.timeout_at(end):
                    await self._next_change()
            except TimeoutError:
                raise TimeoutError(f"no replica came back within {self.patience.start:g} s") from None
        return lives

    async def with_survivors(self, what: str, attempts: int, call: Callable[[ReplicaProcess], Awaitable[T]]) -> list[T]:
        """Put a change to the replicas. Any of them can refuse it, and one at least must live through it.

        If none is serving it goes to those that are behind, so that it can mend whatever keeps them there.
        """

        async def loaded() -> list[ReplicaProcess]:
            return self.lives(Phase.SERVING) or self.lives(Phase.BEHIND)

        for _ in range(attempts):
            lives = await self.until_some(loaded)
            if results := _unless_refused(await asyncio.gather(*map(call, lives), return_exceptions=True)):
                return results
        raise RuntimeError(
            f"every replica died during {what}, {attempts} times running, and nothing has changed; see their logs. "
            f"The last time: {lives[0].cause:.1000}"
        )

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _unless_refused(outcomes: list[Any]) -> list[Any]:
    """Those of the replicas that lived."""
    lived = [outcome for outcome in outcomes if not isinstance(outcome, ReplicaDied)]
    for outcome in lived:
        if isinstance(outcome, BaseException):
            raise outcome
    return lived
