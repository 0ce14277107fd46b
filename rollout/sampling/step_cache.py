"""Estimating some predictions outside the window from the two before, instead of calling the denoiser.

Which ones depends on the schedule alone, so a sample's do not depend on its batch, and nothing is read from the device.
"""

from collections import deque
from collections.abc import Collection

from torch import Tensor

from rollout.sampling.spec import SamplingSpec

LONGEST_REACH = 1 / 8  # of the first timestep. The steps of a schedule of a few are longer, and are all computed


class StepCache:
    """For one trajectory, which takes `steps`."""

    def __init__(self, spec: SamplingSpec, steps: Collection[int]) -> None:
        self.estimated = estimated_steps(spec, steps)
        self._timesteps = spec.schedule.timesteps
        self._known: deque[tuple[float, Tensor]] = deque(maxlen=2)

    def note(self, step: int, prediction: Tensor) -> None:
        if self.estimated and step not in self.estimated:
            self._known.append((self._timesteps[step], prediction.float()))

    def estimate(self, step: int) -> Tensor:
        """On the straight line through the last two that were computed."""
        (earlier, first), (later, second) = self._known
        return second + (second - first) * ((self._timesteps[step] - later) / (later - earlier))


def estimated_steps(spec: SamplingSpec, steps: Collection[int]) -> set[int]:
    """Never two running, nor the last, nor one of a tail, nor from predictions that the window's noise has parted."""
    timesteps = spec.schedule.timesteps
    found: set[int] = set()
    computed: list[float] = []  # the timesteps, since the window
    for step in sorted(steps):
        if spec.in_window(step) or step in spec.tail or step == len(timesteps) - 1:
            computed = []
        elif len(computed) >= 2 and step - 1 not in found and _is_near(computed, timesteps[step], timesteps[0]):
            found.add(step)
        else:
            computed.append(timesteps[step])
    return found


def _is_near(computed: list[float], timestep: float, first: float) -> bool:
    earlier, later = computed[-2:]
    return earlier != later and abs(later - timestep) <= LONGEST_REACH * abs(first)
