"""The actor that hosts one executor. It decides nothing: versions, order and batches are the coordinator's."""

import dataclasses
import os
import socket
from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import Any

from rollout.backends import start_executor
from rollout.cluster.client import InputLost, Source
from rollout.config import EngineConfig
from rollout.families import Family, register_family
from rollout.request import Request
from rollout.runtime.batch import Control, Share, Work
from rollout.runtime.executor import Monitor
from rollout.sampling.precision import Precision
from weightsync import Receipt, Update, UpdateRefs
from weightsync.checkpoints import Checkpoints
from weightsync.refs import as_update


@dataclasses.dataclass(frozen=True)
class ReplicaConfig:
    """The engine's options, and what the launching process had set for itself."""

    engine: EngineConfig
    families: list[Family]
    precision: Precision


class Replica:
    """Its methods are those of `ReplicaClient`. What the coordinator must not fetch comes as further results."""

    def __init__(self) -> None:
        self._staged: dict[int, tuple[Update, Any]] = {}
        self._dropped: dict[int, set[str]] = {}  # by task; a drop can arrive before its task
        self._running: tuple[int, Control] | None = None

    def start(self, config: ReplicaConfig, asleep: bool) -> dict[str, Any]:
        """Apart from `__init__`, so that a failure keeps its type."""
        import ray

        config.precision.install()
        for family in config.families:
            register_family(family)
        self._executor = start_executor(dataclasses.replace(config.engine, asleep=asleep))
        self._monitor = Monitor(self._executor)
        where = {"node": ray.get_runtime_context().get_node_id(), "host": socket.gethostname(), "pid": os.getpid()}
        return where | self.status()

    def stage(self, number: int, source: Source, timeout: float, keep: bool) -> tuple[Any, Any, Any]:
        """With `keep` it also returns the update, which Ray stores on this node as the coordinator's own."""
        update = as_update(source, timeout) if isinstance(source, UpdateRefs) else source[0].newest(source[1])
        staged = self._executor.stage(update)
        self._staged[number] = update, staged
        summary = staged.receipt, update.buffer.nbytes
        return (summary, update.manifest, update.buffer) if keep else (summary, None, None)

    def save(self, number: int, checkpoints: Checkpoints) -> None:
        checkpoints.save(self._staged[number][0])

    def commit(self, number: int, in_use: Collection[Receipt]) -> None:
        with self._monitor.changing():
            self._executor.commit(self._staged.pop(number)[1], in_use)

    def discard(self, number: int) -> None:
        if number in self._staged:
            self._executor.discard(self._staged.pop(number)[1])

    def release_all_but(self, retired: Collection[Receipt]) -> None:
        with self._monitor.changing():
            for receipt in set(self._executor.state.retired).difference(retired):
                self._executor.release(receipt)

    def stored_names(self, checkpoints: Checkpoints) -> list[str]:
        return checkpoints.names()

    def remove(self, names: Sequence[str], checkpoints: Checkpoints | None) -> None:
        with self._monitor.changing():
            for name in names:
                if checkpoints:
                    checkpoints.remove(name)
                if name in self._executor.state.adapters:
                    self._executor.remove(name)

    def sleep(self, level: int, release_lora: bool) -> None:
        with self._monitor.changing():
            self._executor.sleep(level, release_lora)

    def wake(self) -> None:
        with self._monitor.changing():
            self._executor.wake()

    def prepare(self, number: int, request: Request, share: Share, bundles: Sequence[Sequence[int]]) -> tuple[Any, ...]:
        """The plan, and then the inputs of each bundle of groups."""
        call = share.ticket.call
        with self._monitor.working():
            plan, inputs = self._executor.prepare(request, share, self._control(number, {call}))
        return plan, *({(call, group): inputs[call, group] for group in groups} for groups in bundles)

    def run(self, number: int, work: Work, refs: Sequence[Any]) -> tuple[Any, ...]:
        """None, and then each result."""
        import ray

        try:
            inputs = ChainMap(*ray.get(list(refs)))
        except ray.exceptions.RayError as error:
            raise InputLost(type(error).__name__) from None
        with self._monitor.working():
            return None, *self._executor.run(work, inputs, self._control(number, {rows.call for rows in work.rows}))

    def drop(self, number: int, calls: Collection[str]) -> None:
        self._dropped.setdefault(number, set()).update(calls)

    def progress(self, number: int) -> float:
        running = self._running
        return running[1].progress if running and running[0] == number else 0.0

    def status(self) -> dict[str, Any]:
        return self._monitor.status()

    def ping(self) -> None:
        pass

    def close(self) -> None:
        if hasattr(self, "_monitor"):
            with self._monitor.changing():
                self._executor.close()

    def _control(self, number: int, calls: set[str]) -> Control:
        for earlier in [other for other in list(self._dropped) if other < number]:
            del self._dropped[earlier]
        control = Control(calls, self._dropped.setdefault(number, set()))
        self._running = number, control
        return control
