"""Sana, with the scheduler of diffusers' scripts/convert_sana_to_diffusers.py."""

import diffusers as d
import transformers as t

from tests.support.recent import Model


def _gemma():
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "\n", *map(chr, range(33, 127))]
    config = t.Gemma2Config(
        vocab_size=len(words), hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=1, head_dim=8, query_pre_attn_scalar=8, initializer_range=0.3,
    )  # fmt: skip
    tokenizer = t.GemmaTokenizer(vocab={word: at for at, word in enumerate(words)}, merges=[], add_bos_token=True)
    return tokenizer, t.Gemma2Model(config)


def sana(**options):
    sizes = {
        "in_channels": 4, "out_channels": 4, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16,
        "num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32,
        "caption_channels": 16, "sample_size": 16,
    }  # fmt: skip
    vae = d.AutoencoderDC(
        latent_channels=4, encoder_block_out_channels=(4,) * 6, decoder_block_out_channels=(4,) * 6,
        encoder_layers_per_block=(1,) * 6, decoder_layers_per_block=(1,) * 6,
        upsample_block_type="interpolate", downsample_block_type="Conv", scaling_factor=0.41407,
    )  # fmt: skip
    scheduler = d.DPMSolverMultistepScheduler(flow_shift=3.0, use_flow_sigmas=True, prediction_type="flow_prediction")
    return d.SanaPipeline(*_gemma(), vae, d.SanaTransformer2DModel(**sizes | options), scheduler)


def _arguments(guided):
    size = {"height": 64, "width": 96, "use_resolution_binning": False}
    text = {"max_sequence_length": 12, "complex_human_instruction": ["Draw", "this: "]}
    return size | text | ({"guidance_scale": 3.0, "negative_prompt": "blurry"} if guided else {"guidance_scale": 1.0})


MODELS = {"sana": Model(sana, _arguments)}
