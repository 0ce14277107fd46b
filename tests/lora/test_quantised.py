"""Quantised bases, against PEFT on the same base, and against dense arithmetic on what the layer computes."""

import functools
import itertools

import accelerate
import diffusers
import peft
import pytest
import torch
from torch import nn

import lora
import rollout
import weightsync
from lora import quantised
from rollout.result import base_weights
from tests.support import engines, quantisers, tiny
from tests.support.adapters import ATTENTION, call, denoiser_and_inputs, randomise, serving
from tests.support.needs import require_module
from tests.support.quantisers import QUANTISERS

pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt", "ignore:TorchaoLoraLinear", "ignore:Already found")
each_kind = pytest.mark.parametrize("kind", QUANTISERS)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bf16"])
INPUTS, OUTPUTS = 128, 64
HOST = torch.device("cpu")


class Model(diffusers.ModelMixin, diffusers.loaders.PeftAdapterMixin):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(INPUTS, OUTPUTS)

    def forward(self, x):
        return self.proj(x)


def base(kind=None, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Module.to(Model(), dtype)
    if kind:
        QUANTISERS[kind](model)
    return model.eval()


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def with_peft(model, names=("default",), dora=(), factors=torch.float32, targets=("proj",)):
    """Put PEFT on `model` itself, as not all of these can be copied. Those named in `dora` are DoRA."""
    for rank, name in enumerate(names, 4):
        config = peft.LoraConfig(r=rank, lora_alpha=7, target_modules=list(targets), use_dora=name in dora)
        model.add_adapter(config, name)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(factors)
    model.set_adapter(list(names))
    return randomise(model).eval()


def dense_twin(model):
    """A plain model with the weight that `model` is seen to compute with."""
    twin = base()
    twin.proj.weight.data = (call(model, torch.eye(INPUTS)) - model.proj.bias.detach()).T.contiguous()
    return twin


def peft_cases():
    """PEFT's DoRA fails on GGUF, and on quanto with factors of another dtype than the layer's."""
    precisions = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)]
    stacks = [("a", ""), ("a", "a"), ("abc", ""), ("abc", "b")]
    for kind, (dtype, factors), (names, dora) in itertools.product(QUANTISERS, precisions, stacks):
        if not (dora and (kind == "gguf" or (kind.startswith("quanto") and dtype != factors))):
            yield kind, dtype, factors, names, dora


@pytest.mark.parametrize(("kind", "dtype", "factors", "names", "dora"), list(peft_cases()), ids=str)
def test_adapters_and_stacks_equal_peft(kind, dtype, factors, names, dora):
    model, x = base(kind, dtype), noise(2, 5, INPUTS, dtype=dtype)
    reference = with_peft(base(kind, dtype), names, dora, factors)
    manager = lora.Manager(model)
    for name in names:
        manager.add(name, lora.Adapter.from_peft(reference, name))
    manager.activate(dict.fromkeys(names, 1.0))
    assert torch.equal(call(model, x), call(reference, x))


@each_kind
def test_an_adapter_on_top_of_pefts_own(kind):
    model, reference = (with_peft(base(kind, torch.bfloat16), "ab") for _ in range(2))
    model.set_adapter("a")
    serving(model, lora.Adapter.from_peft(reference, "b"))
    x = noise(2, 5, INPUTS, dtype=torch.bfloat16)
    assert torch.equal(call(model, x), call(reference, x))


@each_kind
def test_dora_equals_that_on_a_dense_twin(kind):
    """PEFT has no DoRA on GGUF, and leans on the same libraries for the rest."""
    model, x = base(kind), noise(2, 5, INPUTS)
    reference = with_peft(dense_twin(model), dora=["default"])
    serving(model, lora.Adapter.from_peft(reference))
    rounds_anew = kind in ("int8", "quanto unfrozen")  # its input; its weight, whose norm PEFT takes unrounded
    torch.testing.assert_close(call(model, x), call(reference, x), rtol=0, atol=0.03 if rounds_anew else 1e-5)


@each_kind
@each_dtype
@pytest.mark.parametrize("change", ["diff", "diff_b", "lokr"])
def test_dense_changes_add_their_product(kind, dtype, change):
    model, x = base(kind, dtype), noise(2, 5, INPUTS, dtype=dtype)
    weight, bias, left, right = noise(OUTPUTS, INPUTS) / 16, noise(OUTPUTS), noise(4, 8) / 4, noise(16, 16) / 4
    tensors, added = {
        "diff": ({"proj.diff": weight}, x.float() @ weight.T),
        "diff_b": ({"proj.diff_b": bias}, bias),
        "lokr": ({"proj.lokr_w1": left, "proj.lokr_w2": right}, x.float() @ torch.kron(left, right).T),
    }[change]
    before = call(model, x)
    manager = serving(model, lora.Adapter.from_state_dict(tensors), scale=0.7)
    torch.testing.assert_close(call(model, x), (before + 0.7 * added).to(dtype))
    manager.deactivate()
    assert torch.equal(call(model, x), before)


