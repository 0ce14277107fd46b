"""Real diffusers classes with random weights."""

import copy
import itertools
import string
from collections.abc import Iterator
from typing import Any

import diffusers
import peft
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
# name: (rank, targets), on the published model's own shapes
LAYOUTS = {
    "Qwen-Image": (24, [*ATTENTION, "img_mlp.net.0.proj", "img_mlp.net.2", "txt_mlp.net.0.proj", "txt_mlp.net.2"]),
    "SD3.5": (32, r".*\.attn\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)"),
}


def hollow(model: nn.Module, device: Any) -> nn.Module:
    """Full-size layers whose base weights take no memory. An update never reads them."""
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                nothing = torch.zeros((), dtype=torch.bfloat16, device=device).expand(weight.shape)
                module._parameters[name] = nn.Parameter(nothing, requires_grad=False)
    return model


def published(layout: str, device: Any, layers: int | None = None) -> nn.Module:
    with init_empty_weights():
        if layout == "Qwen-Image":
            model = diffusers.QwenImageTransformer2DModel(num_layers=layers or 60)
        else:
            sizes = {"num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 8}
            model = diffusers.SD3Transformer2DModel(num_layers=layers or 24, **sizes)
    return hollow(model, device)


def with_peft(model: nn.Module, rank: int, targets: Any, name: str = "default") -> Any:
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config, name, autocast_adapter_dtype=False).eval()


def sd3(device: torch.device, *, t5: bool = False, vae: Any = None) -> Any:
    """A pipeline whose time goes to the transformer's matrix products."""
    torch.manual_seed(0)
    heads, layers, size = (24, 24, 64) if device.type == "cuda" else (8, 4, 16)
    width = 64 * heads
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=size, num_layers=layers, num_attention_heads=heads, caption_projection_dim=width,
        joint_attention_dim=256, pooled_projection_dim=256, pos_embed_max_size=size,
    )  # fmt: skip
    vae = vae or diffusers.AutoencoderKL(
        block_out_channels=(32,), latent_channels=16, shift_factor=0.0, mid_block_add_attention=False
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    third = _t5(transformers.T5Config, transformers.T5EncoderModel, 256) if t5 else (None, None)
    return _ready(diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *_clip(), *_clip(), *third), device)


def wan(device: torch.device) -> Any:
    """On a GPU, the transformer of Wan 2.1 1.3B. Its prompts are padded to 512 tokens, whatever its size."""
    torch.manual_seed(0)
    heads, layers = (12, 30) if device.type == "cuda" else (2, 4)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=heads, num_layers=layers, ffn_dim=heads * 8960 // 12, text_dim=heads * 4096 // 12
    )
    encoder, tokenizer = _t5(transformers.UMT5Config, transformers.UMT5EncoderModel, transformer.config.text_dim)
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return _ready(diffusers.WanPipeline(tokenizer, encoder, vae, scheduler, transformer), device)


def _ready(pipeline: Any, device: torch.device) -> Any:
    for module in pipeline.components.values():
        if isinstance(module, nn.Module):
            nn.Module.to(
                module.eval().requires_grad_(False), device, torch.bfloat16 if device.type == "cuda" else torch.float32
            )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _t5(config: Any, model: Any, width: int) -> tuple[Any, Any]:
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    encoder = model(config(vocab_size=len(pieces), d_model=width, d_kv=8, d_ff=64, num_layers=1, num_heads=1))
    return encoder, transformers.T5Tokenizer(vocab=pieces, extra_ids=0)


def _clip() -> tuple[Any, Any]:
    letters = string.ascii_lowercase
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=128,
        projection_dim=128,
        intermediate_size=512,
        bos_token_id=0,
        eos_token_id=1,
    )
    tokenizer = transformers.CLIPTokenizer(
        vocab={word: at for at, word in enumerate(words)}, merges=[], model_max_length=16
    )
    return transformers.CLIPTextModelWithProjection(config), tokenizer


def prompts() -> Iterator[str]:
    """Each is new, so that none is found in a cache."""
    return map("".join, itertools.product("abcdefgh", repeat=4))


def adapted_copy(model: nn.Module) -> Any:
    return with_peft(copy.deepcopy(model), 32, ATTENTION)
