"""The package's errors."""


class SleepError(RuntimeError):
    """Raised when moving the weights would lose or corrupt them. The model is left as it was before the call.

    The usual causes are a frozen weight that has changed, a full disk, and a damaged file from sleep level 2.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(_clipped(arg) if isinstance(arg, str) else arg for arg in args))


class WeightChanged(SleepError):
    """A frozen weight has been written to since it was copied to the host."""


def _clipped(message: str) -> str:
    """Return the message, without its middle if it is too long to read. This package imports nothing from `lora`."""
    return message if len(message) < 1900 else f"{message[:1200]} ... {message[-500:]}"
