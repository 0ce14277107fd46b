"""Checksums of bytes, worked out on whichever device holds them, and equal on all.

A write through `.data`, NumPy or a fused kernel leaves no trace but its bytes. To download those would cost as much as
`.to("cpu")`, so the device sums them, and only the sums travel.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import xxhash

_WORD = 8
_LEAST_SUMMED = 512  # bytes


def checksums(stretches: Sequence[torch.Tensor]) -> list[int]:
    """One for each row of bytes, with one download from each device."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for number, stretch in enumerate(stretches):
        by_device[stretch.device].append(number)
    found: dict[int, int] = {}
    for numbers in by_device.values():
        together = [stretches[number] for number in numbers]
        try:
            values = _on_one_device(together)
        except torch.OutOfMemoryError:  # sleep is how a full device is emptied, so it must need no room there
            values = [_on_one_device([stretch.cpu()])[0] for stretch in together]
        found.update(zip(numbers, values, strict=True))
    return [found[number] for number in range(len(stretches))]


def _on_one_device(stretches: Sequence[torch.Tensor]) -> list[int]:
    sums = [_sums(stretch) for stretch in stretches]
    downloaded = torch.cat([part for parts in sums for part in parts]).cpu()
    lengths = [sum(map(len, parts)) for parts in sums]
    return [xxhash.xxh3_64_intdigest(one.numpy().data) for one in downloaded.split(lengths)]


def _sums(stretch: torch.Tensor) -> list[torch.Tensor]:
    """The sums of the rows and of the columns of a square of 64-bit words, and the bytes left over.

    Sums of integers are exact in any order. With both kinds, values that only change places show too.
    """
    if len(stretch) < _LEAST_SUMMED:
        return [stretch]
    words = len(stretch) // _WORD
    width = math.isqrt(words) | 1  # odd, so that it is out of step with the weight's own rows
    end = words // width * width * _WORD
    body = stretch[:end]
    if body.data_ptr() % _WORD or body.storage_offset() % _WORD:
        body = body.clone()
    square = body.view(torch.int64).view(-1, width)
    return [square.sum(0).view(torch.uint8), square.sum(1).view(torch.uint8), stretch[end:]]
