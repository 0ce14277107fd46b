"""The actor that hosts one engine. It decides nothing: versions and order are the coordinator's."""

import os
import socket
from dataclasses import dataclass
from typing import Any

from rollout.engine import Engine
from rollout.families import Family, register_family
from rollout.groups import Ticket
from rollout.sampling.precision import Precision
from weightsync import Update, UpdateRefs
from weightsync.checkpoints import Checkpoints
from weightsync.refs import as_update


@dataclass(frozen=True)
class Blueprint:
    model: Any
    options: dict[str, Any]
    families: list[Family]
    precision: Precision


class Replica:
    def start(self, blueprint: Blueprint, asleep: bool) -> dict[str, Any]:
        """Apart from `__init__`, so that a failure keeps its type."""
        import ray

        blueprint.precision.install()
        for family in blueprint.families:
            register_family(family)
        self._engine = Engine(blueprint.model, **blueprint.options, asleep=asleep)
        self._staged: Update | None = None
        where = {"node": ray.get_runtime_context().get_node_id(), "host": socket.gethostname(), "pid": os.getpid()}
        return where | self.status()

    def stage(self, source: UpdateRefs | tuple[Checkpoints, str], timeout: float, keep: bool) -> tuple[Any, Any, Any]:
        """With `keep` it also returns the update, which Ray stores on this node as the coordinator's own."""
        update = as_update(source, timeout) if isinstance(source, UpdateRefs) else source[0].newest(source[1])
        with self._engine._turn() as backend:
            receipt = backend.stage(update, rewind=True)
        self._staged = update
        return (receipt, update.buffer.nbytes), update.manifest if keep else None, update.buffer if keep else None

    def save(self, checkpoints: Checkpoints) -> None:
        assert self._staged is not None
        checkpoints.save(self._staged)

    def commit(self) -> None:
        self._staged = None
        with self._engine._turn() as backend:
            backend.commit()

    def discard(self) -> None:
        self._staged = None
        with self._engine._turn() as backend:
            backend.discard()

    def stored(self, checkpoints: Checkpoints) -> list[str]:
        return checkpoints.names()

    def forget(self, names: list[str], checkpoints: Checkpoints | None) -> None:
        for name in names:
            if checkpoints:
                checkpoints.remove(name)
            with self._engine._turn() as backend:
                if name in backend.held:
                    backend.remove(name)

    def rest(self, level: int, release_lora: bool) -> None:
        """Level 0 is awake."""
        if level:
            self._engine.sleep(level, release_lora=release_lora)
        else:
            self._engine.wake()

    def generate(self, request: Any, samples: range, ticket: Ticket) -> tuple[None, Any]:
        """Two results, so that the coordinator can learn of success without fetching the samples."""
        with self._engine._turn() as backend:
            return None, backend.generate(request, samples, ticket)

    def status(self) -> dict[str, Any]:
        return self._engine.status()

    def close(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()
