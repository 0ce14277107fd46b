import pytest
import torch
import transformers
from torch import nn

import lora
from tests.support.adapters import call, serving, with_peft
from tests.support.devices import counted

TOKENS = torch.tensor([[1, 5, 9, 3, 7, 2]])
STACKED = ["experts.gate_up_proj", "experts.down_proj"]


def stacked(kind="qwen"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
    sizes |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.5}
    if kind == "transposed":
        return transformers.GptOssModel(transformers.GptOssConfig(num_local_experts=3, intermediate_size=24, **sizes))
    return transformers.Qwen3MoeModel(transformers.Qwen3MoeConfig(num_experts=3, moe_intermediate_size=24, **sizes))


class Routed(nn.Module):
    """Experts as modules of their own. The last is never chosen."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(3))

    def forward(self, x):
        return torch.cat([self.experts[number](part) for number, part in enumerate(x.chunk(2))])


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(3, 5, 4))

    def forward(self, x):
        return (x @ self.stack.mT).sum(0)


def test_separate_experts_equal_peft():
    model, x = Routed(), torch.randn(4, 4)
    reference = with_peft(model, r"experts\.\d\.0")
    serving(model, lora.Adapter.from_peft(reference))
    assert torch.equal(call(model, x), call(reference, x))


@pytest.mark.filterwarnings("ignore:Unsupported layer type", "ignore:The following")
@pytest.mark.parametrize("kind", ["qwen", "transposed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("parameters", [STACKED, STACKED[::-1], STACKED[:1], STACKED[1:]])
def test_stacked_experts_equal_peft_live_and_from_files(parameters, dtype, kind, tmp_path):
    import peft

    model = stacked(kind).to(dtype).eval()
    base, keys = call(model, TOKENS), list(model.state_dict())
    patterns = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"gate_up_proj": 3}}
    reference = with_peft(model, ["q_proj"], target_parameters=parameters, **patterns)
    expected, adapter = call(reference, TOKENS), lora.Adapter.from_peft(reference)
    reference.save_pretrained(tmp_path / "theirs")
    adapter.save(tmp_path / "ours")
    for one in (adapter, lora.Adapter.load(tmp_path / "theirs"), lora.Adapter.load(tmp_path / "ours")):
        manager = serving(model, one)
        assert torch.equal(call(model, TOKENS), expected)
        assert one.digest == adapter.digest
        assert list(model.state_dict()) == keys
        manager.detach()
    assert torch.equal(call(model, TOKENS), base)
    assert torch.equal(
        call(peft.PeftModel.from_pretrained(model, tmp_path / "ours", torch_device="cpu"), TOKENS), expected
    )


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_idle_experts_do_no_work_for_lora(sim):
    model, x = nn.Sequential(Bank()), torch.randn(2, 4).to(sim)
    reference = with_peft(model, [], target_parameters=["0.stack"])
    model.to(sim)
    base = counted(lambda: call(model, x))
    manager = serving(model, lora.Adapter.from_peft(reference))
    torch.testing.assert_close(call(model, x).cpu(), call(reference, x.cpu()))
    manager.deactivate()
    assert counted(lambda: call(model, x)) == base


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_stacked_experts_under_sequential_offload_and_compile(device):
    import accelerate

    model, compiled, x = nn.Sequential(Bank()), nn.Sequential(Bank()), torch.randn(2, 4)
    compiled.load_state_dict(model.state_dict())
    reference = with_peft(model, [], target_parameters=["0.stack"])
    accelerate.cpu_offload(model, torch.device(device))
    serving(model, lora.Adapter.from_peft(reference))
    serving(compiled, lora.Adapter.from_peft(reference))
    for _ in range(2):
        torch.testing.assert_close(call(model, x.to(device)).cpu(), call(reference, x))
    torch.testing.assert_close(call(torch.compile(compiled, backend="eager"), x), call(reference, x))


def test_stacked_factors_without_their_config_are_refused():
    tensors = {"0.lora_A.weight": torch.ones(6, 4), "0.lora_B.weight": torch.ones(5, 6)}
    with pytest.raises(lora.AdapterError, match="target_parameters"):
        serving(nn.Sequential(Bank()), lora.Adapter.from_state_dict(tensors))
