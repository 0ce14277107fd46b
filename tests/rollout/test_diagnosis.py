"""Each way in which a trainer can differ is named, by `diagnose` and by the first replay, and nothing else is."""

import contextlib
import copy
import re
import warnings

import diffusers
import peft
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import ATTENTION, randomise, trainer_for
from tests.support.devices import counted
from tests.support.engines import request
from tests.support.trainers import pair, trained

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "ignore:the trainer's model has dropout")
ASK = {"steps": 3, "window": (0, 2)}


def made(name="sd35", ask=None, **options):
    engine, trainer = pair(name, **options)
    return trainer.transformer, engine.generate(request(name, **ASK | (ask or {})))


def other_weights():
    model, batch = made()
    model.proj_out.weight.data[0, 0] += 0.1
    return model, batch


def other_dtype():
    model, batch = made()
    for name, weight in model.named_parameters():
        weight.data = weight.data if "lora_" in name else weight.data.bfloat16()
    return model, batch


def cast_after_the_push():
    model, batch = made()
    for name, weight in model.named_parameters():
        weight.data = weight.data.bfloat16() if "lora_" in name else weight.data
    return model, batch


def narrowed_norms():
    model, batch = made("wan", dtype=torch.bfloat16, upcast=False)
    return model.bfloat16(), batch


def own_autocast():
    model, batch = made()
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    return model, batch


def trained_norm():
    model, batch = made()
    model.transformer_blocks[0].attn.norm_q.weight.requires_grad_().data += 0.5
    return model, batch


def second_adapter():
    model, batch = made()
    model.add_adapter("style", peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "style"])
    return model, batch


def dropout():
    model, batch = made(config={"lora_dropout": 0.5})
    return model.train(), batch


def compiled():
    model, batch = made(batch_invariant=False)
    torch.compiler.reset()

    def rounding_otherwise(graph, inputs):
        return lambda *args: [one * (1 + 2**-10) for one in graph(*args)]

    return torch.compile(model, backend=rounding_otherwise), batch


def cut_batch():
    # The batch reaches the result, as kernels let it on any processor and at any size.
    def leak(_, __, output):
        return output + 1e-3 * len(output)

    engine, trainer = pair(
        "sd35", batch_invariant=False, alter=lambda models: models.transformer.proj_out.register_forward_hook(leak)
    )
    return trainer.transformer, engine.generate(request("sd35", **ASK))[[2, 0]]


def guessed_scale():
    engine, trainer = pair("sd35")
    bare = lora.Adapter.from_state_dict(peft.get_peft_model_state_dict(trainer.transformer))
    engine.update_lora(weightsync.pack(bare, version=1))
    return trainer.transformer, engine.generate(request("sd35", **ASK))


def one_expert_pushed():
    engine, trainer = pair("wan22")
    adapter = lora.Adapter.from_peft(trainer.transformer, component="transformer")
    engine.update_lora(weightsync.pack(adapter, version=1))
    return trainer, engine.generate(request("wan22"))


def attention_backend():
    model, batch = made("flux", ask={"group_size": 8})  # only rounding differs, and few log-probs show that
    for module in model.modules():
        if hasattr(module, "processor"):
            module.processor._attention_backend = diffusers.AttentionBackendName._NATIVE_MATH
    return model, batch


# The planted fault, what `diagnose` says, and what the first replay says.
FAULTS = [
    (other_weights, r"other base weights: .* transformer\.proj_out\.weight$", "other base weights"),
    (guessed_scale, "a guessed scale", None),
    (one_expert_pushed, "transformer_2 has 'default' too, and the push left that out", None),
    (other_dtype, "another dtype: bfloat16 on the trainer and float32 on the engine", None),
    (narrowed_norms, "another dtype: bfloat16 on the trainer and float32 on the engine, in transformer.scale_sh", None),
    (cast_after_the_push, "adapter in bfloat16, and the engine was given it in float32", None),
    (own_autocast, "autocast='bfloat16'", None),
    (trained_norm, "trained parameters outside the adapter .*norm_q.weight", None),
    (second_adapter, "second active adapter", None),
    (lambda: made(ask={"lora_scale": 0.25}), "lora_scale=0.25", None),
    (dropout, "dropout", None),
    (compiled, "compilation", None),
    (cut_batch, "cut batch: 2 of the 4", None),
    (attention_backend, "attention code: .*_native_math", None),
]


