"""Outside the window an engine may approximate. Inside it nothing changes."""

import copy
import threading
from unittest import mock

import diffusers
import peft
import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.devices import allocated
from tests.support.engines import FAMILIES, adapter, request, same
from tests.support.needs import soak_unless
from tests.support.trainers import pair

pytestmark = pytest.mark.slow

FOLD = ["fold"]
ASK = request("sd35", window=(1, 2))


def assert_rounding(one, other):
    torch.testing.assert_close(one.final_latents, other.final_latents, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", soak_unless(FAMILIES, lambda name: name in (*engines.FEW, "sdxl", "flux", "ltx2")))
def test_folding_moves_samples_by_rounding_and_replay_is_exact(name):
    trainer, ask = tiny.make(name), request(name, steps=3, window=(1, 2), group_size=1, decode=False)
    update = weightsync.pack(trainer_for(trainer), version=0)
    plain, quick = engines.engine(name), engines.engine(name, shortcuts=FOLD)
    for engine in (plain, quick):
        engine.update_lora(update)
    batch = quick.generate(ask)
    assert quick.status()["folded_bytes"] > 0
    assert_rounding(batch, plain.generate(ask))
    assert rollout.replay(trainer, batch).equal(batch.log_probs)


def test_with_every_step_in_the_window_only_the_decoder_is_compiled(graphs):
    ask, quick = request("sd35", steps=20), engines.engine("sd35", 0, shortcuts=True)
    assert same(quick.generate(ask), engines.engine("sd35", 0).generate(ask))
    assert (quick.status()["folded_bytes"], graphs.frame_count) == (0, 1)


def test_the_folded_copy_follows_pushes_scales_stacks_and_weights():
    plain, quick = engines.engine("sd35", 0), engines.engine("sd35", 0, shortcuts=FOLD)
    moved = copy.deepcopy(tiny.make("sd35").transformer)
    for weight in moved.parameters():
        weight.data *= 1.1
    steps = [
        (lambda one: None, {}),
        (lambda one: one.update_lora(weightsync.pack(adapter("sd35", 1), version=1)), {}),
        (lambda one: None, {"lora_scale": 0.5}),
        (lambda one: None, {"adapter": None}),
        (lambda one: one.update_lora(weightsync.pack(adapter("sd35", 2), version=0, name="b")), {"adapter": "b"}),
        (lambda one: None, {"adapter": {"policy": 1, "b": 2}}),
        (
            lambda one: one.update_weights(weightsync.pack_weights(moved.requires_grad_(), version=0)),
            {"adapter": {"policy": 1, "b": 2}},
        ),
    ]
    last = None
    for change, options in steps:
        change(plain), change(quick)
        ask = request("sd35", window=(1, 2), **options)
        batch = quick.generate(ask)
        assert_rounding(batch, plain.generate(ask))
        assert last is None or (batch.final_latents - last.final_latents).abs().max() > 2e-3
        last = batch


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_folded_copy(device, level, tmp_path):
    before = allocated()
    engine = engines.engine("sd35", 0, device=device, shortcuts=FOLD, sleep_dir=tmp_path)
    expected = engine.generate(ASK)
    assert engine.status()["folded_bytes"] > 0
    engine.sleep(level, release_lora=True)
    assert (allocated(), engine.status()["folded_bytes"]) == (before, 0)
    engine.wake()
    assert same(engine.generate(ASK), expected)


@pytest.mark.parametrize("names", [FOLD, ["fold", "compile"]])
def test_hooks_and_switches_that_come_after_the_first_request_hold_at_every_step(names, graphs):
    ask, seen, batches = request("sdxl", window=(1, 2), guided=False), [], []
    for shortcuts in (False, names):
        pipeline = tiny.make("sdxl")
        engine = rollout.Engine(pipeline, device="cpu", shortcuts=shortcuts)
        engine.update_lora(weightsync.pack(adapter("sdxl"), version=0))
        engine.generate(ask)
        pipeline.enable_freeu(0.9, 0.2, 1.3, 1.4)
        for module in (
            pipeline.unet.mid_block,
            pipeline.unet.down_blocks[1].attentions[0].transformer_blocks[0].attn1.to_q,
        ):
            module.register_forward_hook(lambda *_: seen.append(None))
        batches.append(engine.generate(ask))
    assert_rounding(*batches)
    assert len(seen) == 2 * 2 * ask.steps


@pytest.mark.parametrize("doras", [(True, False), (False, True), (True, True)])
def test_a_stack_with_dora_is_the_same_model_folded(doras):
    plain, quick = engines.engine("sd35"), engines.engine("sd35", shortcuts=FOLD)
    for name, dora in zip("ab", doras, strict=True):
        config = peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False, use_dora=dora)
        model = peft.get_peft_model(tiny.make("sd35").transformer, config)
        for engine in (plain, quick):
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(model), version=0, name=name))
    ask = request("sd35", window=(1, 2), adapter={"a": 1, "b": 1})
    assert_rounding(quick.generate(ask), plain.generate(ask))
    assert quick.status()["folded_bytes"] > 0


