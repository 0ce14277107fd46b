"""An engine's verbs as entries for its driver, each with a way to learn how it ended."""

import asyncio
import concurrent.futures
import dataclasses
import queue
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from rollout.request import Request
from rollout.result import Rollout
from rollout.runtime.batch import GenerateCall
from rollout.runtime.driver import Driver, Entry
from rollout.runtime.job import Job
from rollout.runtime.pending import Pending
from rollout.runtime.state import check_level
from rollout.runtime.stream import Stream
from rollout.runtime.tasks import Barrier
from rollout.runtime.updates import take_update_here
from weightsync import Update, UpdateRefs
from weightsync.checkpoints import Checkpoints
from weightsync.refs import as_update, name_of


class LocalOutcome:
    """It does not keep the engine alive."""

    def __init__(self, driver: Driver, entry: Entry, future: "concurrent.futures.Future[Any]") -> None:
        self._driver = weakref.ref(driver)
        self._entry = weakref.ref(entry)
        self._future = future

    def wait(self, timeout: float | None) -> bool:
        return bool(concurrent.futures.wait([self._future], timeout).done)

    def get(self, timeout: float | None) -> Any:
        if not self.wait(timeout):
            raise TimeoutError(f"the call has not ended after {timeout:g} s, and goes on")
        return self._future.result()

    async def get_async(self) -> Any:
        return await asyncio.wrap_future(self._future)

    def cancel(self) -> bool:
        driver, entry = self._driver(), self._entry()
        return driver is not None and entry is not None and driver.cancel(entry)

    def progress(self) -> float:
        driver, entry = self._driver(), self._entry()
        return driver.progress(entry) if driver and isinstance(entry, Job) else 1.0


class LocalCalls:
    """With `awaited`, the caller is about to wait for the call, and its thread may do the work."""

    def __init__(self, driver: Driver, checkpoints: Checkpoints | None) -> None:
        self._driver: Driver | None = driver
        self._checkpoints = checkpoints

    def update_lora(
        self, update: Update | UpdateRefs, rewind: bool, overtake: bool, timeout: float, *, awaited: bool
    ) -> LocalOutcome:
        checkpoints = self._checkpoints

        def push(driver: Driver) -> Any:
            fetched, in_use = as_update(update, timeout), driver.adapters_in_use()
            return take_update_here(driver.executor, fetched, rewind=rewind, checkpoints=checkpoints, in_use=in_use)

        return self._change(push, awaited, name_of(update), overtake)

    def remove_lora(self, name: str, *, awaited: bool) -> LocalOutcome:
        checkpoints = self._checkpoints

        def remove(driver: Driver) -> None:
            driver.executor.remove(name)
            if checkpoints:
                checkpoints.remove(name)

        return self._change(remove, awaited, name)

    def sleep(self, level: int, release_lora: bool, *, awaited: bool) -> LocalOutcome:
        check_level(level)
        return self._change(lambda driver: driver.executor.sleep(level, release_lora), awaited)

    def wake(self, *, awaited: bool) -> LocalOutcome:
        return self._change(lambda driver: driver.executor.wake(), awaited)

    def generate(self, request: Request, samples: Any, progress: bool, *, awaited: bool) -> Pending[Rollout]:
        call, future = _call_of(request, samples, awaited), _running_future()
        parts: list[Rollout] = []

        def end(error: BaseException | None) -> None:
            made = parts.copy()
            parts.clear()
            future.set_exception(error) if error else future.set_result(made)

        outcome = self._send(Job(call, parts.append, end), future, awaited and not progress)
        return Pending(outcome, Rollout.concat, call.steps * len(call.samples) if progress else None)

    def stream(self, request: Request, samples: Any, progress: bool) -> Stream:
        call, driver = _call_of(request, samples, awaited=False), self._open()
        parts: queue.SimpleQueue[Rollout | BaseException | None] = queue.SimpleQueue()
        job = Job(call, parts.put, parts.put)
        driver.submit(job)
        held_driver, held_job = weakref.ref(driver), weakref.ref(job)

        def abandon() -> None:
            if (driver := held_driver()) and (job := held_job()):
                driver.abandon(job)

        return Stream(_until_the_end(parts), abandon, call, progress)

    def status(self) -> dict[str, Any]:
        return self._open().status()

    def close(self) -> None:
        if driver := self._driver:
            driver.close()
            self._driver = None

    def _change(
        self, change: Callable[[Driver], Any], awaited: bool, adapter: str | None = None, overtakes: bool = False
    ) -> LocalOutcome:
        driver, future = self._open(), _running_future()

        def action() -> None:
            with driver.changing():
                result = change(driver)
            future.set_result(result)

        return self._send(Barrier(action, future.set_exception, adapter, overtakes), future, awaited)

    def _send(self, entry: Entry, future: "concurrent.futures.Future[Any]", awaited: bool) -> LocalOutcome:
        driver = self._open()
        if awaited:
            driver.run(entry, future.done)
        else:
            driver.submit(entry)
        return LocalOutcome(driver, entry, future)

    def _open(self) -> Driver:
        if self._driver is None:
            raise RuntimeError("the engine is closed")
        return self._driver


def _call_of(request: Request, samples: Any, awaited: bool) -> GenerateCall:
    """Callers who use different numbers of threads get different bits, so they share no batch."""
    call = GenerateCall.of(request, samples)
    if not awaited:  # the caller may go on to write to its inputs
        request = dataclasses.replace(
            request, inputs={name: _copy(one) for name, one in (request.inputs or {}).items()}
        )
    return dataclasses.replace(call, request=request, likeness=(call.likeness, torch.get_num_threads()))


def _copy(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray | Image) else value


def _running_future() -> "concurrent.futures.Future[Any]":
    """So that a cancelled `await` does not cancel it."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future


def _until_the_end(parts: "queue.SimpleQueue[Rollout | BaseException | None]") -> Iterator[Rollout]:
    while (part := parts.get()) is not None:
        if isinstance(part, BaseException):
            raise part
        yield part