@pytest.mark.parametrize(("plant", "cause", "warning"), FAULTS, ids=[cause[:24] for _, cause, _ in FAULTS])
def test_a_fault_is_named_and_is_the_only_one(plant, cause, warning):
    model, batch = plant()
    with pytest.raises(rollout.ReplayMismatch, match=warning or cause):
        rollout.replay(model, batch)
    with pytest.warns(rollout.ReplayMismatch, match=warning or cause) as caught:
        gap = (rollout.replay(model, batch, on_mismatch="warn") - batch.log_probs).abs().max().item()
    assert [one.filename for one in caught if one.category is rollout.ReplayMismatch] == [__file__]
    rollout.replay(model, batch, on_mismatch="warn")  # one warning is enough
    with pytest.raises(rollout.ReplayMismatch):
        rollout.replay(model, batch)
    diagnosis = rollout.diagnose(model, batch)
    assert diagnosis.gap > 0
    assert diagnosis.gap == gap or plant in (dropout, compiled)
    assert len(diagnosis.causes) == 1, diagnosis.causes
    assert re.search(cause, diagnosis.causes[0]), diagnosis.causes


@pytest.mark.parametrize("name", ["ddpm", "sdxl", "qwen", "wan22"])
def test_an_exact_trainer_has_no_causes(name):
    engine, trainer = pair(name, max_batch_size=3)
    assert rollout.diagnose(trainer, engine.generate(request(name))) == rollout.Diagnosis(0.0, [])


def test_another_adapter_is_named_by_diagnose_and_is_no_surprise_to_replay():
    model, batch = made()
    randomise(model, seed=5)
    rollout.replay(model, batch)
    (cause,) = rollout.diagnose(model, batch).causes
    assert f"another adapter digest: version 0 was {batch.digest}" in cause
    assert lora.Adapter.from_peft(model).digest in cause


def test_a_trainer_that_applies_the_scale_is_not_blamed_for_it():
    model, batch = made(ask={"lora_scale": 0.5})
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)
    assert rollout.diagnose(model, batch).gap == 0
    model.proj_out.bias.data += 0.1
    (cause,) = rollout.diagnose(model, batch).causes
    assert "other base weights" in cause


def test_what_is_not_known_is_said_to_be_so():
    model, batch = made()
    model.proj_out.register_forward_hook(lambda *call: call[2] + 0.1)
    (cause,) = rollout.diagnose(model, batch).causes
    assert cause.startswith("none is known")


@contextlib.contextmanager
def one_value_changed(model):
    weight = [weight for weight in model.parameters() if weight.requires_grad][-1]
    before = weight.detach().clone()
    weight.data[-1, -1] += 1
    yield
    weight.data.copy_(before)


@contextlib.contextmanager
def ema_swapped_in(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    own = [weight.data for weight in weights]
    for weight in weights:
        weight.data = weight.data * 0.9
    lora.Adapter.from_peft(model)
    yield
    for weight, data in zip(weights, own, strict=True):
        weight.data = data


@contextlib.contextmanager
def another_adapter_instead(model):
    model.add_adapter("old", peft.LoraConfig(r=2, target_modules=ATTENTION))
    model.set_adapter("old")
    yield
    model.set_adapter("default")


@pytest.mark.parametrize("snapshot", ["here", "elsewhere"])
@pytest.mark.parametrize(
    "off_policy", [one_value_changed, ema_swapped_in, another_adapter_instead, lambda model: model.disable_adapter()]
)
def test_off_policy_replays_neither_raise_nor_use_up_the_check(off_policy, snapshot):
    model, batch = other_weights()
    model = model if snapshot == "here" else copy.deepcopy(model)  # as on a rank that never calls from_peft
    with off_policy(model):
        rollout.replay(model, batch)
    rollout.replay(model, batch, rebatch=True)
    rollout.replay(model, batch, guidance="off")
    with pytest.raises(rollout.ReplayMismatch):
        rollout.replay(model, batch, guidance="detached")


def test_each_version_is_checked_and_later_epochs_are_not():
    engine, trainer = pair("sd35")
    optimiser = torch.optim.Adam(trained(trainer), lr=1e-2, fused=True)
    for version in (0, 1, 2):
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=version))
        batch = engine.generate(request("sd35", **ASK))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", rollout.ReplayMismatch)
            for _ in range(2):
                rollout.replay(trainer, batch, on_mismatch="warn").sum().backward()
                optimiser.step()
        assert sum(f"version {version}" in str(one.message) for one in caught) == (version > 0)
        trainer.transformer.proj_out.bias.data += 0.1


