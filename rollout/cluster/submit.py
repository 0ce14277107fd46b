"""The transport that sends a group's calls to its coordinator, over Ray."""

import collections
import dataclasses
import functools
import math
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lora import flat
from rollout.cluster.outcome import RemoteOutcome, TimedOutcome, streamed, tell
from rollout.cluster.sequencer import CallNumber
from rollout.result import Rollout
from rollout.runtime.batch import GenerateCall
from weightsync.runtime import connected_ray, lent
from weightsync.update import AnyUpdate

_GRACE_SECONDS = 10.0  # beyond a push's timeout, for the coordinator's answer


class RayTransport:
    """Numbers one handle's calls and sends them to the coordinator. It is a `rollout.methods.Transport`.

    `launcher` is the Ray worker id of the process that launched the group, if the handle knows it.
    """

    def __init__(self, coordinator: Any, launcher: str | None) -> None:
        self._coordinator = coordinator
        self._launcher = launcher
        self._caller = uuid.uuid4().hex
        self._sent: collections.Counter[str] = collections.Counter()  # under each name that it has had as a caller
        self._lock = threading.Lock()
        self._farewell = weakref.finalize(self, _forget, coordinator, self._sent)
        self._farewell.atexit = False

    def close(self) -> None:
        """Refuse further calls. Those that have been sent go on."""
        with self._lock:
            self._farewell()

    def push(
        self, update: AnyUpdate, rewind: bool, overtake: bool, timeout: float | None, *, awaited: bool
    ) -> RemoteOutcome:
        refs = update.published()
        if refs.owner != self._launcher and not refs.is_weights:
            flat.free_spare()  # the group will take a copy, so the snapshot's pages would be a third
        end = time.monotonic() + (math.inf if timeout is None else timeout + _GRACE_SECONDS)
        stamp, answer = self._send(self._coordinator.push, refs, rewind, overtake, timeout)
        return TimedOutcome(self._coordinator, stamp, answer, end=end)

    def remove_lora(self, name: str, *, awaited: bool) -> RemoteOutcome:
        return self._call(self._coordinator.remove_lora, name)

    def sleep(self, level: int, release_lora: bool, *, awaited: bool) -> RemoteOutcome:
        return self._call(self._coordinator.sleep, level, release_lora)

    def wake(self, *, awaited: bool) -> RemoteOutcome:
        return self._call(self._coordinator.wake)

    def generate(self, call: GenerateCall, *, awaited: bool) -> RemoteOutcome:
        stamp, answer = self._send(self._coordinator.generate, _by_reference(call))
        return RemoteOutcome(self._coordinator, stamp, answer, gives_refs=True)

    def stream(self, call: GenerateCall) -> tuple[Iterator[Rollout], Callable[[], None]]:
        stamp, answers = self._send(self._coordinator.stream, _by_reference(call))
        return streamed(answers), functools.partial(tell, self._coordinator.cancel, stamp)

    def status(self) -> RemoteOutcome:
        return self._call(self._coordinator.status)

    def add_replicas(self, count: int, placement_group: Any, bundles: Sequence[int] | None) -> RemoteOutcome:
        return self._call(self._coordinator.add_replicas, count, placement_group, bundles)

    def _call(self, method: Any, *args: Any) -> RemoteOutcome:
        return RemoteOutcome(self._coordinator, *self._send(method, *args))

    def _send(self, method: Any, *args: Any) -> tuple[CallNumber, Any]:
        with self._lock:
            if not self._farewell.alive:
                raise RuntimeError("this handle on the engine group is closed")
            stamp = CallNumber(self._caller, self._sent[self._caller])
            try:
                self._sent[self._caller] += 1
                return stamp, method.remote(stamp, *args)
            except BaseException:
                self._caller = uuid.uuid4().hex  # it may or may not have gone; leave no gap to wait on
                raise


def _forget(coordinator: Any, sent: Mapping[str, int]) -> None:
    for caller, count in sent.items():
        tell(coordinator.forget, CallNumber(caller, count))


def _by_reference(call: GenerateCall) -> GenerateCall:
    """Put the request in Ray's object store, so that its tensors do not pass through the coordinator."""
    return dataclasses.replace(call, request=lent(connected_ray().put(call.request)))
