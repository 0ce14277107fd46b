"""The state that every replica must have, and bringing each replica to it before it serves."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.cluster.members import Died, Member
from weightsync import Receipt, UpdateError, UpdateRefs
from weightsync.checkpoints import Checkpoints
from weightsync.refs import TIMEOUT


@dataclass
class Held:
    receipt: Receipt
    # By node. The coordinator or its launcher owns these, so they outlive any other publisher, and the replicas.
    copies: dict[str, UpdateRefs] = field(default_factory=dict)


class Fleet:
    """Its methods are called only during a turn at the coordinator's gate, so the state cannot change under them."""

    def __init__(self, checkpoints: Checkpoints | None, level: int, restart_timeout: float) -> None:
        self.members: list[Member] = []
        self.adapters: dict[str, Held] = {}
        self.removed: set[str] = set()
        self.level = level
        self.release_lora = False
        self.checkpoints = checkpoints
        self._restart_timeout = restart_timeout

    async def serving(self) -> list[Member]:
        """The replicas that are up to date. Waits for a restart only if there is none."""
        while True:
            await asyncio.gather(*(self.catch_up(member) for member in self.members if not member.error))
            if current := [member for member in self.members if member.current]:
                return current
            if starting := [member.starting for member in self.members if not member.starting.done()]:
                done, _ = await asyncio.wait(
                    starting, timeout=self._restart_timeout, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    raise TimeoutError(f"no replica came back within {self._restart_timeout:g} s")
            elif all(member.error or not member.loaded for member in self.members):
                await asyncio.gather(*map(self.catch_up, self.members))
                if not any(member.current or not member.starting.done() for member in self.members):
                    raise RuntimeError(f"no replica can serve: {self.members[0].error or 'the group is closed'}")

    async def catch_up(self, member: Member) -> None:
        async with member.lock:
            if member.current or not member.loaded:
                return
            try:
                await member.call("forget", sorted(self.removed), None)
                if self.level:
                    await member.call("rest", self.level, self.release_lora)
                for held in self.adapters.values():
                    if held.receipt.version is not None:
                        await self._send(member, held)
                if not self.level:
                    await member.call("rest", 0, False)
            except Died:
                return
            except Exception as error:
                member.error = error
            else:
                member.error, member.current = None, True

    async def stage(self, member: Member, source: Any, timeout: float, keep: bool) -> tuple[Held, int]:
        """What `member` has verified and holds ready, and its size."""
        (receipt, nbytes), *refs = await member.call("stage", source, timeout, keep, returns=3)
        copy = UpdateRefs(refs[0], refs[1], receipt.name, receipt.version, receipt.digest)
        return Held(receipt, {member.report["node"]: copy} if keep else {}), nbytes

    async def on_each(self, members: Sequence[Member], method: str, *args: Any) -> dict[Member, BaseException]:
        """Call them all at once. Returns the errors of those that refused; one that died will catch up by itself."""
        results = await asyncio.gather(*(member.call(method, *args) for member in members), return_exceptions=True)
        outcomes = zip(members, results, strict=True)
        return {member: one for member, one in outcomes if isinstance(one, BaseException) and not isinstance(one, Died)}

    async def _send(self, member: Member, held: Held) -> None:
        node, name = member.report["node"], held.receipt.name
        sources: list[Any] = [held.copies[where] for where in sorted(held.copies, key=lambda where: where != node)]
        for source in [*sources, *([(self.checkpoints, name)] if self.checkpoints else [])]:
            with contextlib.suppress(UpdateError):
                staged, _ = await self.stage(member, source, TIMEOUT, keep=node not in held.copies)
                if staged.receipt == held.receipt:
                    held.copies |= staged.copies
                    await member.call("commit")
                    return
        raise UpdateError(f"version {held.receipt.version} of {name!r} was lost with the nodes that held it")
