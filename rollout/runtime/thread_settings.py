"""What torch keeps for each thread, carried from a caller to the thread that does its work."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class ThreadSettings:
    threads: int
    device_index: int | None = None
    stream: torch.Stream | None = None  # of the engine's device

    @classmethod
    def current(cls, device: torch.device) -> Self:
        if device.type == "cpu":
            return cls(torch.get_num_threads())
        accelerator = torch.accelerator
        return cls(torch.get_num_threads(), accelerator.current_device_index(), accelerator.current_stream(device))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = self.current(self.stream.device if self.stream is not None else torch.device("cpu"))
        self._replace(before)
        try:
            yield
        finally:
            before._replace(self)

    def _replace(self, other: Self) -> None:
        if self.threads != other.threads:
            torch.set_num_threads(self.threads)
        if self.stream is not None and (self.stream, self.device_index) != (other.stream, other.device_index):
            torch.accelerator.set_stream(self.stream)  # which also makes its device the current one
            torch.accelerator.set_device_index(self.device_index)