def test_a_block_that_its_owner_compiled_stays_compiled():
    pipeline, runs = tiny.make("sd35"), []
    engine = rollout.Engine(pipeline, device="cpu", shortcuts=FOLD)
    block = pipeline.transformer.transformer_blocks[0]
    with mock.patch("torch.compile", lambda call: lambda *args, **kwargs: runs.append(None) or call(*args, **kwargs)):
        block.compile()
    engine.generate(ASK)
    assert len(runs) == ASK.steps


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "cache compile fold merge"), ({"compile": True}, "cache merge"), ({"offload": "model"}, "cache")],
)
def test_true_means_all_that_suit_the_engine(options, expected):
    assert engines.engine("ddpm", shortcuts=True, **options).status()["shortcuts"] == expected.split()


def test_compiled_blocks_outlast_pushes_and_sleeps(graphs):
    plain, quick = engines.engine("sd35", 0), engines.engine("sd35", 0, shortcuts=["fold", "compile"])
    quick.generate(ASK)
    first = graphs.frame_count
    for version in (1, 2):
        quick.sleep()
        for engine in (plain, quick):
            engine.update_lora(weightsync.pack(adapter("sd35", version, r=4 * version), version=version))
        quick.wake()
        assert_rounding(quick.generate(ASK), plain.generate(ASK))
    assert graphs.frame_count == first > 0


@pytest.mark.parametrize("block", [0, 1])
def test_compiled_blocks_take_an_adapter_that_comes_later_and_to_one_of_them(block, graphs):
    plain, quick = engines.engine("wan"), engines.engine("wan", shortcuts=["compile"])
    ask = request("wan", window=(0, 0), decode=False)
    before = quick.generate(ask)
    config = peft.LoraConfig(target_modules=[f"blocks.{block}.attn1.to_v"], lora_alpha=64, init_lora_weights=False)
    pushed = lora.Adapter.from_peft(peft.get_peft_model(tiny.make("wan").transformer, config))
    for engine in (plain, quick):
        engine.update_lora(weightsync.pack(pushed, version=0))
    batch = quick.generate(ask)
    assert_rounding(batch, plain.generate(ask))
    assert (batch.final_latents - before.final_latents).abs().max() > 2e-3


def test_kinds_of_block_times_shapes_may_pass_the_compilers_usual_limit(graphs):
    engine = engines.engine("sd35", shortcuts=["compile"])
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for size in (1, 2):
            engine.generate(request("sd35", prompts=["a"], group_size=size, window=(0, 0), decode=False))
    assert (graphs.frame_count, engine.status()["shortcuts"]) == (4, ["compile"])


def test_a_hook_on_all_modules_sees_every_call(graphs):
    plain = engines.engine("sd35", 0, batch_invariant=False)  # so that both decode in batches
    quick = engines.engine("sd35", 0, shortcuts=["fold", "compile"])
    plain.generate(ASK), quick.generate(ASK)
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        for engine in (plain, quick):
            engine.generate(ASK)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert seen.count("JointTransformerBlock") == 2 * 2 * ASK.steps


def test_a_machine_that_cannot_compile_goes_on_without(monkeypatch, caplog):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", mock.Mock(side_effect=OSError("no compiler")))
    batch = engines.engine("sd35", 0, shortcuts=["fold", "compile"]).generate(ASK)
    assert same(batch, engines.engine("sd35", 0, shortcuts=FOLD).generate(ASK))
    assert caplog.text.count("go on without compiling") == 1


def test_all_of_them_with_the_real_compiler(caplog):
    trainer, ask = tiny.make("wan"), request("wan", steps=20, window=(8, 10), group_size=1)
    update = weightsync.pack(trainer_for(trainer), version=0)
    batches = []
    for shortcuts in (True, ["cache"]):
        engine = engines.engine("wan", shortcuts=shortcuts)
        engine.update_lora(update)
        batches.append(engine.generate(ask))
    assert "without compiling" not in caplog.text
    assert_rounding(*batches)
    assert rollout.replay(trainer, batches[0]).equal(batches[0].log_probs)


def test_the_cache_skips_calls_stays_near_and_leaves_replay_exact():
    name = "sd35"
    pipeline, calls, ask = tiny.make(name), [], request(name, steps=24, window=(8, 10), shared_noise=True)
    pipeline.transformer.register_forward_hook(lambda *_: calls.append(None))
    batch = rollout.Engine(pipeline, device="cpu", shortcuts=["cache"]).generate(ask)
    assert len(calls) == 24 - 3 - 6  # steps 2, 4 and 6; then 12 to 22
    assert rollout.replay(tiny.make(name), batch).equal(batch.log_probs)
    plain = engines.engine(name).generate(ask).final_latents
    assert 0 < (batch.final_latents - plain).norm() < 0.5 * (plain[0] - plain[1]).norm()


