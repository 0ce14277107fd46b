"""Bounds far above real use, so that a slip of the finger is refused at once rather than by the machine's memory."""

import numbers
from collections.abc import Sized
from typing import TYPE_CHECKING

from lora.errors import quoted

if TYPE_CHECKING:
    from rollout.request import Request

SAMPLES = 1 << 18  # in one call
PROMPTS = 1 << 22  # in one request
STEPS = 10_000
SEED_BITS = 1024
TOKENS = 1 << 14  # max_sequence_length
QUEUE = 1 << 15  # requests that have not begun
SAMPLE_BYTES = 8 << 30  # one sample's pixels, or one of its latents
CALL_BYTES = 1 << 40  # the pixels, or the latents and any predictions, that one call returns


def length(values: Sized) -> int:
    """Return the length of a collection, or of a range that is too long for `len`."""
    return (values[-1] - values[0]) // values.step + 1 if isinstance(values, range) and values else len(values)


def check_samples(count: int) -> None:
    if count > SAMPLES:
        raise ValueError(
            f"one call can have at most {SAMPLES:,} samples, and this has {quoted(count)}; "
            "fetch it in parts with samples="
        )


def check_prompts(count: int) -> None:
    if count > PROMPTS:
        raise ValueError(f"a request can have at most {PROMPTS:,} prompts; make several")


def check_steps(steps: int) -> None:
    if steps > STEPS:
        raise ValueError(f"a request can have at most {STEPS:,} steps, not {quoted(steps)}")


def check_seed(seed: int) -> None:
    if seed.bit_length() > SEED_BITS:
        raise ValueError(f"a seed can have at most {SEED_BITS:,} bits, not {seed.bit_length():,}")


def check_request(request: "Request", samples: int) -> None:
    """Refuse a request that is too large, as far as that can be told without the model."""
    check_samples(samples)
    tokens = _count(request, "max_sequence_length")
    if tokens > TOKENS:
        raise ValueError(f"max_sequence_length can be at most {TOKENS:,}, not {tokens:,}")
    height = request.height or _count(request, "height")
    width = request.width or _count(request, "width")
    check_bytes("pixels", 3 * _count(request, "num_frames") * height * width, samples)


def check_bytes(what: str, each: int, count: int) -> None:
    """Refuse `count` tensors of `each` bytes, if one or all of them would be too large. `what` names them."""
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


def _count(request: "Request", name: str) -> int:
    """Return an input that is a whole number, or else 1. Any other value is for the model's family to refuse."""
    value = (request.inputs or {}).get(name)
    return int(value) if isinstance(value, numbers.Integral) else 1