def test_a_snapshot_with_a_text_encoder_is_recognised_in_the_denoiser_alone():
    trainer_for(pipeline := tiny.make("sd3"))
    randomise(peft.get_peft_model(pipeline.text_encoder, peft.LoraConfig(r=2, target_modules=["q_proj"])))
    engine = engines.engine("sd3")
    engine.update_lora(weightsync.pack(lora.Adapter.from_peft(pipeline), version=0))
    batch = engine.generate(request("sd3", **ASK))
    pipeline.transformer.proj_out.bias.data += 0.1
    with pytest.raises(rollout.ReplayMismatch):
        rollout.replay(pipeline.transformer, batch)
    (cause,) = rollout.diagnose(pipeline.transformer, batch).causes
    assert "other base weights" in cause


def test_a_snapshot_in_another_dtype():
    engine, trainer = pair("sd35")
    engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer, dtype=torch.bfloat16), version=1))
    with pytest.raises(rollout.ReplayMismatch, match="adapter in float32, and the engine was given it in bfloat16"):
        rollout.replay(trainer, engine.generate(request("sd35", **ASK)))


def test_a_rollout_that_is_not_exact_says_so_and_never_warns():
    model, batch = made(fused_lora=True, dtype=torch.bfloat16)
    assert not torch.equal(rollout.replay(model, batch), batch.log_probs)
    (cause,) = rollout.diagnose(model, batch).causes
    assert "fused_lora=True" in cause


def test_the_check_reads_from_the_device_once(sim):
    model, batch = made(device=sim)

    def reads():
        return counted(lambda: rollout.replay(model, batch)).to_host_copies

    with ema_swapped_in(model):
        assert reads() == 1
    assert [reads(), reads()] == [1, 0]


def test_a_replay_that_has_passed_does_not_vouch_for_a_later_rollout():
    engine, trainer = pair("sd35")
    rollout.replay(trainer, engine.generate(request("sd35", **ASK)))
    trainer.transformer.proj_out.bias.data += 0.1
    with pytest.raises(rollout.ReplayMismatch, match="other base weights"):
        rollout.replay(trainer, engine.generate(request("sd35", **ASK)))


def test_a_replay_that_has_passed_does_not_vouch_for_another_size_of_batch():
    def leak(_, __, output):
        return output + 1e-2 * len(output)

    engine, trainer = pair("sd35", alter=lambda models: models.transformer.proj_out.register_forward_hook(leak))
    batch = engine.generate(request("sd35", **ASK))
    rollout.replay(trainer, batch)
    with pytest.raises(rollout.ReplayMismatch, match="differ by"):
        rollout.replay(trainer, batch, samples=[2, 0])


@pytest.mark.parametrize(("dtype", "small", "large"), [(torch.float32, 2e-6, 1e-2), (torch.bfloat16, 1e-2, 1)])
def test_only_a_gap_of_the_size_of_rounding_with_no_cause_is_a_warning(dtype, small, large):
    def shifted(by):
        model, batch = made(dtype=dtype)
        model.proj_out.register_forward_hook(lambda *call: call[2] + by)
        return model, batch

    model, batch = shifted(small)
    with pytest.warns(rollout.ReplayMismatch, match="size of rounding.*lorasync check"):
        rollout.replay(model, batch)
    rollout.replay(model, batch)
    with pytest.raises(rollout.ReplayMismatch, match='on_mismatch="warn"'):
        rollout.replay(*shifted(large))
    model, batch = made(dtype=dtype)
    model.proj_out.bias.data += small
    with pytest.raises(rollout.ReplayMismatch, match="other base weights"):
        rollout.replay(model, batch)


def test_on_mismatch_takes_only_its_two_values():
    with pytest.raises(ValueError, match="on_mismatch must be 'raise' or 'warn', not 'ignore'"):
        rollout.replay(*made(), on_mismatch="ignore")