def test_the_cache_is_right_where_predictions_lie_on_a_line():
    """A noise model with random weights is chaotic, so nearness says nothing there. The benchmark has a trained one."""
    batches, calls = [], []

    def on_a_line(self, latents, timestep, **_):
        calls.append(None)
        return (torch.linspace(-1, 1, latents.shape[-1]) * timestep.view(-1, 1, 1, 1) / 1000 + 0 * latents,)

    with mock.patch("diffusers.UNet2DModel.forward", on_a_line):
        for shortcuts in (False, ["cache"]):
            batches.append(
                engines.engine("ddpm", shortcuts=shortcuts).generate(request("ddpm", steps=24, window=(8, 10)))
            )
    assert len(calls) == 24 + 15
    assert_rounding(*batches)


def test_the_cache_leaves_a_short_schedule_and_a_tail_alone():
    plain, quick = engines.engine("sd35"), engines.engine("sd35", shortcuts=["cache"])
    for ask in (request("sd35", steps=4, window=(0, 1)), request("sd35", steps=20, window=(1, 3), tail_steps=8)):
        assert same(quick.generate(ask), plain.generate(ask))


@pytest.mark.parametrize("name", ["sd35", "qwen"])
def test_requests_share_the_steps_outside_their_windows_and_keep_their_own_batches(name):
    pipeline, trainer, rows, gate = tiny.make(name), tiny.make(name), [], threading.Event()
    engine = rollout.Engine(pipeline, device="cpu", shortcuts=["merge"], max_batch_size=4, batch_invariant=False)
    plain = engines.engine(name, max_batch_size=4)
    same_for_all = {"steps": 3, "guided": False}
    asks = [
        request(name, prompts=["a"], group_size=1, window=(0, 1), seed=0, **same_for_all),
        request(name, prompts=["a cat"], group_size=4, window=(0, 1), seed=1, **same_for_all),  # too many to join
        request(name, prompts=["a dog or two"], group_size=1, seed=2, **same_for_all),  # all in the window
        request(name, prompts=["two dogs"], group_size=2, window=(1, 2), seed=3, **same_for_all),
    ]
    pipeline.transformer.proj_out.register_forward_hook(
        lambda _, inputs, __: gate.wait() and rows.append(len(inputs[0]))
    )
    pending = [engine.submit.generate(ask) for ask in (request(name, steps=2), *asks)]
    gate.set()
    batches = [one.result() for one in pending][1:]
    assert rows[-11:] == [1, 2, 2, 1, 3, 4, 4, 4, 1, 1, 1]
    for ask, batch in zip(asks, batches, strict=True):
        assert rollout.replay(trainer, batch).equal(batch.log_probs)
        assert_rounding(batch, plain.generate(ask))


@pytest.mark.parametrize("name", ["sd35", pytest.param("qwen", marks=pytest.mark.soak)])
def test_requests_share_folded_and_compiled_steps_and_their_windows_replay_in_any_minibatch(name, graphs):
    engine, trainer = pair(name, shortcuts=["fold", "compile"], batch_invariant=True)
    asks = [request(name, False, window=window, seed=seed) for seed, window in enumerate([(0, 2), (1, 3), (2, 4)])]
    pool = rollout.Rollout.concat(pending.result() for pending in [engine.submit.generate(ask) for ask in asks])
    assert engine.status()["folded_bytes"] > 0
    assert graphs.frame_count > 1
    for rows in ([11, 0, 5], [6], [3, 9]):
        assert rollout.replay(trainer, pool, samples=rows).equal(pool.log_probs[rows])


def test_batch_invariance_holds_with_the_cache():
    ask = request("sd35", steps=20, window=(6, 8))
    whole, cut = (engines.engine("sd35", 0, shortcuts=["cache"], max_batch_size=most).generate(ask) for most in (4, 1))
    assert same(whole, cut)
    assert not same(whole, engines.engine("sd35", 0, batch_invariant=True).generate(ask))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shortcuts": "fold"}, "True, False or a list of some of"),
        ({"shortcuts": ["teacache"]}, "not .*teacache"),
        ({"shortcuts": 1}, "True, False or a list"),
        ({"shortcuts": ["compile"], "offload": "model"}, "'compile' cannot go with offloading"),
        ({"shortcuts": FOLD, "compile": True}, "'fold' cannot go with compile=True"),
        ({"shortcuts": True, "backend": "vllm-omni"}, "need the diffusers back end"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        engines.engine("sd35", **options)


def test_they_are_refused_without_a_family():
    with pytest.raises(ValueError, match="shortcuts=True needs a model family"):
        rollout.Engine(diffusers.PNDMPipeline(**tiny.make("ddpm").components), device="cpu", shortcuts=True)
