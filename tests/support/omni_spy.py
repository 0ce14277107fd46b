"""Our worker extension, noting beside the model how much media each rank holds after a request."""

from pathlib import Path

from rollout.omni.extension import Extension


class Spy(Extension):
    def execute_model(self, *args, **kwargs):
        return self._note(super().execute_model(*args, **kwargs))

    def execute_model_batch(self, *args, **kwargs):
        batch = super().execute_model_batch(*args, **kwargs)
        for one in batch.runner_outputs:
            self._note(one.result)
        return batch

    def _note(self, output):
        with Path(self.od_config.model, f"rank{self.rank}.log").open("a") as log:
            print(output.output.numel(), file=log)
        return output
