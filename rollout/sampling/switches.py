"""The process-wide switches that choose attention and reduction kernels. Their names here are stored in rollouts."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn, mkldnn


class Switch(NamedTuple):
    read_switches: Callable[[], Any]  # gives a JSON value
    write_switches: Callable[[Any], Any]


def _attribute(owner: Any, name: str) -> Switch:
    return Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _reduction(name: str) -> Switch:
    """Newer releases of torch keep a second flag here, which setting the first alone would reset."""

    def read() -> list[bool]:
        return [getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k", True)]

    return Switch(read_switches, lambda value: setattr(cuda.matmul, name, value[0] if value[1] else tuple(value)))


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
    """cuBLAS picks its algorithms by the room that it has."""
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
    return {name: switch.read() for name, switch in _SWITCHES.items()}


def of_attention() -> tuple[Any, ...]:
    """Those that `sdpa_kernel` sets, as a model may do in the middle of its forward pass."""
    kernels = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *kernels, cuda.math_sdp_enabled(), *torch._C._get_sdp_priority_order()


def repeatable_switches(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Without an attention back end from another library: a trainer may lack it, and it may have no backward pass."""
    return {name: value for name, value in recorded.items() if name != "diffusers_attention" or "native" in value}


def write_switches(wanted: Mapping[str, Any]) -> None:
    for name, switch in _SWITCHES.items():  # in this order, as a reduction without split-k needs cuBLASLt
        if name in wanted and switch.read() != wanted[name]:
            switch.write(wanted[name])
