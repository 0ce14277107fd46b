"""Classes that tests name in vLLM-Omni's options, and that its processes import."""

import time
from pathlib import Path

from vllm_omni.diffusion.diffusion_engine import DiffusionEngine

from rollout.omni.extension import Extension


class NoWarmUp(DiffusionEngine):
    def run_startup_warmup(self):
        """Its picture is too large for tiny models."""


class Spy(Extension):
    """It notes beside the model each rank's steps, and how much media the rank holds after a request."""

    def lorasync_start(self, options):
        self.model_runner.pipeline.transformer.register_forward_hook(self._step)
        return super().lorasync_start(options)

    def _step(self, *_):
        """It waits for as long as there is a file "hold"."""
        folder = Path(self.od_config.model)
        with (folder / f"steps{self.rank}").open("a") as steps:
            steps.write(".")
        while (folder / "hold").exists():
            time.sleep(0.02)

    def execute_model(self, *args, **kwargs):
        return self._note(super().execute_model(*args, **kwargs))

    def execute_model_batch(self, *args, **kwargs):
        batch = super().execute_model_batch(*args, **kwargs)
        for one in batch.runner_outputs:
            self._note(one.result)
        return batch

    def _note(self, output):
        if not output.error:
            with Path(self.od_config.model, f"rank{self.rank}.log").open("a") as log:
                print(output.output.numel(), file=log)
        return output
