"""HunyuanVideo 1.5. The scheduler and the guider are 480p's in diffusers' convert_hunyuan_video1_5_to_diffusers.py."""

import diffusers as d
import transformers as t

from tests.support import tiny
from tests.support.recent import Model

IMAGE_TOKENS = 4
_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def _pipeline(cls, guider, transformer, **parts):
    vocab = {word: at for at, word in enumerate(["<|endoftext|>", *tiny.BYTES])}
    config = t.Qwen2_5_VLTextConfig(
        vocab_size=len(vocab), hidden_size=16, intermediate_size=16, num_hidden_layers=3, num_attention_heads=2,
        num_key_value_heads=2, bos_token_id=0, eos_token_id=0, initializer_range=0.5,
        rope_parameters={"mrope_section": [1, 1, 2], "rope_type": "default", "rope_theta": 1e6},
    )  # fmt: skip
    glyphs = t.T5Config(vocab_size=259, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "rope_axes_dim": (2, 2, 4), "num_layers": 2}
    model = d.HunyuanVideo15Transformer3DModel(
        in_channels=9, out_channels=4, num_refiner_layers=1, mlp_ratio=2.0, text_embed_dim=16, text_embed_2_dim=8,
        image_embed_dim=8, target_size=12, **sizes | transformer,
    )  # fmt: skip
    # No option narrows this one, whose 2048 × 2048 layer would take most of the tests' time.
    model.context_embedder_2 = type(model.context_embedder_2)(8, 16, model.proj_out.in_features)
    vae = d.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(8, 8, 8), layers_per_block=1, spatial_compression_ratio=4
    )
    pipeline = cls(
        text_encoder=t.Qwen2_5_VLTextModel(config),
        tokenizer=t.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=_TEMPLATE),
        text_encoder_2=t.T5EncoderModel(glyphs),
        tokenizer_2=t.ByT5Tokenizer(extra_ids=0),
        transformer=model,
        vae=vae,
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=5.0),
        guider=d.ClassifierFreeGuidance(**{"guidance_scale": 6.0} | (guider or {})),
        **parts,
    )
    pipeline.system_message, pipeline.prompt_template_encode_start_idx = "Film:", 4
    pipeline.tokenizer_max_length, pipeline.tokenizer_2_max_length = 22, 14
    pipeline.vision_num_semantic_tokens = IMAGE_TOKENS
    return pipeline


def text_to_video(guider=None, **transformer):
    return _pipeline(d.HunyuanVideo15Pipeline, guider, transformer | {"task_type": "t2v"})


def image_to_video(guider=None, **transformer):
    config = t.SiglipVisionConfig(
        hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
    )
    siglip = {
        "image_encoder": t.SiglipVisionModel(config),
        "feature_extractor": t.SiglipImageProcessorPil(size={"height": 16, "width": 16}),
    }
    return _pipeline(d.HunyuanVideo15ImageToVideoPipeline, guider, transformer, **siglip)


def _arguments(guided):
    return {"num_frames": 5} | ({"negative_prompt": 'a "blur"'} if guided else {"guidance_scale": 1.0})


MODELS = {
    "hunyuan15": Model(text_to_video, lambda guided: _arguments(guided) | {"height": 8, "width": 12}),
    "hunyuan15_i2v": Model(image_to_video, lambda guided: _arguments(guided) | {"image": tiny.image(0, 44, 20)}),
}
