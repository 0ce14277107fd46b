"""vLLM-Omni's real classes on a CPU, outside its engine."""

import contextlib
import importlib
import os
import socket
import types
from unittest import mock

import pytest
import torch
from torch.nn import functional

from rollout.omni.rpc import LocalRanks
from tests.support.cluster import require_loopback


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def in_this_process():
    """Within this, engines do without their own process, which would import vLLM again at every start."""
    from vllm_omni.entrypoints.omni import Omni

    return mock.patch("rollout.omni.executor.OmniProcess", side_effect=lambda options, *_: LocalRanks(Omni(**options)))


@contextlib.contextmanager
def failing_denoiser():
    """The request inside must reach the denoiser of an engine in this process, which fails, and raise that failure."""
    from vllm_omni.diffusion.distributed.cfg_parallel import CFGParallelMixin

    with (
        mock.patch.object(CFGParallelMixin, "predict_noise", side_effect=RuntimeError("planted")) as denoiser,
        # Which of its two reports comes first is a race: with no card, it takes any failure for a fatal one.
        pytest.raises(Exception, match=r"planted|See stack trace"),
    ):
        yield
    assert denoiser.called


@contextlib.contextmanager
def joined(rank, ranks, port, **options):
    from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
    from vllm_omni.diffusion.distributed import parallel_state
    from vllm_omni.diffusion.forward_context import set_forward_context

    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks)
    )
    ours = OmniDiffusionConfig(
        dtype=torch.float32, parallel_config=DiffusionParallelConfig(tensor_parallel_size=ranks), **options
    )
    theirs = VllmConfig(
        compilation_config=CompilationConfig(custom_ops=["none"]), device_config=DeviceConfig(device="cpu")
    )
    theirs.parallel_config.tensor_parallel_size = ranks
    with set_forward_context(vllm_config=theirs, omni_diffusion_config=ours), set_current_vllm_config(theirs):
        parallel_state.init_distributed_environment(world_size=ranks, rank=rank, backend="gloo")
        parallel_state.initialize_model_parallel(tensor_parallel_size=ranks)
        yield ours


@contextlib.contextmanager
def parallel(**options):
    """vLLM's parallel options for the layers made inside, which may reuse the names of earlier ones."""
    from vllm.config import get_current_vllm_config
    from vllm.distributed import parallel_state

    config = get_current_vllm_config()
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    with (
        mock.patch.multiple(config.parallel_config, **{"enable_expert_parallel": False, **options}),
        # vLLM-Omni makes this group, here of one rank, only in a process that starts with expert parallelism.
        mock.patch.object(parallel_state, "_PCP", parallel_state.get_dp_group()),
    ):
        yield


@contextlib.contextmanager
def forward_pass():
    """The context in which vLLM's expert layers find themselves by name. Its activations would compile themselves."""
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, get_current_vllm_config()), torch.compiler.set_stance("force_eager"):
        yield


def top_experts(router_logits, count):
    weights, chosen = router_logits.softmax(dim=-1).topk(count)
    return weights / weights.sum(dim=-1, keepdim=True), chosen


def dense_experts(x, w1, w2, weights, chosen):
    inner = torch.einsum("th,tkih->tki", x, w1[chosen.long()])
    if w1.shape[1] == w2.shape[2]:
        inner = functional.relu(inner) ** 2
    else:
        gate, up = inner.chunk(2, dim=-1)
        inner = functional.silu(gate) * up
    return torch.einsum("tki,tkhi,tk->th", inner, w2[chosen.long()], weights)


def _expert_kernel(hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
    places = topk_ids if expert_map is None else expert_map[topk_ids]
    return dense_experts(hidden_states, w1, w2, topk_weights * (places >= 0), places.clamp(min=0))


def _without_compiled_kernels(layer):
    """This build has none for CPUs, so PyTorch chooses the experts, and stands in for the Triton kernel."""
    method = layer.routed_experts.quant_method
    method.unquantized_backend = type(method.unquantized_backend).TRITON
    method.moe_kernel = types.SimpleNamespace(
        apply=mock.Mock(wraps=_expert_kernel),
        is_monolithic=False,
        can_overlap_shared_experts=False,
        output_is_reduced=lambda: False,
        fused_experts=types.SimpleNamespace(consumes_expert_mask=False),
        prepare_finalize=types.SimpleNamespace(topk_indices_dtype=lambda: None),
    )
    layer.router.select_experts = lambda router_logits, **_: top_experts(router_logits, layer.routed_experts.top_k)


def ready(model):
    from vllm.model_executor.layers.linear import LinearBase

    for layer in model.modules():
        if isinstance(layer, LinearBase):
            layer.quant_method.process_weights_after_loading(layer)
        elif "routed_experts" in layer._modules:
            _without_compiled_kernels(layer)
    return model.eval().requires_grad_(False)


def qwen_like(model, config):
    """vLLM-Omni's Qwen-Image transformer, with the sizes and weights of diffusers' `model`."""
    from vllm_omni.diffusion.models.qwen_image.qwen_image_transformer import QwenImageTransformer2DModel

    names = (
        "in_channels",
        "out_channels",
        "num_layers",
        "attention_head_dim",
        "num_attention_heads",
        "joint_attention_dim",
        "axes_dims_rope",
    )
    theirs = QwenImageTransformer2DModel(config, **{name: model.config[name] for name in names})
    theirs.load_weights(model.state_dict().items())
    return ready(theirs)


def _rank_main(rank, ranks, port, checks):
    torch.set_num_threads(1)
    with joined(rank, ranks, port) as config, torch.no_grad():
        for module, name in checks:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(rank, ranks, config)


def on_ranks(ranks, *checks):
    """Run each `check(rank, ranks, config)` on real gloo ranks. Starting them is slow, so they share the processes."""
    require_loopback()
    arguments = ranks, free_port(), [(check.__module__, check.__name__) for check in checks]
    torch.multiprocessing.spawn(_rank_main, arguments, nprocs=ranks)
