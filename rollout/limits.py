"""Bounds far above real use, so that a slip of the finger is refused at once rather than by the machine's memory."""

import numbers

from lora.errors import briefly
from rollout.request import Request

SAMPLES = 1 << 18  # in one call
STEPS = 10_000
TOKENS = 1 << 14  # max_sequence_length
QUEUE = 1 << 15  # requests that have not begun
SAMPLE_BYTES = 8 << 30  # one sample's pixels, or one of its latents
CALL_BYTES = 1 << 40  # the pixels, or the latents, that one call returns


@briefly()
def check_request(request: Request, samples: int) -> None:
    """As far as that can be told without the model."""
    if samples > SAMPLES:
        raise ValueError(
            f"one call can have at most {SAMPLES:,} samples, and this has {samples:,}; fetch it in parts with samples="
        )
    if request.steps > STEPS:
        raise ValueError(f"a request can have at most {STEPS:,} steps, not {request.steps:,}")
    if (tokens := _count(request, "max_sequence_length")) > TOKENS:
        raise ValueError(f"max_sequence_length can be at most {TOKENS:,}, not {tokens:,}")
    check_bytes("pixels", 3 * _count(request, "num_frames") * (request.height or 1) * (request.width or 1), samples)


@briefly()
def check_bytes(what: str, each: int, count: int) -> None:
    if each > SAMPLE_BYTES:
        raise ValueError(
            f"one sample's {what} would take {each >> 30:,} GiB, and the limit is {SAMPLE_BYTES >> 30}; "
            "check its height, width and frames"
        )
    if each * count > CALL_BYTES:
        raise ValueError(
            f"this call's {what} would take {each * count >> 30:,} GiB, and the limit is {CALL_BYTES >> 30:,}; "
            "ask for fewer samples at a time, or a shorter window"
        )


def _count(request: Request, name: str) -> int:
    """What is not a whole number is for the model's family to refuse."""
    value = (request.inputs or {}).get(name)
    return int(value) if isinstance(value, numbers.Integral) else 1
