"""The one place that orders a group's verbs and knows its versions. Only refs and receipts pass through it."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora import AdapterError
from rollout.backends.managed import admit, describe
from rollout.cluster.fleet import Fleet, Held
from rollout.cluster.members import Died, Member
from rollout.cluster.metrics import Metrics
from rollout.cluster.placement import Placement
from rollout.cluster.turns import Gate, Sequencer
from rollout.errors import EngineAsleep, StaleVersion
from rollout.groups import Ticket
from rollout.sampling.batches import shares
from weightsync import Receipt, UpdateRefs
from weightsync.checkpoints import Checkpoints
from weightsync.refs import TIMEOUT
from weightsync.versions import Versions

_ATTEMPTS = 4  # deaths in a row after which a call is taken to be what kills them
_WATCH_SECONDS = 1.0
_STATUS_SECONDS = 2.0


@dataclass(frozen=True)
class Order:
    """A request as far as the coordinator needs to know it."""

    request: Any  # a ref, as it can hold embeddings
    samples: range
    ticket: Ticket
    adapter: str | None
    min_version: int | None
    wait: float


@dataclass(frozen=True)
class Charter:
    name: str
    launcher: str  # its Ray worker id
    blueprint: Any  # a ref, as it can hold a whole pipeline
    placement: Placement
    checkpoints: Checkpoints | None
    max_batch_size: int | None
    asleep: bool
    restart_timeout: float


class Coordinator:
    def __init__(self, charter: Charter) -> None:
        self._charter = charter
        self._fleet = Fleet(charter.checkpoints, int(charter.asleep), charter.restart_timeout)
        self._versions = Versions()
        self._gate = Gate()
        self._sequencer = Sequencer()
        self._changed = asyncio.Event()
        self._metrics = Metrics(charter.name)
        self._reserved: list[Any] = []
        self._watchers: list[asyncio.Future[None]] = []

    async def call(self, caller: str, number: int, verb: str, *args: Any) -> Any:
        await self._sequencer.admit(caller, number)
        try:
            return await getattr(self, f"_{verb}")(*args)
        except Exception as error:
            self._metrics.refusals.inc(tags={"phase": verb, "error": type(error).__name__})
            raise

    async def actors(self) -> list[Any]:
        return [member.actor for member in self._fleet.members]

    async def close(self) -> None:
        import ray

        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*(member.close() for member in self._fleet.members))
        for group in self._reserved:
            ray.util.remove_placement_group(group)

    async def _add_replicas(self, count: int, group: Any, bundles: Sequence[int] | None) -> None:
        import ray

        fleet, first = self._fleet, not self._fleet.members
        options, reserved = await self._charter.placement.reserve(count, group, bundles)
        self._reserved += [reserved] if reserved else []
        asleep = self._charter.asleep or not first
        added = [
            Member(len(fleet.members) + at, one, self._charter.blueprint, asleep, self._metrics.restarts.inc)
            for at, one in enumerate(options)
        ]
        try:
            # The others go on serving while these load.
            for starting in asyncio.as_completed(
                [member.starting for member in added], timeout=self._charter.restart_timeout
            ):
                await starting
                _raise_first([member.error for member in added])
            async with self._gate.turn(exclusive=True):
                if first:
                    await self._resume(added[0])
                await asyncio.gather(*map(fleet.catch_up, added))
                _raise_first([member.error for member in added])
                fleet.members += added
        except BaseException as error:
            await asyncio.gather(*(member.close() for member in added))
            if reserved:
                ray.util.remove_placement_group(self._reserved.pop(self._reserved.index(reserved)))
            if isinstance(error, TimeoutError) and not error.args:
                raise TimeoutError(f"the replicas did not start within {self._charter.restart_timeout:g} s") from None
            raise
        duties = [*map(self._watch, added), *([self._keep_reporting()] if first else [])]
        self._watchers += map(asyncio.ensure_future, duties)

    async def _resume(self, member: Member) -> None:
        for name, fields in member.report["adapters"].items():  # from lora_path
            self._fleet.adapters[name] = Held(Receipt(name, **fields))
        if checkpoints := self._fleet.checkpoints:
            for name in await member.call("stored", checkpoints):
                self._record((await self._fleet.stage(member, (checkpoints, name), TIMEOUT, keep=True))[0])

    async def _update_lora(self, refs: UpdateRefs, rewind: bool, timeout: float) -> tuple[Receipt | None, Receipt]:
        async with self._exclusively("update_lora"):
            for _ in range(_ATTEMPTS):
                members = await self._fleet.serving()
                try:
                    held, nbytes = await self._stage_on_all(members, refs, rewind, timeout)
                    break
                except Exception as error:
                    await self._fleet.on_each(members, "discard")
                    if not isinstance(error, Died):
                        raise
            else:
                raise RuntimeError(f"replicas died {_ATTEMPTS} times running while taking version {refs.version}")
            # From here the update stands: a replica that fails to commit serves nothing until it has caught up.
            before = self._fleet.adapters.get(held.receipt.name)
            self._record(held)
            self._metrics.update_bytes.inc(nbytes, {"adapter": held.receipt.name})
            for member in await self._fleet.on_each(members, "commit"):
                member.current = False
            return before.receipt if before else None, held.receipt

    async def _stage_on_all(
        self, members: list[Member], refs: UpdateRefs, rewind: bool, timeout: float
    ) -> tuple[Held, int]:
        # The group ends with its launcher, so what that process published lasts as long as a copy of our own would.
        lasting = refs.owner == self._charter.launcher
        keepers = [] if lasting else list({member.report["node"]: member for member in members}.values())
        staging = (self._fleet.stage(member, refs, timeout, keep=member in keepers) for member in members)
        results: list[Any] = await asyncio.gather(*staging, return_exceptions=True)
        _raise_first(results)
        held, nbytes = results[0]
        held.copies |= {"launcher": refs} if lasting else {}
        for other, _ in results:
            held.copies |= other.copies
        self._versions.check(held.receipt.name, held.receipt.version, held.receipt.digest, rewind=rewind)
        if self._fleet.checkpoints:
            await members[0].call("save", self._fleet.checkpoints)
        return held, nbytes

    def _record(self, held: Held) -> None:
        receipt = held.receipt
        assert receipt.version is not None
        self._fleet.adapters[receipt.name] = held
        self._fleet.removed.discard(receipt.name)
        self._versions.record(receipt.name, receipt.version, receipt.digest)
        self._report_gauges()

    def _report_gauges(self) -> None:
        """Ray drops a gauge that has not been set for a while, so these are set again and again."""
        for name, held in self._fleet.adapters.items():
            if held.receipt.version is not None:
                self._metrics.version.set(held.receipt.version, {"adapter": name})
        for member in self._fleet.members:
            for place in ("device", "host", "disk"):
                tags = {"replica": str(member.index), "place": place}
                self._metrics.memory.set(member.report.get(f"{place}_bytes", 0), tags)

    async def _remove_lora(self, name: str) -> None:
        async with self._exclusively("remove_lora"):
            fleet = self._fleet
            if name not in fleet.adapters:
                raise AdapterError(f"there is no adapter named {name!r}; the engine has {list(fleet.adapters)}")
            await self._on_one("forget", [name], fleet.checkpoints)
            del fleet.adapters[name]
            fleet.removed.add(name)
            for member in await fleet.on_each(await fleet.serving(), "forget", [name], None):
                member.current = False

    async def _rest(self, level: int, release_lora: bool) -> None:
        """Sleep, or with level 0 wake: all the replicas or none."""
        async with self._exclusively("sleep" if level else "wake"):
            fleet = self._fleet
            members = await fleet.serving()
            if errors := await fleet.on_each(members, "rest", level, release_lora):
                for member in await fleet.on_each(members, "rest", fleet.level, fleet.release_lora):
                    member.current = False
                _raise_first(list(errors.values()))
            fleet.level = level and max(level, fleet.level)
            fleet.release_lora = bool(level) and (release_lora or fleet.release_lora)

    async def _generate(self, order: Order) -> list[Any]:
        deadline = time.monotonic() + order.wait
        while True:
            async with self._gate.turn(exclusive=False):
                changed = self._changed
                try:
                    admit(self._fleet.level > 0, self._receipts(), order.adapter, order.min_version)
                except (EngineAsleep, StaleVersion) as error:
                    if time.monotonic() >= deadline:
                        raise type(error)(f"{error} (waited {order.wait:g} s)" if order.wait else str(error)) from None
                else:
                    with self._metrics.timing("generate"):
                        return await self._spread(order)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), deadline - time.monotonic())

    async def _spread(self, order: Order) -> list[Any]:
        # Cut for the whole group, even while part of it is down, so that a fault never changes a sample's batch.
        cut = shares(order.samples, len(self._fleet.members), self._charter.max_batch_size)
        running = (self._on_one("generate", order.request, share, order.ticket, returns=2) for share in cut)
        results: list[Any] = await asyncio.gather(*running, return_exceptions=True)
        _raise_first(results)
        return [ref for _, ref in results]

    async def _on_one(self, method: str, *args: Any, returns: int = 1) -> Any:
        """On the least busy replica, and again on another if it dies."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(Died):
                member = min(await self._fleet.serving(), key=lambda member: member.load)
                return await member.call(method, *args, returns=returns)
        raise RuntimeError(f"replicas died {_ATTEMPTS} times running during this {method}; see their logs")

    async def _status(self) -> dict[str, Any]:
        """It takes no turn, so that it answers during a long request. A busy replica shows its last report."""
        fleet = self._fleet
        if asking := [asyncio.ensure_future(self._ask(member)) for member in fleet.members if member.current]:
            await asyncio.wait(asking, timeout=_STATUS_SECONDS)
        replicas = [_describe(member) for member in fleet.members]
        totals = (
            {key: sum(one.get(key, 0) for one in replicas) for key in replicas[0] if key.endswith("_bytes")}
            if replicas
            else {}
        )
        state = {
            "state": "asleep" if fleet.level else "awake",
            "level": fleet.level,
            "adapters": describe(self._receipts()),
        }
        return {"name": self._charter.name, **state, **totals, "replicas": replicas}

    async def _ask(self, member: Member) -> None:
        with contextlib.suppress(Died):
            member.report |= await member.call("status")

    async def _watch(self, member: Member) -> None:
        """Notice a death, and mend it, without waiting for the next call."""
        beats = 0
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if member.loaded and not member.current:
                async with self._gate.turn(exclusive=False):
                    await self._fleet.catch_up(member)
            elif member.loaded and not member.load:
                with contextlib.suppress(Exception):
                    await (member.call("__ray_ready__") if beats % 10 else self._ask(member))
                beats += 1

    async def _keep_reporting(self) -> None:
        while True:
            self._report_gauges()
            await asyncio.sleep(_WATCH_SECONDS)

    def _receipts(self) -> dict[str, Receipt]:
        return {name: held.receipt for name, held in self._fleet.adapters.items()}

    @contextlib.asynccontextmanager
    async def _exclusively(self, phase: str) -> Any:
        async with self._gate.turn(exclusive=True):
            with self._metrics.timing(phase):
                yield
            self._changed.set()
            self._changed = asyncio.Event()


def _raise_first(results: Sequence[Any]) -> None:
    """A refusal comes before a death, which is worth another try."""
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Died))


def _describe(member: Member) -> dict[str, Any]:
    known = {"index": member.index, "restarts": member.restarts}
    if member.current:
        return known | member.report
    where = {key: member.report.get(key) for key in ("node", "host")}
    failed = {"state": "failed", "error": str(member.error)} if member.error and member.starting.done() else {}
    return known | where | {"state": "restarting", "adapters": {}} | failed
