"""What Ray tests run in other processes."""

import os
import time
from pathlib import Path

import weightsync
from tests.support import tiny


class Publisher:
    def publish(self, adapter, version):
        return weightsync.publish(adapter, version=version), os.getpid()


def controlled(folder):
    """The tiny DDPM, steered by files. The first to be built takes the file "odd", and lacks a layer.

    Its denoiser adds each call's rows to "calls", and then waits while there is a "hold", or a "hold-PID" of its own.
    """
    folder, pipeline = Path(folder), tiny.make("ddpm")
    try:
        (folder / "odd").unlink()
        del pipeline.unet.mid_block.attentions[0].to_q
    except FileNotFoundError:
        pass

    def pause(_, inputs):
        with (folder / "calls").open("a") as calls:
            print(len(inputs[0]), file=calls)
        while (folder / "hold").exists() or (folder / f"hold-{os.getpid()}").exists():
            (folder / f"waiting-{os.getpid()}").touch()
            time.sleep(0.02)

    pipeline.unet.register_forward_pre_hook(pause)
    return pipeline


def on_sim():
    from tests.support import simdevice  # noqa: F401

    return tiny.make("ddpm")


def set_capacity(_, nbytes):
    from tests.support import simdevice

    simdevice.set_capacity(nbytes)
