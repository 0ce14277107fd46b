"""Updates of weights on real ranks, beside the same classes loaded from those weights by vLLM-Omni alone."""

import types
from unittest import mock

import pytest
import torch
from torch import nn

import weightsync
from rollout.omni import Workers
from tests.omni.layers import hunyuan
from tests.support import omni
from tests.support.adapters import denoiser_and_inputs
from tests.support.omni_weights import shifted

KEY, OUT = (f"transformer_blocks.0.attn.{name}.weight" for name in ("to_k", "to_out.0"))


class Pipeline(nn.Module):
    def __init__(self, **components):
        super().__init__()
        for name, component in components.items():
            self.add_module(name, component)


def workers_of(pipeline):
    from rollout.omni.worker import OmniWorker

    return workers_on(OmniWorker(mock.Mock(pipeline=pipeline, offload_backend=None), torch.device("cpu")))


def workers_on(worker):
    """Each rank sends to itself."""
    from rollout.omni.extension import Extension

    extension = Extension()
    extension._lorasync_worker = worker
    engine = types.SimpleNamespace(collective_rpc=lambda method, args: getattr(extension, method)(*args))
    return Workers(mock.Mock(engine=engine))


def push(workers, tensors, version=0, **options):
    with mock.patch("weightsync.weights.buckets.BUCKET_BYTES", 4096):
        return workers.update_weights(weightsync.pack_weights(tensors, version=version, **options))


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_holds(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def _builders(config):
    """For each model, diffusers' or transformers' weights, and how to make vLLM-Omni's class."""
    from vllm_omni.diffusion.data import TransformerConfig
    from vllm_omni.diffusion.models.flux.flux_transformer import FluxTransformer2DModel
    from vllm_omni.diffusion.models.sd3.sd3_transformer import SD3Transformer2DModel
    from vllm_omni.diffusion.models.t5_encoder.t5_encoder import T5EncoderModel
    from vllm_omni.diffusion.models.wan2_2.pipeline_wan2_2 import create_transformer_from_config
    from vllm_omni.diffusion.utils.tf_utils import get_transformer_config_kwargs

    from tests.support import tiny

    def configured(model):
        return type(config)(dtype=torch.float32, tf_model_config=TransformerConfig.from_dict(dict(model.config)))

    qwen, sd3, flux, wan = (
        tiny.qwen_transformer(),
        tiny.make("sd35").transformer,
        tiny.make("flux"),
        tiny.wan_transformer(),
    )
    ours = configured(flux.transformer)
    sizes = get_transformer_config_kwargs(ours.tf_model_config, FluxTransformer2DModel)
    yield qwen, lambda: omni.qwen_like(qwen, config)
    yield sd3, lambda: SD3Transformer2DModel(od_config=configured(sd3))
    yield flux.transformer, lambda: FluxTransformer2DModel(od_config=ours, **sizes)
    yield wan, lambda: create_transformer_from_config(dict(wan.config))
    yield flux.text_encoder_2, lambda: T5EncoderModel(flux.text_encoder_2.config)


def _loaded(build, weights):
    model = build()
    for parameter in model.parameters():
        parameter.zero_()
    model.load_weights(weights.items())
    return omni.ready(model)


def each_class(rank, ranks, config):
    for stock, build in _builders(config):
        weights = shifted(stock, 0)
        pipeline = Pipeline(transformer=_loaded(build, stock.state_dict()))
        workers = workers_of(pipeline)
        assert push(workers, weights).layers == len(weights)
        assert_holds(pipeline.transformer, _loaded(build, weights).state_dict())

        members = {name: one.half() for name, one in shifted(stock, 1).items() if "to_k." in name or ".k." in name}
        workers.sleep(2)
        push(workers, members, 1, component="transformer")
        workers.wake()
        assert_holds(pipeline.transformer, _loaded(build, weights | members).state_dict())
        if "shared.weight" in weights:
            tied = {"shared.weight": weights["shared.weight"], "encoder.embed_tokens.weight": -weights["shared.weight"]}
            with pytest.raises(weightsync.UpdateError, match=r"embed_tokens.weight: .* one tensor with shared.weight"):
                push(workers, tied, 2)
            del tied["shared.weight"]
            push(workers, tied, 2)
            tied["shared.weight"] = tied["encoder.embed_tokens.weight"]
            assert_holds(pipeline.transformer, _loaded(build, weights | members | tied).state_dict())


def reordered_rows_and_experts(rank, ranks, config):
    for kv_heads, parallel in ((1, {}), (2, {"enable_expert_parallel": True})):
        base = hunyuan.checkpoint(kv_heads)
        weights, pipeline = shifted(base, 0), hunyuan.loaded(base.state_dict(), kv_heads, config, **parallel)
        push(workers_of(pipeline), weights)
        assert_holds(pipeline, hunyuan.loaded(weights, kv_heads, config, **parallel).state_dict())


def refusals(rank, ranks, config):
    stock, _ = denoiser_and_inputs("qwen")
    model, weights = omni.qwen_like(stock, config), shifted(stock, 0)
    workers, key, out = workers_of(Pipeline(transformer=model)), weights[KEY], weights[OUT]
    push(workers, {KEY: key})
    attention = model.transformer_blocks[1].attn
    attention.to_qkv.quant_method = types.SimpleNamespace(apply=None)
    attention.to_out.quant_method = types.SimpleNamespace(apply=None)
    attention.to_out.qweight = attention.to_out._parameters.pop("weight")
    before = copy_of(model)
    for name, tensor, why in (
        ("nothing.weight", key, "has no such weight"),
        ("vae.conv.bias", key, "has no such weight"),
        (KEY, torch.cat([key, key]), "and the engine's is smaller"),
        (OUT, torch.cat([out, out[:, :1]], 1), "and the engine's is smaller"),
        (KEY, key[1:], "does not take it with the shape"),
        (KEY, key[:, :1], "does not take it with the shape"),
        (KEY, key.long(), "int64, and the engine's is"),
        (KEY, key.double() * 1e300, "once it is loaded as float32"),
        (KEY.replace("to_k", "to_qkv"), torch.cat([key] * 3), "sets the same values as"),
        (KEY.replace(".0.attn", ".1.attn"), key, "is quantised"),
        (OUT.replace(".0.attn", ".1.attn"), out, "is quantised"),
    ):
        with pytest.raises(weightsync.UpdateError, match=f"{name}.*{why}"):
            push(
                workers, {"img_in.bias": weights["img_in.bias"], name: tensor, "txt_in.bias": weights["txt_in.bias"]}, 1
            )

    update = weightsync.pack_weights({OUT: out}, version=1)
    if rank == ranks - 1:
        update.buckets[0][0][5] ^= 1
    with pytest.raises(weightsync.UpdateError, match="corrupt"):
        workers.update_weights(update)
    with pytest.raises(weightsync.UpdateError, match="has not all come"):
        workers.update_weights(type(update)(update.manifest, []))
    with pytest.raises(weightsync.UpdateError, match="already pushed"):
        push(workers, {OUT: out}, 0)
    with (
        mock.patch("rollout.omni.mapped_files.Address.exists", return_value=rank < ranks - 1),
        pytest.raises(weightsync.UpdateError, match="only on the sender's machine"),
    ):
        push(workers, {OUT: out}, 1)
    assert_holds(model, before)
    assert [one["weights"]["version"] for one in workers.status()["ranks"]] == [0] * ranks


def unusual_loaders(rank, ranks, config):
    class Model(nn.Linear):
        def load_weights(self, weights):
            for _, tensor in weights:
                self.load(self, tensor)

    def assigns(model, tensor):
        model.weight.data = tensor

    def keeps_a_derived_tensor(model, tensor):
        model.weight.copy_(tensor)
        model.doubled = [2 * tensor]

    def derives_from_the_weight(model, tensor):
        model.weight.copy_(tensor)
        model.bias.copy_(model.weight.sum(1))

    def computes(model, tensor):
        model.dropped = None
        model.weight.copy_(torch.cat(tensor.to(model.weight.device).t().chunk(2)[::-1]) + 1)
        model.bias.copy_(tensor.sum(0))

    model, given = Model(3, 4).requires_grad_(False), torch.randn(3, 4)
    model.dropped = nn.Identity()
    workers, before = workers_of(model), copy_of(model)
    for model.load, tensor, why in (
        (assigns, given.T, "keeps it"),
        (keeps_a_derived_tensor, given.T, "keeps it"),
        (derives_from_the_weight, given.T, "computes with weight"),
        (lambda model, tensor: model.weight.add_(tensor), given.T, "does more than copy"),
        (lambda _, tensor: model.weight.copy_(tensor), given.T, "does more than copy"),  # into the real one
        (lambda model, tensor: model.weight.copy_(tensor), given.T[:1], r"takes \[4, 3\] of it, not \[1, 3\]"),
    ):
        with pytest.raises(weightsync.UpdateError, match=f"weight: .*{why}"):
            push(workers, {"weight": tensor})
    assert_holds(model, before)
    model.load = computes
    push(workers, {"weight": given})
    assert_holds(model, {"weight": given.T[[2, 3, 0, 1]] + 1, "bias": given.sum(0)})
    assert model.dropped is not None


CHECKS = [each_class, reordered_rows_and_experts, refusals, unusual_loaders]
