"""A Qwen-Image pipeline with random weights and no text encoder, as large as the device allows."""

from typing import Any, NamedTuple

import torch

from rollout.request import Request


class Size(NamedTuple):
    heads: int  # of 128 features each; the published model has 24
    layers: int
    side: int  # in pixels, 16 to a token
    text: int  # tokens

    @property
    def width(self) -> int:
        return 128 * self.heads

    @property
    def parameters(self) -> int:
        return 36 * self.width**2 * self.layers


_GPU_SIZES = (Size(24, 8, 512, 128), Size(24, 3, 512, 128), Size(12, 3, 512, 128), Size(4, 3, 256, 64))
_CPU_SIZE = Size(2, 3, 64, 8)


def size_for(device: torch.device, dtype: torch.dtype) -> Size:
    """The weights take at most a third of a GPU's free memory. Elsewhere bf16 can be very slow."""
    if device.type not in ("cuda", "xpu"):
        return _CPU_SIZE
    free, _ = torch.accelerator.get_memory_info(device)
    return next((size for size in _GPU_SIZES if 3 * size.parameters * dtype.itemsize <= free), _GPU_SIZES[-1])


def pipeline_of(size: Size, dtype: torch.dtype) -> Any:
    import diffusers

    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # or the host would need room for it in float32
    try:
        transformer = diffusers.QwenImageTransformer2DModel(
            num_layers=size.layers, num_attention_heads=size.heads, joint_attention_dim=size.width
        )
    finally:
        torch.set_default_dtype(default)
    vae = diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.QwenImagePipeline(scheduler, vae, None, None, transformer)


def request_of(size: Size, unequal: bool, **fields: Any) -> Request:
    """Two prompts, as embeddings."""
    embeds = torch.randn(2, size.text, size.width, generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([[size.text], [size.text // 2 if unequal else size.text]])
    inputs = {"prompt_embeds": embeds, "prompt_embeds_mask": torch.arange(size.text) < lengths}
    fields = {"height": size.side, "width": size.side, **fields, "inputs": inputs | fields["inputs"]}
    return Request(**fields)
