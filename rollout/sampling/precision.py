"""The process-wide settings that change a forward pass's bits."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from rollout.sampling import switches
from weightsync.base_tensors import dtype_name


@dataclass(frozen=True)
class Precision:
    autocast: str | None
    tf32_matmul: bool
    tf32_convolution: bool
    cpu_matmul: str
    threads: int
    switches: Mapping[str, Any]  # those that it lacks are left as they are

    @classmethod
    def current(cls, autocast: torch.dtype | None = None) -> Self:
        return cls(
            None if autocast is None else dtype_name(autocast),
            torch.backends.cuda.matmul.fp32_precision == "tf32",
            torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
            torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
            torch.get_num_threads(),
            switches.read_switches(),
        )

    def install(self, *, threads: bool = True) -> None:
        """Set only what differs: torch has two interfaces to TF32, and objects when a program mixes them."""
        now = Precision.current()
        switches.write_switches(self.switches)
        if (self.tf32_matmul, self.cpu_matmul) != (now.tf32_matmul, now.cpu_matmul):
            allowed = "medium" if self.cpu_matmul == "bf16" else "high"
            torch.set_float32_matmul_precision(allowed if self.tf32_matmul else "highest")
            torch.backends.mkldnn.matmul.fp32_precision = self.cpu_matmul  # type: ignore[attr-defined]
        if self.tf32_convolution != now.tf32_convolution:
            torch.backends.cudnn.allow_tf32 = self.tf32_convolution
        if threads and self.threads != now.threads:
            torch.set_num_threads(self.threads)

    @contextlib.contextmanager
    def installed(self, device: torch.device) -> Iterator[None]:
        """Afterwards only the switches that were changed here go back, as torch sets some itself at first use."""
        before, cuda_matmul = Precision.current(), torch.backends.cuda.matmul.fp32_precision
        wanted = switches.repeatable_switches(self.switches)
        changed = {name: before.switches[name] for name, value in wanted.items() if value != before.switches[name]}
        try:
            replace(self, switches=wanted).install(threads=device.type == "cpu")
            # A caller's autocast keeps its casts of trained weights until it ends, however they have changed since.
            torch.clear_autocast_cache()
            yield
        finally:
            torch.clear_autocast_cache()
            replace(before, switches=changed).install()
            if torch.backends.cuda.matmul.fp32_precision != cuda_matmul:  # "none" is off too, but follows its parent
                torch.backends.cuda.matmul.fp32_precision = cuda_matmul

    @contextlib.contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """These settings, with the caller's autocast off. `autocasting` turns ours on for the denoiser alone."""
        with self.installed(device), torch.autocast(device.type, enabled=False):
            yield

    def autocasting(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        if self.autocast is None:
            return contextlib.nullcontext()
        # A cast that is cached would sum its weight's gradients, from both sides of guidance, in 16 bits.
        return torch.autocast(device.type, dtype=getattr(torch, self.autocast), cache_enabled=False)
