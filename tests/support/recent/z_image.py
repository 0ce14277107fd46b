"""Z-Image. With this template "a cat" fits in one block of 32 tokens, and "two dogs on a beach" takes two."""

import diffusers as d
import torch
import transformers as t

from tests.support import tiny
from tests.support.recent import Model

_TEMPLATE = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"


def z_image(shift=3.0, dynamic=False, **options):
    """`shift` is 3 in Turbo."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = {word: at for at, word in enumerate([*special, *tiny.BYTES])}
    tokenizer = t.Qwen2Tokenizer(vocab=vocab, merges=[], additional_special_tokens=special[1:], chat_template=_TEMPLATE)
    config = t.Qwen3Config(
        vocab_size=len(vocab), hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=1, head_dim=8,
    )  # fmt: skip
    sizes = {
        "in_channels": 4, "dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2,
        "cap_feat_dim": 16, "axes_dims": [2, 2, 4], "axes_lens": [640, 32, 32],
    }  # fmt: skip
    transformer = d.ZImageTransformer2DModel(**sizes | options)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=shift, use_dynamic_shifting=dynamic)
    vae = tiny._vae(scaling_factor=0.3611, shift_factor=0.1159)
    return d.ZImagePipeline(scheduler, vae, t.Qwen3Model(config), tokenizer, transformer)


def _arguments(guided):
    guidance = {"guidance_scale": 2.0, "negative_prompt": "blurry"} if guided else {"guidance_scale": 0.0}
    return {"height": 16, "width": 8, "max_sequence_length": 48} | guidance


MODELS = {"z_image": Model(z_image, _arguments)}
