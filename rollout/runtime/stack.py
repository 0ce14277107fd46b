"""The adapters that some work is to run under."""

import dataclasses

from rollout.policy import Applied
from rollout.scales import Scales
from weightsync import Receipt


@dataclasses.dataclass(frozen=True)
class Stack:
    """Pushed adapters, each at one version and with its scale, in the order in which they are added."""

    entries: tuple[tuple[Receipt, float], ...] = ()
    restated: Scales = dataclasses.field(default_factory=Scales)  # what was said of the pipeline's own PEFT adapters

    @property
    def receipts(self) -> list[Receipt]:
        return [receipt for receipt, _ in self.entries]

    @property
    def last(self) -> Receipt | None:
        return self.entries[-1][0] if self.entries else None

    def applied(self) -> tuple[Applied, ...]:
        return tuple(Applied(one.name, one.version, one.digest, scale) for one, scale in self.entries)
