"""The package's errors."""


class SleepError(RuntimeError):
    """An error raised where going on would lose or corrupt weights. The model is as it was before the call."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(_clipped(arg) if isinstance(arg, str) else arg for arg in args))


class WeightChanged(SleepError):
    """A frozen weight has been written to since it was copied to the host."""


def _clipped(message: str) -> str:
    """Return the message, without its middle if it is too long to read. This package imports nothing from `lora`."""
    return message if len(message) < 1900 else f"{message[:1200]} ... {message[-500:]}"
