"""Quantising a model's linear layers in place with each library, on the CPU."""

import functools
import types

import torch
from torch import nn

from tests.support.needs import require_module


def _replace(model, make):
    for path, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer.in_features % 32 == 0 and layer.out_features % 32 == 0:
            model.set_submodule(path, make(layer, (layer.in_features, layer.out_features, layer.bias is not None)))


def bitsandbytes(model, bits, pack=True, **options):
    layers = require_module("bitsandbytes").nn

    def make(plain, sizes):
        weight = plain.weight.detach().clone()
        if bits == 4:
            layer = layers.Linear4bit(*sizes, **{"compute_dtype": weight.dtype, "quant_type": "nf4"} | options)
            layer.support_avx512bf16_for_cpu = False  # or the arithmetic would depend on the machine
        else:
            layer = layers.Linear8bitLt(*sizes, has_fp16_weights=False)
        layer.weight.data, layer.bias = weight, plain.bias
        return layer.to("cpu") if pack else layer

    _replace(model, make)
    setattr(model, f"is_loaded_in_{bits}bit", True)  # by which PEFT picks its layer


def gguf(model):
    library = require_module("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def make(plain, sizes):
        scheme = library.GGMLQuantizationType.Q4_0
        codes = library.quants.quantize(plain.weight.detach().float().numpy(), scheme)
        layer = GGUFLinear(*sizes, compute_dtype=plain.weight.dtype)
        layer.weight, layer.bias = GGUFParameter(torch.from_numpy(codes), quant_type=scheme), plain.bias
        return layer

    _replace(model, make)


def quanto(model, weights, freeze=True):
    library = require_module("optimum.quanto")
    from optimum.quanto.library.extensions.cpp import ext

    # quanto would take minutes to compile this one kernel, which splits each byte into two codes.
    ext._lib = types.SimpleNamespace(unpack=lambda packed, bits: torch.cat([packed & 15, packed >> 4]))
    paths = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    library.quantize(model, weights=weights, include=paths)
    if freeze:
        library.freeze(model)


def torchao(model, config):
    library = require_module("torchao.quantization")
    library.quantize_(model, getattr(library, config)())


QUANTISERS = {
    "nf4": functools.partial(bitsandbytes, bits=4),
    "nf4 in bf16 storage": functools.partial(bitsandbytes, bits=4, quant_storage=torch.bfloat16),
    "int8": functools.partial(bitsandbytes, bits=8),
    "gguf": gguf,
    "quanto int8": functools.partial(quanto, weights="qint8"),
    "quanto int4": functools.partial(quanto, weights="qint4"),
    "quanto fp8": functools.partial(quanto, weights="qfloat8"),
    "quanto unfrozen": functools.partial(quanto, weights="qint8", freeze=False),
    "torchao int8": functools.partial(torchao, config="Int8WeightOnlyConfig"),
    "torchao fp8": functools.partial(torchao, config="Float8WeightOnlyConfig"),
}
