"""vLLM-Omni's real classes on a CPU, outside its engine."""

import contextlib
import importlib
import os
import socket

import torch

from tests.support.cluster import require_loopback


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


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


def ready(model):
    from vllm.model_executor.layers.linear import LinearBase

    for layer in model.modules():
        if isinstance(layer, LinearBase):
            layer.quant_method.process_weights_after_loading(layer)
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


def _rank_main(rank, ranks, port, module, names):
    torch.set_num_threads(1)
    with joined(rank, ranks, port) as config, torch.no_grad():
        for name in names:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(rank, ranks, config)


def on_ranks(ranks, *checks):
    """Run each `check(rank, ranks, config)` on real gloo ranks. Starting them is slow, so they share the processes."""
    require_loopback()
    arguments = ranks, free_port(), checks[0].__module__, [check.__name__ for check in checks]
    torch.multiprocessing.spawn(_rank_main, arguments, nprocs=ranks)
