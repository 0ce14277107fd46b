"""Wan image to video. The schedulers and the boundary are those of diffusers' convert_wan_to_diffusers.py."""

import diffusers as d
import transformers as t

from tests.support import tiny
from tests.support.recent import Model

CLIP_TOKENS = 5


def transformer(in_channels=12, **options):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 1}
    return d.WanTransformer3DModel(
        in_channels=in_channels, out_channels=4, text_dim=32, freq_dim=16, rope_max_seq_len=32, **sizes | options
    )


def _pipeline(shift, vae=None, **parts):
    from diffusers.pipelines.wan import pipeline_wan, pipeline_wan_i2v

    pipeline_wan_i2v.basic_clean = pipeline_wan.basic_clean  # the same, but that it does without ftfy
    encoder, tokenizer = tiny._t5(t.UMT5EncoderModel, t.UMT5Config)
    scheduler = d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
    vae = vae or tiny._causal_vae(d.AutoencoderKLWan)
    return d.WanImageToVideoPipeline(tokenizer, encoder, vae, scheduler, **parts)


def wan21(last_frame=False, attention_head_dim=12, **sizes):
    config = t.CLIPVisionConfig(
        hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8
    )
    model = transformer(
        attention_head_dim=attention_head_dim, image_dim=8, added_kv_proj_dim=2 * attention_head_dim,
        pos_embed_seq_len=2 * CLIP_TOKENS if last_frame else None, **sizes,
    )  # fmt: skip
    if last_frame:
        model.condition_embedder.image_embedder.pos_embed.data.normal_()
    processor = t.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    clip = {"image_encoder": t.CLIPVisionModel(config), "image_processor": processor}
    return _pipeline(16.0 if last_frame else 3.0, transformer=model, **clip)


def wan22(**sizes):
    return _pipeline(3.0, transformer=transformer(**sizes), transformer_2=transformer(**sizes), boundary_ratio=0.9)


def wan_14b(two_stage=False, **options):
    return wan22(**options) if two_stage else wan21(**options)


def wan22_5b(**sizes):
    """Its VAE takes patches of 2 × 2, and so shrinks by 16."""
    vae = d.AutoencoderKLWan(
        base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, temperal_downsample=[False, True, True],
        latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[1.5, 0.8, 1.1, 2.0], is_residual=True, patch_size=2,
        in_channels=12, out_channels=12, scale_factor_spatial=16,
    )  # fmt: skip
    return _pipeline(5.0, vae, transformer=transformer(4, **sizes), expand_timesteps=True)


def _arguments(**own):
    def arguments(guided):
        guidance = {"guidance_scale": 3.0, "negative_prompt": "blurry"} if guided else {"guidance_scale": 1.0}
        return {"image": tiny.image(0, 40, 24), "num_frames": 5} | guidance | own

    return arguments


MODELS = {
    "wan_i2v": Model(wan_14b, _arguments(height=16, width=32)),
    "wan22_5b_i2v": Model(wan22_5b, _arguments(height=32, width=64, max_sequence_length=12)),
}
