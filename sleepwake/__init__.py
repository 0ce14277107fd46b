"""Move a model's weights off the device and back, between phases or while it runs."""

from sleepwake.errors import SleepError
from sleepwake.sleeper import Sleeper

__all__ = ["SleepError", "Sleeper"]
