"""HunyuanImage-3's real pipeline class, against PEFT's merge of a checkpoint that goes through its own loader."""

import copy
import tempfile
from unittest import mock

import pytest
import torch
from torch import nn

import lora
from tests.omni.layers.factors import factors
from tests.support import omni
from tests.support.adapters import serving, with_peft

HIDDEN, INNER, HEADS, HEAD, EXPERTS, TOKENS = 32, 64, 8, 4, 4, 12
SIZES = {
    "vocab_size": 64, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": HEADS,
    "attention_head_dim": HEAD, "num_hidden_layers": 2, "moe_layer_num_skipped": 1, "num_experts": EXPERTS,
    "moe_topk": 2, "use_mixed_mlp_moe": True, "use_qk_norm": True,
    "patch_embed_hidden_dim": 32, "vit_processor": {},
    "vit_aligner": {"projector_type": "linear", "input_dim": HIDDEN, "n_embed": HIDDEN},
    "vit": {
        "hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 2, "num_hidden_layers": 1,
        "num_channels": 3, "patch_size": 2, "num_patches": 4, "layer_norm_eps": 1e-6, "hidden_act": "gelu",
    },
    "vae": {
        "in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": [32], "layers_per_block": 1,
        "ffactor_spatial": 1, "ffactor_temporal": 1, "sample_size": 8, "sample_tsize": 1,
    },
}  # fmt: skip
VISION = "vision_model.encoder.layers.0.self_attn"


def checkpoint(kv_heads):
    """The linear layers that a trainer has, by the published checkpoint's names. They are never called."""
    shapes = {f"{VISION}.{name}_proj": (HIDDEN, HIDDEN) for name in "qkv"}
    shapes |= {"time_embed.mlp.2": (HIDDEN, HIDDEN), "model.layers.1.mlp.gate.wg": (EXPERTS, HIDDEN)}
    for layer in range(2):
        shapes[f"model.layers.{layer}.self_attn.qkv_proj"] = ((HEADS + 2 * kv_heads) * HEAD, HIDDEN)
        shapes[f"model.layers.{layer}.self_attn.o_proj"] = (HIDDEN, HEADS * HEAD)
    for mlp in ("0.mlp", "1.mlp.shared_mlp", *(f"1.mlp.experts.{number}" for number in range(EXPERTS))):
        shapes[f"model.layers.{mlp}.gate_and_up_proj"] = (2 * INNER, HIDDEN)
        shapes[f"model.layers.{mlp}.down_proj"] = (HIDDEN, INNER)
    root = nn.Module()
    for name, (outputs, inputs) in shapes.items():
        *parents, last = name.split(".")
        module = root
        for parent in parents:
            module = module._modules.setdefault(parent, nn.Module())
        module.add_module(last, nn.Linear(inputs, outputs, bias=False))
    return root


def loaded(weights, kv_heads, config, **parallel):
    from vllm_omni.diffusion.models.hunyuan_image3 import pipeline_hunyuan_image3 as module
    from vllm_omni.diffusion.models.hunyuan_image3.hunyuan_image3_transformer import HunyuanImage3Config

    sizes = HunyuanImage3Config(num_key_value_heads=kv_heads, **SIZES)
    config = copy.copy(config)
    with (
        tempfile.TemporaryDirectory() as config.model,
        mock.patch.multiple(module, get_config=lambda *_, **__: sizes, TokenizerWrapper=mock.DEFAULT),
        mock.patch.object(torch.ops._C, "silu_and_mul", None, create=True),  # 0.30 looks it up, but does not call it
        omni.parallel(**parallel),
    ):
        module.GenerationConfig().save_pretrained(config.model)
        pipeline = module.HunyuanImage3Pipeline(config)
    for name, weight in pipeline.named_parameters():  # those that `weights` leaves out
        weight.fill_(1.0 if "norm" in name else 0.01)
    pipeline.load_weights(weights.items())
    for layer in pipeline.model.layers:
        # The rotary embedding has no weights, and would round to bfloat16.
        layer.self_attn.image_rope2d_emb = lambda q, k, *_, **__: (q.flatten(0, 1), k.flatten(0, 1))
    return omni.ready(pipeline)


