"""An engine whose denoiser a test can watch, and stop in mid-step."""

import threading

import rollout
import weightsync
from tests.support import engines, tiny


class Watched:
    """`calls` has the rows of each call of the denoiser. The one numbered `pause_at`, from 1, waits for `resume`."""

    def __init__(self, name="ddpm", pipeline=None, **options):
        self.calls, self.pause_at, self.on_call = [], None, lambda latents: None
        self._paused, self._resumed = threading.Event(), threading.Event()
        pipeline = pipeline or tiny.make(name)
        denoiser = pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer
        denoiser.register_forward_pre_hook(self._called, with_kwargs=True)
        self.engine = rollout.Engine(pipeline, **{"device": "cpu"} | options)
        self.engine.update_lora(weightsync.pack(engines.adapter(name), version=0))

    def pause_in(self, calls, start):
        """What `start()` returns, once the denoiser has been called that many more times."""
        self._paused.clear()
        self._resumed.clear()
        self.pause_at = len(self.calls) + calls
        started = start()
        assert self._paused.wait(60)
        return started

    def resume(self):
        self._resumed.set()

    def _called(self, module, args, kwargs):
        latents = args[0] if args else kwargs["hidden_states"]
        self.calls.append(len(latents))
        self.on_call(latents)
        if len(self.calls) == self.pause_at:
            self._paused.set()
            assert self._resumed.wait(60)
