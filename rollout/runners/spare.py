"""Memory that is taken only for speed, and is done without if the device runs out."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from lora.placement import is_full

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class MemoryBudget:
    def __init__(self, device: torch.device) -> None:
        self.allowed = True
        self.device = device

    def share(self, fraction: float) -> Callable[[int], bool]:
        """Says whether so many bytes are within that fraction of what is free when it is first asked."""
        free = functools.cache(self._free)
        return lambda nbytes: self.allowed and nbytes <= fraction * free()

    def or_without(self, work: Callable[[], Result], release: Callable[[], None]) -> Result:
        """If `work` fills the device it is done again with no spare memory. If that helps, it stays so."""
        try:
            return work()
        except RuntimeError as error:
            if not (self.allowed and is_full(error)):
                raise
        self.allowed = False
        try:
            release()
            result = work()
        except BaseException:
            self.allowed = True
            raise
        logger.warning("%s ran out of memory, so the engine no longer spends any on speed", self.device)
        return result

    def _free(self) -> int:
        if self.device.type == "cpu":
            return psutil.virtual_memory().available
        cached = torch.accelerator.memory_reserved(self.device) - torch.accelerator.memory_allocated(self.device)
        return torch.accelerator.get_memory_info(self.device)[0] + cached
