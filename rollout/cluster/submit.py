"""Sending a group's verbs to its coordinator."""

import collections
import dataclasses
import functools
import math
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from lora import flat
from lora.errors import briefly, check_flags
from rollout.cluster.outcome import RemoteOutcome, TimedOutcome, streamed, tell
from rollout.cluster.sequencer import Stamp
from rollout.request import Request, check_int
from rollout.result import Rollout, decoding
from rollout.runners import notices
from rollout.runtime.batch import GenerateCall
from rollout.runtime.deadline import check_timeout
from rollout.runtime.delivery import delivered, delivered_media
from rollout.runtime.pending import Pending, as_is
from rollout.runtime.state import check_level
from rollout.runtime.stream import Stream
from rollout.runtime.updates import Pushed
from weightsync import Receipt, Update, UpdateRefs
from weightsync.refs import as_refs
from weightsync.runtime import connected_ray, lent
from weightsync.weights import refs as weights_refs
from weightsync.weights.refs import WeightsRefs
from weightsync.weights.update import WeightsUpdate

T = TypeVar("T")
_GRACE_SECONDS = 10.0  # beyond a push's timeout, for the coordinator's answer


class Sender:
    """It numbers one handle's calls. `launcher` is that process's Ray worker id, if the handle knows it."""

    def __init__(self, coordinator: Any, launcher: str | None) -> None:
        self.coordinator = coordinator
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

    def pending(self, finish: Callable[[Any], T], method: Any, *args: Any) -> Pending[T]:
        return Pending(RemoteOutcome(self.coordinator, *self._send(method, *args)), finish)

    def push(
        self,
        finish: Callable[[Pushed], T],
        update: Update | UpdateRefs,
        rewind: bool,
        timeout: float | None,
        overtake: bool,
    ) -> Pending[T]:
        check_flags(rewind=rewind, overtake=overtake)
        timeout, refs = check_timeout(timeout), as_refs(update)
        if refs.owner != self._launcher:  # the group will take a copy, so the snapshot's pages would be a third
            flat.free_spare()
        return self._timed(finish, timeout, self.coordinator.update_lora, refs, rewind, timeout, overtake)

    def push_weights(
        self, finish: Callable[[Pushed], T], update: WeightsUpdate | WeightsRefs, rewind: bool, timeout: float | None
    ) -> Pending[T]:
        check_flags(rewind=rewind)
        timeout, refs = check_timeout(timeout), weights_refs.as_refs(weights_refs.checked(update))
        return self._timed(finish, timeout, self.coordinator.update_weights, refs, rewind, timeout)

    def generate(
        self, finish: Callable[[list[Rollout]], T], request: Request, samples: Any, wait: float, progress: bool
    ) -> Pending[T]:
        check_flags(progress=progress)
        call = _call_of(request, samples, wait)
        outcome = RemoteOutcome(self.coordinator, *self._send(self.coordinator.generate, call), gives_refs=True)
        return Pending(outcome, finish, call.steps * len(call.samples) if progress else None)

    def stream(self, request: Request, samples: Any, wait: float, progress: bool) -> Stream:
        check_flags(progress=progress)
        call = _call_of(request, samples, wait)
        stamp, answers = self._send(self.coordinator.stream, call)
        return Stream(streamed(answers), functools.partial(tell, self.coordinator.cancel, stamp), call, progress)

    def _timed(self, finish: Callable[[Pushed], T], timeout: float | None, method: Any, *args: Any) -> Pending[T]:
        end = time.monotonic() + (math.inf if timeout is None else timeout + _GRACE_SECONDS)
        return Pending(TimedOutcome(self.coordinator, *self._send(method, *args), end=end), finish)

    def _send(self, method: Any, *args: Any) -> tuple[Stamp, Any]:
        with self._lock:
            if not self._farewell.alive:
                raise RuntimeError("this handle on the engine group is closed")
            stamp = Stamp(self._caller, self._sent[self._caller])
            try:
                self._sent[self._caller] += 1
                return stamp, method.remote(stamp, *args)
            except BaseException:
                self._caller = uuid.uuid4().hex  # it may or may not have gone; leave no gap to wait on
                raise


def _forget(coordinator: Any, sent: Mapping[str, int]) -> None:
    for caller, count in sent.items():
        tell(coordinator.forget, Stamp(caller, count))


class Submit:
    """A group's verbs, returning at once. One handle's calls take effect in the order that they were made."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._coordinator = sender.coordinator

    def update_lora(
        self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float | None = None, overtake: bool = False
    ) -> Pending[Receipt]:
        """As `EngineGroup.update_lora`."""
        return self._sender.push(Pushed.acknowledged, update, rewind, timeout, overtake)

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float | None = None
    ) -> Pending[Receipt]:
        """As `EngineGroup.update_weights`."""
        return self._sender.push_weights(Pushed.acknowledged, update, rewind, timeout)

    def remove_lora(self, name: str) -> Pending[None]:
        """As `EngineGroup.remove_lora`."""
        return self._sender.pending(as_is, self._coordinator.remove_lora, name)

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> Pending[None]:
        """As `EngineGroup.sleep`."""
        check_flags(release_lora=release_lora)
        return self._sender.pending(as_is, self._coordinator.sleep, check_level(level), release_lora)

    def wake(self) -> Pending[None]:
        """As `EngineGroup.wake`."""
        return self._sender.pending(as_is, self._coordinator.wake)

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, wait: float = 0.0, progress: bool = False
    ) -> Pending[Rollout]:
        """As `EngineGroup.generate`. The bar shows while `result` waits."""
        return self._sender.generate(delivered, request, samples, wait, progress)

    def decode(self, rollout: Rollout, latents: Tensor, *, wait: float = 0.0) -> Pending[Tensor]:
        """As `EngineGroup.decode`."""
        return self._sender.generate(delivered_media, decoding(rollout, latents), None, wait, False)

    def status(self) -> Pending[dict[str, Any]]:
        """As `EngineGroup.status`."""
        return self._sender.pending(as_is, self._coordinator.status)

    def add_replicas(
        self, count: int = 1, *, placement_group: Any = None, bundles: Sequence[int] | None = None
    ) -> Pending[None]:
        """As `EngineGroup.add_replicas`."""
        count = check_int("replicas", count, 1)
        return self._sender.pending(_warn_of, self._coordinator.add_replicas, count, placement_group, bundles)


def _warn_of(messages: Sequence[str]) -> None:
    for message in messages:
        notices.warn(message)


@briefly()
def _call_of(request: Request, samples: Any, wait: float) -> GenerateCall:
    if math.isnan(float(wait)):  # it would put the coordinator's other timers out of order
        raise ValueError("wait must be a number of seconds, not nan")
    call = GenerateCall.of(request, samples)
    return dataclasses.replace(call, request=lent(connected_ray().put(request)), wait=float(wait))
