"""The process-wide settings that change a forward pass's bits. The names of the switches are stored in rollouts."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch.backends import cuda, cudnn, mkldnn

from weightsync.base import dtype_name


class Switch(NamedTuple):
    """The getter and setter of one process-wide setting."""

    read: Callable[[], Any]  # gives a JSON value
    write: Callable[[Any], Any]


def _attribute(owner: Any, name: str) -> Switch:
    return Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _reduction(name: str) -> Switch:
    """Return a reduced-precision switch. Newer torch has a second flag, which setting the first alone would reset."""

    def read() -> list[bool]:
        return [getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k", True)]

    return Switch(read, lambda value: setattr(cuda.matmul, name, value[0] if value[1] else tuple(value)))


def _diffusers_backend() -> str:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return _AttentionBackendRegistry._active_backend.value


def _set_diffusers_backend(name: str) -> None:
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    _AttentionBackendRegistry._active_backend = AttentionBackendName(name)


def _blas() -> str:
    return str(cuda.preferred_blas_library()).rpartition(".")[2].lower()


def _set_blas(name: str) -> None:
    if cuda.is_built():  # any other build refuses cuBLASLt, and has no use for it
        cuda.preferred_blas_library(name)


def _blas_workspace() -> str:
    """Return the variables that size cuBLAS's workspace, by which it picks its algorithms."""
    names = ("CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE")
    return " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)


_SWITCHES = {
    "sdpa_flash": Switch(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "sdpa_efficient": Switch(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "sdpa_cudnn": Switch(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "sdpa_math": Switch(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "sdpa_math_reduction": Switch(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
    "sdpa_priority": Switch(torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    "diffusers_attention": Switch(_diffusers_backend, _set_diffusers_backend),
    "blas": Switch(_blas, _set_blas),
    "blas_workspace": Switch(_blas_workspace, lambda _: None),  # it is fixed once a process has used CUDA
    "fp16_reduction": _reduction("allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": _reduction("allow_bf16_reduced_precision_reduction"),
    "fp16_accumulation": _attribute(cuda.matmul, "allow_fp16_accumulation"),
    "deterministic": Switch(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "cudnn": _attribute(cudnn, "enabled"),
    "cudnn_deterministic": _attribute(cudnn, "deterministic"),
    "cudnn_benchmark": _attribute(cudnn, "benchmark"),
    "mkldnn": _attribute(mkldnn, "enabled"),
    "mkldnn_deterministic": _attribute(mkldnn, "deterministic"),
    "mkldnn_convolution": _attribute(mkldnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
}


def read_switches() -> dict[str, Any]:
    """Return every switch's current value, by name."""
    return {name: switch.read() for name, switch in _SWITCHES.items()}


def attention_switches() -> tuple[Any, ...]:
    """Return the settings that `sdpa_kernel` changes, as a model may do in the middle of its forward pass."""
    kernels = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *kernels, cuda.math_sdp_enabled(), *torch._C._get_sdp_priority_order()


def repeatable_switches(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Drop an attention back end from another library: a trainer may lack it, and it may have no backward pass."""
    return {name: value for name, value in recorded.items() if name != "diffusers_attention" or "native" in value}


def write_switches(wanted: Mapping[str, Any]) -> None:
    """Set each switch in `wanted` whose value differs now."""
    for name, switch in _SWITCHES.items():  # in this order, as a reduction without split-k needs cuBLASLt
        if name in wanted and switch.read() != wanted[name]:
            switch.write(wanted[name])


@dataclass(frozen=True)
class Precision:
    """The numerical settings under which a sample was made, and under which it is replayed."""

    autocast: str | None
    tf32_matmul: bool
    tf32_convolution: bool
    cpu_matmul: str
    threads: int
    switches: Mapping[str, Any]  # those that it lacks are left as they are

    @classmethod
    def current(cls, autocast: torch.dtype | None = None) -> Self:
        """Return this process's settings, with `autocast` as the denoiser's autocast dtype."""
        return cls(
            None if autocast is None else dtype_name(autocast),
            torch.backends.cuda.matmul.fp32_precision == "tf32",
            torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
            torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
            torch.get_num_threads(),
            read_switches(),
        )

    def install(self, *, threads: bool = True) -> None:
        """Set the settings that differ, and no others: torch objects when a program mixes its two TF32 interfaces."""
        now = Precision.current()
        write_switches(self.switches)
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
        """Use these settings in a block. Only switches changed here go back, as torch sets some itself at first use."""
        before = Precision.current()
        cuda_matmul = torch.backends.cuda.matmul.fp32_precision
        wanted = repeatable_switches(self.switches)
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
        """Use these settings with the caller's autocast off. `autocasting` turns ours on for the denoiser alone."""
        with self.installed(device), torch.autocast(device.type, enabled=False):
            yield

    def autocasting(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Return the autocast context for a call of the denoiser."""
        if self.autocast is None:
            return contextlib.nullcontext()
        # A cast that is cached would sum its weight's gradients, from both sides of guidance, in 16 bits.
        return torch.autocast(device.type, dtype=getattr(torch, self.autocast), cache_enabled=False)