@each_kind
@each_dtype
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_factors_compute_as_in_diffusers(kind, dtype, stored):
    model, reference, x = base(kind, dtype), base(kind, dtype), noise(2, 5, INPUTS, dtype=dtype)
    tensors = {
        "transformer.proj.lora_A.weight": noise(4, INPUTS, dtype=stored) / 8,
        "transformer.proj.lora_B.weight": noise(OUTPUTS, 4, dtype=stored) / 8,
    }
    serving(model, lora.Adapter.from_state_dict(tensors))
    reference.load_lora_adapter(tensors, low_cpu_mem_usage=True)  # as load_lora_weights has it
    assert torch.equal(call(model, x), call(reference.eval(), x))


@each_kind
@pytest.mark.parametrize("change", ["lora", "dora", "diff"])
def test_a_model_quantised_after_add(kind, change):
    model, other, x = base(), base(kind), noise(2, 5, INPUTS)
    adapter = lora.Adapter.from_peft(with_peft(base(), dora=["default"] * (change == "dora")))
    if change == "diff":
        adapter = lora.Adapter.from_state_dict({"proj.diff": noise(OUTPUTS, INPUTS) / 16})
    manager = lora.Manager(model)
    manager.add("policy", adapter)
    QUANTISERS[kind](model)
    manager.activate("policy")
    serving(other, adapter)
    torch.testing.assert_close(call(model.eval(), x), call(other, x))


def dora():
    return lora.Adapter.from_peft(with_peft(base(), dora=["default"]))


@pytest.mark.parametrize("kind", ["int8", "torchao int8"])  # accelerate cannot offload the others
def test_dora_on_an_offloaded_layer(kind):
    model, other, x = base(kind), base(kind), noise(2, 5, INPUTS)
    accelerate.cpu_offload(model, HOST)
    assert model.proj.weight.is_meta
    serving(model, dora())
    serving(other, dora())
    assert torch.equal(call(model, x), call(other, x))


def test_an_offloaded_weight_is_described_by_its_codes():
    model, other = base("int8"), base("int8")
    accelerate.cpu_offload(model, HOST)
    offloaded, resident = (base_weights.describe({"": one}, HOST).weights[".proj.weight"] for one in (model, other))
    assert offloaded == resident


@pytest.mark.parametrize("kind", ["nf4", "torchao int8"])
def test_dora_compiled(kind):
    model, x = base(kind), noise(2, 5, INPUTS)
    serving(model, dora())
    torch.compiler.reset()
    torch.testing.assert_close(call(torch.compile(model, backend="eager", fullgraph=True), x), call(model, x))


@pytest.mark.parametrize(("bits", "kind"), [(4, "nf4"), (8, "int8")])
def test_adding_before_bitsandbytes_has_packed(bits, kind):
    model, other, x = base(), base(kind), noise(2, 5, INPUTS)
    quantisers.bitsandbytes(model, bits, pack=False)
    manager = lora.Manager(model)
    manager.add("dora", dora())
    manager.add("diff", lora.Adapter.from_state_dict({"proj.diff": noise(OUTPUTS, INPUTS)}))
    nn.Module.to(model, HOST).eval()
    manager.activate("diff")
    torch.testing.assert_close(call(model, x), call(other, x) + x @ noise(OUTPUTS, INPUTS).T)
    manager.activate("dora")
    serving(other, dora())
    assert torch.equal(call(model, x), call(other, x))


def test_4_bit_codes_that_are_reordered_for_avx_512():
    functional = require_module("bitsandbytes").functional
    layer = base("nf4").proj
    expected = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    layer.weight.data, state = functional._convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    found = quantised.dequantised(layer, "weight", layer.weight, {})
    torch.testing.assert_close(found, expected, rtol=2**-8, atol=0)  # the scales are now bf16
    assert state.packing_format_for_cpu


class Scaled(nn.Linear):
    """Some other library's layer: codes, and scales under a name of its own."""

    def __init__(self, plain, dtype):
        super().__init__(INPUTS, OUTPUTS)
        self.steps = plain.weight.detach().abs().amax(1, keepdim=True) / 127
        self.weight = nn.Parameter((plain.weight.detach() / self.steps).to(dtype), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight.float() * self.steps, self.bias)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_unknown_codes_take_all_but_dora(dtype):
    model, x, change = base(), noise(2, 5, INPUTS), noise(OUTPUTS, INPUTS)
    model.proj = Scaled(model.proj, dtype)
    before = call(model, x)
    manager = serving(model, lora.Adapter.from_state_dict({"proj.diff": change}))
    torch.testing.assert_close(call(model, x), before + x @ change.T)
    with pytest.raises(lora.AdapterError, match="cannot read its quantised weight"):
        manager.add("dora", dora())


