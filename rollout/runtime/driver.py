"""Carrying out a scheduler's work in this process, on one thread at a time.

A blocking request on an idle engine is carried out on the caller's own thread, where profilers, debuggers and Ctrl-C
find it. The rest goes to a thread that starts at first need, and that holds the driver only while there is work. No
signal reaches that thread, so none can stop a change halfway.
"""

import atexit
import contextlib
import functools
import queue
import signal
import threading
import traceback
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

import torch

from lora.errors import shortened
from rollout.backends.executor import Executor, Monitor
from rollout.errors import Cancelled, traceback_to_note
from rollout.runtime.job import Barrier, BatchTask, Job, PrepareTask, Task
from rollout.runtime.scheduler import Scheduler
from rollout.runtime.work import Control
from sleepwake.transfer import in_use
from weightsync import Receipt

Entry = Job | Barrier
_EXIT_SECONDS = 1800.0  # how long the end of the program waits for the step in progress, which may be a video model's
_drivers: "weakref.WeakSet[Driver]" = weakref.WeakSet()


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends. Only the main thread ever gets one."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, arrived.pop())


@dataclass(frozen=True)
class _ThreadSettings:
    """What torch keeps for each thread, carried from a caller to the thread that does its work."""

    threads: int
    stream: torch.Stream | None = None  # of the engine's device, once that is in use

    @classmethod
    def current(cls, device: torch.device) -> Self:
        if not in_use(device):
            return cls(torch.get_num_threads())
        return cls(torch.get_num_threads(), torch.accelerator.current_stream(device))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            threads = torch.get_num_threads()
            if threads != self.threads:
                torch.set_num_threads(self.threads)
                stack.callback(torch.set_num_threads, threads)
            if self.stream is not None:
                # A new thread's device is the first. Only this way back to it makes no CUDA context there.
                stack.enter_context(torch.accelerator.device_index(self.stream.device_index))
                stack.callback(torch.accelerator.set_stream, torch.accelerator.current_stream(self.stream.device))
                torch.accelerator.set_stream(self.stream)
            yield


