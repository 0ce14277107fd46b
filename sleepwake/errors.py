"""The package's error."""


class SleepError(RuntimeError):
    """Going on would lose or corrupt weights. The model is as it was before the call."""