def outputs_of(pipeline):
    x = torch.randn(1, TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1))
    with omni.forward_pass():
        denoised = pipeline.model(
            inputs_embeds=x,
            attention_mask=torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool),
            mode="gen_image",
            first_step=True,
            query_lens=[TOKENS],
            seq_lens=[TOKENS],
            gen_timestep_scatter_index=torch.tensor([[3]]),
            use_cache=False,
        )
    return denoised[0], pipeline.get_submodule(VISION).qkv_proj(x)[0], pipeline.time_embed.mlp[2](x)


def merged(trainer):
    return copy.deepcopy(trainer).merge_and_unload().state_dict()


def adapters_trained_on_the_checkpoint(rank, ranks, config):
    # With one KV head, both ranks have it.
    for kv_heads, parallel in ((4, {}), (1, {}), (2, {"enable_expert_parallel": True})):
        base = checkpoint(kv_heads)
        trainer = with_peft(base, "all-linear", rank_pattern={"qkv_proj": 6}, alpha_pattern={"wg": 12})
        expected = outputs_of(loaded(merged(trainer), kv_heads, config, **parallel))
        pipeline = loaded(base.state_dict(), kv_heads, config, **parallel)
        before = outputs_of(pipeline)
        assert not any(torch.allclose(*both, atol=1e-2) for both in zip(before, expected, strict=True))
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_pretrained(folder)
            manager = serving(pipeline, lora.Adapter.load(folder))
        torch.testing.assert_close(outputs_of(pipeline), expected)
        manager.detach()
        torch.testing.assert_close(outputs_of(pipeline), before, rtol=0, atol=0)


def every_name_for_the_denoiser(rank, ranks, config):
    base = checkpoint(2)
    trainer = with_peft(base, r"model\..*(_proj|wg)")
    expected = outputs_of(loaded(merged(trainer), 2, config))
    pipeline = loaded(base.state_dict(), 2, config)
    tensors = {key.partition(".layers.")[2]: one for key, one in trainer.state_dict().items() if "lora_" in key}

    def named(*prefixes):
        renamed = {f"{prefix}layers.{key}": one for key, one in tensors.items() for prefix in prefixes}
        return lora.Adapter.from_state_dict(renamed, trainer.peft_config["default"])

    for model in (pipeline, pipeline.model):
        for prefix in ("model.", "transformer.", ""):
            manager = serving(model, named(prefix))
            torch.testing.assert_close(outputs_of(pipeline), expected)
            manager.detach()
    with pytest.raises(lora.AdapterError, match="and so does"):
        serving(pipeline, named("model.", "transformer."))


def separate_projections(rank, ranks, config):
    """The names that vLLM-Omni's own expert LoRA reads, which the checkpoint does not have."""
    weights = checkpoint(2).state_dict()
    attention, mlp, expert = (f"model.layers.1.{name}" for name in ("self_attn", "mlp.shared_mlp", "mlp.experts.3"))
    by_kv_head = weights[f"{attention}.qkv_proj.weight"].view(2, HEADS // 2 + 2, HEAD, HIDDEN)
    places = {f"{attention}.q_proj": by_kv_head[:, :-2], f"{attention}.v_proj": by_kv_head[:, -1]}
    places[f"{mlp}.up_proj"] = weights[f"{mlp}.gate_and_up_proj.weight"][:INNER]
    places[f"{expert}.gate_proj"] = weights[f"{expert}.gate_and_up_proj.weight"][INNER:]
    adapter, dense = factors({name: (place.numel() // HIDDEN, HIDDEN) for name, place in places.items()})
    pipeline = loaded(weights, 2, config, enable_expert_parallel=True)
    manager = serving(pipeline, adapter)
    served = outputs_of(pipeline)
    for name, place in places.items():
        place += dense[name][0].view(place.shape)
    torch.testing.assert_close(served, outputs_of(loaded(weights, 2, config, enable_expert_parallel=True)))
    twice, _ = factors({f"{expert}.gate_and_up_proj": (2 * INNER, HIDDEN), f"{expert}.up_proj": (INNER, HIDDEN)})
    with pytest.raises(lora.AdapterError, match="and so does"):
        manager.add("twice", twice)


CHECKS = [adapters_trained_on_the_checkpoint, every_name_for_the_denoiser, separate_projections]