def test_quantised_activations_are_refused():
    model = base()
    require_module("optimum.quanto").quantize(model, weights="qint8", activations="qint8")
    with pytest.raises(lora.AdapterError, match="quantises the activations of proj"):
        lora.Manager(model).add("it", lora.Adapter.from_peft(with_peft(base())))


def test_a_change_to_a_quantised_parameter_of_another_layer_is_refused():
    model = nn.Sequential(require_module("bitsandbytes").nn.Embedding8bit(8, 16)).to(HOST)
    with pytest.raises(lora.AdapterError, match="quantised"):
        lora.Manager(model).add("it", lora.Adapter.from_state_dict({"0.diff": noise(8, 16)}))


@each_kind
def test_a_bias_is_plain_and_no_question_reads_a_value(kind):
    layer = base(kind).proj
    with torch.profiler.profile() as profile:
        assert quantised.is_quantised(layer, "weight")
        assert quantised.can_dequantise(layer, "weight")
        assert not quantised.is_quantised(layer, "bias")
    assert not profile.events()


def test_layerwise_casting_is_not_quantisation_but_vllms_methods_are():
    model = base()
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, skip_modules_pattern=("nothing",))
    assert model.proj.weight.dtype == torch.float8_e4m3fn
    assert not quantised.is_quantised(model.proj, "weight")
    layer = nn.Linear(2, 2, device="meta")
    for name, expected in (("UnquantizedLinearMethod", False), ("Fp8LinearMethod", True)):
        layer.quant_method = type(name, (), {"apply": None})()
        assert quantised.is_quantised(layer, "weight") == expected
        assert quantised.can_dequantise(layer, "weight") != expected


def wide_flux():
    """Wide enough for blocks of 32 or 64 codes."""
    pipeline = tiny.make("flux")
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 32, "axes_dims_rope": (8, 8, 16), "num_layers": 1, "num_single_layers": 1}
    pipeline.transformer = type(pipeline.transformer).from_config(pipeline.transformer.config, **sizes).eval()
    return pipeline


def loader(folder, library):
    """What loads a Flux transformer through diffusers' quantiser. That of bitsandbytes insists on a GPU."""
    module, plain = require_module(library), wide_flux().transformer
    plain.save_pretrained(folder)
    if library == "optimum.quanto":
        return lambda: type(plain).from_pretrained(folder, quantization_config=diffusers.QuantoConfig("int8"))
    if library == "torchao.quantization":
        config = diffusers.TorchAoConfig(module.Int8WeightOnlyConfig())
        return lambda: type(plain).from_pretrained(folder, quantization_config=config, torch_dtype=torch.float32)
    writer, scheme = module.GGUFWriter(folder / "model.gguf", "flux"), module.GGMLQuantizationType.Q8_0
    for name, tensor in plain.state_dict().items():
        if tensor.dim() == 2 and ".attn." in name:
            writer.add_tensor(name, module.quants.quantize(tensor.numpy(), scheme), raw_dtype=scheme)
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = {"config": str(folder), "quantization_config": diffusers.GGUFQuantizationConfig(torch.float32)}
    return lambda: type(plain).from_single_file(str(writer.path), **options)


@pytest.mark.filterwarnings("ignore:.*Quanto.*deprecated")
@pytest.mark.parametrize("library", ["gguf", "optimum.quanto", "torchao.quantization"])
def test_a_transformer_that_diffusers_has_quantised_equals_peft(tmp_path, library):
    load, (_, inputs) = loader(tmp_path, library), denoiser_and_inputs("flux")
    model = load()
    assert quantised.is_quantised(model.transformer_blocks[0].attn.to_q, "weight")
    before = call(model, **inputs)
    reference = with_peft(load(), dora=() if library == "gguf" else ["default"], targets=ATTENTION)
    serving(model, lora.Adapter.from_peft(reference))
    assert torch.equal(call(model, **inputs), call(reference, **inputs))
    assert not torch.equal(call(model, **inputs), before)


def quantised_flux(kind):
    pipeline = wide_flux()
    QUANTISERS[kind](pipeline.transformer)
    pipeline.transformer.eval()
    return pipeline


@pytest.mark.parametrize("kind", ["nf4", "int8", "gguf", "quanto int8"])
def test_an_engine_takes_an_adapter_asleep_and_replay_is_exact(tmp_path, kind):
    trainer = quantised_flux(kind)
    fails_in_peft = kind in ("gguf", "int8")  # on a CPU its DoRA loses int8's scales in the first call
    with_peft(trainer.transformer, dora=() if fails_in_peft else ["default"], targets=ATTENTION)
    request = engines.request("flux", guided=False, steps=2)
    with rollout.Engine(functools.partial(quantised_flux, kind), device="cpu", sleep_dir=tmp_path) as engine:
        before = engine.generate(request)
        engine.sleep(2)
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=1))
        engine.wake()
        batch = engine.generate(request)
    assert not torch.equal(batch.final_latents, before.final_latents)
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)
