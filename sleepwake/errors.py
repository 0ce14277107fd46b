"""The package's error."""


class SleepError(RuntimeError):
    """Going on would lose or corrupt weights. The model is as it was before the call."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(clipped(one) if isinstance(one, str) else one for one in args))


class WeightChanged(SleepError):
    """A frozen weight has been written to since it was copied to the host."""


def clipped(message: str) -> str:
    """The message, without its middle if it is too long to read. This package imports nothing from `lora`."""
    return message if len(message) < 1900 else f"{message[:1200]} ... {message[-500:]}"
