"""Telling an error of one request's from one after which its device is of no more use to this process."""

import re

import torch

from lora.placement import is_full
from sleepwake.transfer import synchronize

# CUDA's sticky errors. Every later call in the process fails in the same way.
_STICKY = re.compile(
    r"CUDA.*(illegal (memory access|instruction)|device-side assert|unspecified launch failure|misaligned address"
    r"|uncorrectable (ECC|NVLink) error|launch timed out|hardware stack error)"
)


def usable_after(error: Exception, device: torch.device) -> bool:
    """A library may report a sticky error in words of its own, so the device is asked too."""
    if not isinstance(error, RuntimeError) or is_full(error):
        return True
    if _STICKY.search(str(error)[:2000]):
        return False
    try:
        synchronize([device])
    except RuntimeError as failure:
        return is_full(failure)
    return True
