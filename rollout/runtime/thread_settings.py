"""What torch keeps for each thread, carried from a caller to the thread that does its work."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from sleepwake.transfer import in_use


@dataclass(frozen=True)
class ThreadSettings:
    threads: int
    stream: torch.Stream | None = None  # of the engine's device, once that is in use

    @classmethod
    def current(cls, device: torch.device) -> Self:
        if not in_use(device):
            return cls(torch.get_num_threads())
        return cls(torch.get_num_threads(), torch.accelerator.current_stream(device))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if (threads := torch.get_num_threads()) != self.threads:
                torch.set_num_threads(self.threads)
                stack.callback(torch.set_num_threads, threads)
            if self.stream is not None:
                # A new thread's device is the first. Only this way back to it makes no CUDA context there.
                stack.enter_context(torch.accelerator.device_index(self.stream.device_index))
                stack.callback(torch.accelerator.set_stream, torch.accelerator.current_stream(self.stream.device))
                torch.accelerator.set_stream(self.stream)
            yield
