"""What Ray tests run in other processes."""

import asyncio
import os
import signal
import sys
import threading
import time
from pathlib import Path

import rollout
import sleepwake
import weightsync
from rollout.backends.worker import Worker
from tests.support import tiny


class Publisher:
    def publish(self, adapter, version):
        return weightsync.publish(adapter, version=version), os.getpid()


class Visitor:
    def version(self, name):
        self.group = rollout.connect(name)
        return self.group.status()["adapters"]["policy"]["version"]


class Fussy(ValueError):
    """Like many libraries' errors, it cannot be pickled, nor made again from its `args`."""

    def __init__(self, what, *, code):
        super().__init__(f"{what} failed with code {code}")
        self.code, self.lock = code, threading.Lock()


ERRORS = {
    "cancelled": lambda: asyncio.CancelledError("by a client inside the model"),
    "fussy": lambda: Fussy("the kernel", code=7),
    "full": lambda: sleepwake.SleepError("No space left on device"),
    "sticky": lambda: RuntimeError("CUDA error: an illegal memory access was encountered"),
}


def controlled(folder):
    """The tiny DDPM in a replica that files steer. Its denoiser adds each call's rows to "calls".

    A file is named for an order, then for a place unless that is the denoiser, and then for a process unless it is for
    all: "hold", "die-wake", "full-sleep-1234". The places are "stage", "sleep" and "wake". The orders are to "hold"
    while the file is there; to "die"; and once only, to raise one of `ERRORS` or to "spin" for the file's seconds.
    """
    folder, pipeline = Path(folder), tiny.make("ddpm")

    def obey(*place):
        def ordered(order):
            paths = (folder / "-".join([order, *place, *whom]) for whom in ([], [str(os.getpid())]))
            return next((path for path in paths if path.exists()), None)

        if ordered("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if path := ordered("spin"):
            seconds = float(path.read_text())
            path.unlink()
            _spin(seconds)
        for order, make in ERRORS.items():
            if path := ordered(order):
                path.unlink()
                raise make()
        while ordered("hold"):
            (folder / f"waiting-{os.getpid()}").touch()
            time.sleep(0.02)

    def denoising(_, inputs):
        with (folder / "calls").open("a") as calls:
            print(len(inputs[0]), file=calls)
        obey()

    def steer(owner, place):
        real = getattr(owner, place)
        setattr(owner, place, lambda *arguments, **options: obey(place) or real(*arguments, **options))

    steer(Worker, "stage")
    steer(sleepwake.Sleeper, "sleep")
    steer(sleepwake.Sleeper, "wake")
    pipeline.unet.register_forward_pre_hook(denoising)
    return pipeline


def _spin(seconds):
    """As one long call into a library that lets no other thread run."""
    interval, end = sys.getswitchinterval(), time.monotonic() + seconds
    sys.setswitchinterval(2 * seconds)
    while time.monotonic() < end:
        pass
    sys.setswitchinterval(interval)


def on_sim():
    from tests.support import simdevice  # noqa: F401

    return tiny.make("ddpm")


def set_capacity(_, nbytes):
    from tests.support import simdevice

    simdevice.set_capacity(nbytes)
