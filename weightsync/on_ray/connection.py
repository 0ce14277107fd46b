"""Joining a Ray cluster, or starting a private one, and lending objects to its other processes."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from weightsync.environment import launcher_variables
from weightsync.on_ray import private_ray

# The second is Ray's switch for binding to loopback alone, on every system.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOANS_BETWEEN_SWEEPS = 8


def imported_ray() -> ModuleType:
    """Return the `ray` module, which may not be connected, and leave the program's environment as it was."""
    with _keeping("RAY_CLIENT_MODE"):
        import ray
    return ray


def connected_ray() -> ModuleType:
    """Return the `ray` module, connected: as the program has already, to RAY_ADDRESS, or to a new Ray on loopback."""
    ray = imported_ray()
    if ray.is_initialized():
        return ray
    if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
        _join_private_ray()
    else:
        join_ray(os.environ["RAY_ADDRESS"])
    return ray


def join_ray(address: str, **options: Any) -> None:
    """Call `ray.init` for a running cluster, and keep the program's environment and its own handler of SIGTERM."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        with private_ray.keeping_loopback(), _keeping("PYTHONBREAKPOINT"):
            ray.init(address=address, **{"logging_level": logging.WARNING, **options})
    finally:
        if handler not in (signal.SIG_DFL, None) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _keeping(variable: str) -> Iterator[None]:
    """Restore the environment variable after the block."""
    before = os.environ.get(variable)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(variable, None)
        elif os.environ.get(variable) != before:
            os.environ[variable] = before


def _join_private_ray() -> None:
    left_out = launcher_variables()
    environment = {name: value for name, value in os.environ.items() if name not in left_out} | _PRIVATE
    command = [sys.executable, "-P", private_ray.__file__]
    # In a session of its own, so that a signal to the caller's process group does not end it under the other ranks.
    host = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    threading.Thread(target=host.wait, name="lorasync-private-ray", daemon=True).start()
    assert host.stdin is not None
    assert host.stdout is not None
    with host.stdin, host.stdout:
        for line in host.stdout:
            if line.startswith(private_ray.READY):
                return join_ray(line.removeprefix(private_ray.READY).strip())
    raise RuntimeError("a private Ray could not start; its own error is above, on standard error")


class _Loans:
    """The ids of the objects that this process has lent, kept so that their entries in Ray can be freed.

    Ray keeps an owner's entry for an object, and a small object's bytes, for ever if a borrower is last to let go. It
    drops them when the owner is last. So once Ray counts no ref to an object, this makes one more and drops it.
    """

    def __init__(self) -> None:
        self._ids: list[bytes] = []  # in hex, as Ray counts them
        self._sweep_at = _LOANS_BETWEEN_SWEEPS
        self._lock = threading.Lock()

    def add(self, ref: Any) -> None:
        with self._lock:
            self._ids.append(ref.hex().encode())
            if len(self._ids) >= self._sweep_at:
                self._sweep()

    def _sweep(self) -> None:
        import ray
        from ray._private.worker import global_worker

        counted = global_worker.core_worker.get_all_reference_counts()
        for ended in set(self._ids).difference(counted):
            ray.ObjectRef(bytes.fromhex(ended.decode()))
        self._ids = [object_id for object_id in self._ids if object_id in counted]
        self._sweep_at = len(self._ids) + max(len(counted), _LOANS_BETWEEN_SWEEPS)  # a constant cost for each loan


_loans = _Loans()


def lent(ref: Any) -> Any:
    """Return a ref that this process owns and will pass on, and free its entry after the last holder has dropped it."""
    from ray._private.worker import global_worker

    if global_worker.connected:  # a process that has joined through ray:// owns nothing
        _loans.add(ref)
    return ref