class Driver:
    """Runs a scheduler's barriers and tasks on one executor, for callers on any thread."""

    def __init__(self, executor: Executor, max_batch_size: int | None) -> None:
        self.executor = executor
        self._monitor = Monitor(executor)
        self._scheduler = Scheduler(executor.state, max_batch_size)
        self._lock = threading.Condition()  # guards the scheduler and `_driving`; notified when the work runs out
        self._driving: threading.Thread | None = None
        self._closed = False
        self._settings: weakref.WeakKeyDictionary[Entry, _ThreadSettings] = weakref.WeakKeyDictionary()
        self._awaited: weakref.WeakSet[Entry] = weakref.WeakSet()  # those of blocking calls
        self._abandoned: deque[Job] = deque()
        self._current: tuple[Task, Control] | None = None
        self._thread: threading.Thread | None = None
        self._wakeups: queue.SimpleQueue[Driver | None] = queue.SimpleQueue()
        self._end_thread = weakref.finalize(self, self._wakeups.put, None)
        _drivers.add(self)

    def submit(self, entry: Entry) -> None:
        """Queue a job or a barrier for the engine's thread, and return at once."""
        with defer_interrupts(), self._lock:
            self._add(entry)
            if self._driving is None:
                self._hand_over()

    def run(self, job: Job, ended: Callable[[], bool]) -> None:
        """Queue a job for a caller who will wait. If the engine is idle, run it on this thread until `ended()`."""
        here = threading.current_thread()
        self._refuse_reentry()
        try:
            with self._synced():
                self._awaited.add(job)
                self._add(job)
                self._driving = self._driving or here
            while self._driving is here and not ended():
                self._advance()
            with self._synced():
                if self._driving is here:
                    self._hand_over()
        except BaseException:
            with self._synced():
                self._scheduler.cancel(job, Cancelled("the call was interrupted"))
                if self._driving is here:
                    self._scheduler.interrupted()
                    self._hand_over()
            raise

    def change(self, barrier: Barrier, wait: Callable[[], object]) -> None:
        """Queue a barrier and call `wait`. An interrupt cancels it, or waits once more for its end if it has begun."""
        self._refuse_reentry()
        try:
            self.submit(barrier)
            wait()
        except BaseException:
            with self._synced():
                self._scheduler.cancel(barrier, Cancelled("the call was interrupted"))
                begun = self._scheduler.barrier is barrier
                if self._driving is not None and self._driving is self._thread:
                    self._wakeups.put(self)  # the interrupt may have come just before the thread was woken
            if begun:
                wait()
            raise

    def cancel(self, entry: Entry, reason: BaseException | None = None) -> bool:
        """Cancel a job or a barrier, and return whether that was in time."""
        with defer_interrupts(), self._lock:
            return self._scheduler.cancel(entry, reason or Cancelled("the call was cancelled"))

    def abandon(self, job: Job) -> None:
        """Cancel a job before its next step, without taking the lock."""
        self._abandoned.append(job)
        if self._driving is None:  # it has ended, as there would be a thread at work otherwise
            self._abandoned.clear()

    def adapters_in_use(self) -> set[Receipt]:
        with self._lock:
            return self._scheduler.adapters_in_use()

    def changing(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to change the executor, so that `status` measures it again."""
        return self._monitor.changing()

    def progress(self, job: Job) -> float:
        with self._synced():
            return self._scheduler.progress(job)

    def status(self) -> dict[str, Any]:
        self._check_open()
        status = self._monitor.status()
        with self._synced():
            return status | self._scheduler.describe()

    def close(self) -> None:
        """Close the executor. A blocking call that has begun may finish first, and all else is cancelled."""
        self._refuse_reentry()
        self.stop(lambda job: job in self._awaited and job.began is not None, None)
        self._end_thread()
        with defer_interrupts(), self._monitor.changing():
            self.executor.close()

    def stop(self, spared: Callable[[Job], bool], timeout: float | None) -> None:
        """Refuse new calls, cancel all but the `spared` jobs, and wait up to `timeout` for the work to end."""
        with self._lock:
            self._closed = True
            for entry in self._scheduler.entries():
                if isinstance(entry, Barrier) or not spared(entry):
                    self._scheduler.cancel(entry, Cancelled("the engine is closed"))
            self._lock.wait_for(lambda: self._driving is None, timeout)

    def _add(self, entry: Entry) -> None:
        self._check_open()
        self._settings[entry] = _ThreadSettings.current(self.executor.device)
        self._scheduler.add(entry)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the engine is closed")

    def _refuse_reentry(self) -> None:
        if self._driving is threading.current_thread():
            raise RuntimeError("this call would wait for the engine from inside the engine's own work; use submit")

    @contextlib.contextmanager
    def _synced(self) -> Iterator[None]:
        """Take the lock, and tell the scheduler of abandoned jobs and of the running task's progress."""
        with defer_interrupts(), self._lock:
            while self._abandoned:
                with contextlib.suppress(IndexError):
                    self.cancel(self._abandoned.popleft())
            if current := self._current:
                task, control = current
                task.progress = control.progress
            yield

    def _hand_over(self) -> None:
        """Give the work to the engine's thread, or to nobody if there is none. Call it with the lock."""
        if self._scheduler.idle and not self._scheduler.unneeded_adapters():
            self._driving = None
            self._abandoned.clear()
            self._lock.notify_all()
            return
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=_serve, args=(self._wakeups,), name="lorasync", daemon=True)
            self._thread.start()
        self._driving = self._thread
        self._wakeups.put(self)

    def _advance(self) -> None:
        if not self._run_due_barrier():
            with self._synced():
                task = self._scheduler.next_task()
            if task:
                self._run_task(task)

    def _run_due_barrier(self) -> bool:
        """Run the next barrier, and return whether one was due. Between steps, only one that overtakes can be."""
        with defer_interrupts():
            self._release_adapters()
            with self._synced():
                barrier = self._scheduler.next_barrier()
            if barrier:
                self._run_barrier(barrier)
        return barrier is not None

    def _run_barrier(self, barrier: Barrier) -> None:
        try:
            with self._as_caller_of(barrier):
                report = functools.partial(barrier.on_done, barrier.action())
        except BaseException as error:
            if self._is_interrupt(error):
                raise
            report = functools.partial(barrier.on_refused, _for_the_caller(error))
        with self._lock:
            self._scheduler.end_barrier()
            if self._scheduler.idle:  # before its caller hears, so that the next request runs on the caller's thread
                self._hand_over()
            report()
        del report  # an error refers to this frame

    def _between_steps(self) -> None:
        while self._run_due_barrier():
            pass

    def _release_adapters(self) -> None:
        with self._lock:
            unneeded = self._scheduler.unneeded_adapters()
        for receipt in unneeded:
            with defer_interrupts(), self._monitor.changing():
                self.executor.release(receipt)

    def _run_task(self, task: Task) -> None:
        control = Control({job.id for job in task.jobs}, task.dropped, self._between_steps)
        self._current = task, control
        try:
            with self._as_caller_of(task.jobs[0]), self._monitor.working():
                report = self._execute(task, control)
        except BaseException as error:
            if self._is_interrupt(error):
                raise
            with self._synced():
                self._scheduler.failed(task, _for_the_caller(error))
        else:
            with self._synced():
                report()
        finally:
            self._current = None
        self._release_adapters()

    def _execute(self, task: Task, control: Control) -> Callable[[], None]:
        """Run a task on the executor, and return a function that reports its result to the scheduler."""
        if isinstance(task, PrepareTask):
            plan, inputs = self.executor.prepare(task.share.job.call.request, task.share_to_prepare, control)
            return lambda: self._scheduler.prepared(task, plan, dict.fromkeys(plan.kinds, inputs))
        assert isinstance(task, BatchTask)
        results = self.executor.run(task.work, ChainMap(*task.inputs), control)
        return lambda: self._scheduler.finished(task, results)

    def _as_caller_of(self, entry: Entry) -> contextlib.AbstractContextManager[None]:
        return self._settings[entry].applied()

    def _is_interrupt(self, error: BaseException) -> bool:
        """Return whether an error is Ctrl-C, which belongs to the thread that got it. Any other goes to its call."""
        return not isinstance(error, Exception) and threading.current_thread() is not self._thread

    def _take_turn(self) -> None:
        if self._driving is not self._thread:  # it was woken once too often
            return
        try:
            self._advance()
        finally:
            with self._lock:
                if self._driving is self._thread:
                    self._hand_over()


def _for_the_caller(error: BaseException) -> BaseException:
    """Shorten an error and clear its frames, which would hold tensors for as long as anyone holds it."""
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, torch.OutOfMemoryError):  # even a cleared frame keeps its function's closure
        traceback_to_note(error)
    return shortened(error)


def _serve(wakeups: "queue.SimpleQueue[Driver | None]") -> None:
    while driver := wakeups.get():
        driver._take_turn()
        del driver


@atexit.register
def _stop_all() -> None:
    """Stop every driver at exit, as a thread that is inside torch when the interpreter ends aborts the process."""
    for driver in list(_drivers):
        driver.stop(lambda job: False, _EXIT_SECONDS)
