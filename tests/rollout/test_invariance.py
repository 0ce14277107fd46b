"""By default a sample's bits are its own, on the engine and on the trainer."""

import dataclasses
import functools
import threading

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.nn import functional
from torch.utils import checkpoint

import rollout
import weightsync
from rollout.sampling.invariance import by_row
from tests.support import engines, tiny
from tests.support.adapters import ATTENTION, trainer_for
from tests.support.engines import request, same
from tests.support.trainers import MODES, calls_of, distance, families_in_modes, gradients, pair, trained

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch")


def ask(name, **options):
    return request(name, **{"steps": 3, "group_size": 4 if name == "ddpm" else 2} | options)


def plainly(batch):
    """The same samples, as a trainer would see them if it knew nothing of invariance."""
    batch = batch[:]
    batch._samples = tuple(
        dataclasses.replace(one, spec=dataclasses.replace(one.spec, batch_invariant=False)) for one in batch._samples
    )
    return batch


@pytest.mark.parametrize(("name", "mode"), families_in_modes(every_family_in=["float32"]))
def test_any_batch_gives_the_same_bits_and_any_rows_replay_as_one(name, mode):
    engine, trainer = pair(name, **MODES[mode])
    whole = engine.generate(ask(name))
    with engines.always_by_row():
        assert same(engine.generate(ask(name), samples=range(1, 4)), whole[1:])

    other = {"seed": 1, "steps": 4, "window": (1, 3), "shared_noise": True, "eta": 0.5}
    other |= {} if name == "ddpm" else {"prompts": ["a fox in deep snow at night"]}
    pool = rollout.Rollout.concat([whole, engine.generate(ask(name, **other))])
    rows, steps = [5, 3, 0, 4], torch.tensor([[0], [2], [1], [0]])
    found = rollout.replay(trainer, pool, samples=rows, steps=steps, moments=True)
    assert torch.equal(found.log_probs, pool.log_probs[rows].gather(1, steps))
    plain = rollout.replay(trainer, plainly(pool), samples=rows, steps=steps, moments=True, rebatch=True)
    if mode == "float32":
        assert distance(gradients(trainer, found.log_probs), gradients(trainer, plain.log_probs)) < 1e-4
    else:  # a log-prob's gradient scales with x′ − μ, and where a step has little noise that is itself bf16's rounding
        weights = torch.randn(found.means.shape, generator=torch.Generator().manual_seed(0))
        assert distance(gradients(trainer, found.means * weights), gradients(trainer, plain.means * weights)) < 0.1


@pytest.mark.parametrize("name", ["ddpm", "sd35", "qwen"])
def test_it_is_the_plain_result_to_rounding(name):
    invariant, plain = (engines.engine(name, 0, batch_invariant=on).generate(ask(name)) for on in (True, False))
    torch.testing.assert_close(invariant.latents, plain.latents, rtol=1e-4, atol=1e-4)


@functools.cache
def wide_qwen():
    """Wide enough for kernels to block and thread, with prompts of every length about the image's 6 tokens."""
    sizes = {"attention_head_dim": 40, "num_attention_heads": 5, "axes_dims_rope": (8, 16, 16)}
    engine = rollout.Engine(tiny.make("qwen", **sizes), device="cpu", max_batch_size=5)
    trainer = tiny.make("qwen", **sizes)
    engine.update_lora(weightsync.pack(trainer_for(trainer, "all-linear", lora_alpha=1), version=0))
    generator, parts = torch.Generator().manual_seed(0), []
    for seed, mask in enumerate(["1", "111", "11111", "111111", "1111111", "0011", "1010110", "1" * 70]):
        inputs = {
            "prompt_embeds": torch.randn(1, len(mask), 16, generator=generator),
            "prompt_embeds_mask": torch.tensor([[int(bit) for bit in mask]]),
            "negative_prompt_embeds": torch.randn(1, 1 + seed % 3, 16, generator=generator),
            "negative_prompt": None,
        }
        parts.append(engine.generate(request("qwen", inputs=inputs, prompts=None, steps=3, seed=seed)))
    return trainer, rollout.Rollout.concat(parts)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 2)), min_size=1, max_size=7))
def test_prompts_of_any_length_and_mask_share_a_batch(cells):
    trainer, pool = wide_qwen()
    rows, steps = [row for row, _ in cells], torch.tensor([[step] for _, step in cells])
    with torch.no_grad():
        log_probs, means, _ = rollout.replay(trainer, pool, samples=rows, steps=steps, moments=True)
        alone = rollout.replay(trainer, pool, samples=rows[-1], steps=steps[-1], moments=True)
    assert torch.equal(log_probs, pool.log_probs[rows].gather(1, steps))
    assert torch.equal(means[-1:], alone.means)


def test_where_the_trainers_weights_lie_in_memory_changes_nothing():
    trainer, batch = tiny.make("sd35"), engines.engine("sd35").generate(request("sd35"))
    for layer in trainer.transformer.modules():
        if isinstance(layer, torch.nn.Linear):  # as they are when mapped from a file whose header has an odd length
            layer.weight.data = torch.cat([torch.zeros(1), layer.weight.flatten()])[1:].view_as(layer.weight)
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.soak), pytest.param(3, marks=pytest.mark.slow)])
def test_real_weights_at_any_thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        engine = rollout.Engine("google/ddpm-cifar10-32", device="cpu")
        trainer = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
        engine.update_lora(weightsync.pack(trainer_for(trainer, [*ATTENTION, "conv1"], lora_alpha=1), version=0))
        asked = rollout.Request(group_size=3, steps=2, seed=0, window=(0, 1))
        whole = engine.generate(asked)
        assert same(engine.generate(asked, samples=range(2, 3)), whole[2])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(rollout.replay(trainer, whole, samples=[2, 0]), whole.log_probs[[2, 0]])
    own, plain = (rollout.replay(trainer, one, moments=True, rebatch=True).means for one in (whole, plainly(whole)))
    assert not torch.equal(own, plain)  # so there was something to be invariant to


@pytest.mark.parametrize("name", ["sd35", "qwen", "wan22"])
def test_on_the_device(device, name):
    engine, trainer = pair(name, device=device, max_batch_size=3)
    batch = engine.generate(ask(name))
    steps = torch.tensor([[0], [2], [1]])
    log_probs = rollout.replay(trainer, batch, samples=[3, 0, 1], steps=steps.to(device))
    assert torch.equal(log_probs.cpu(), batch.log_probs[[3, 0, 1]].gather(1, steps))
    if (name, device) != ("qwen", "sim:0"):  # the simulated device has no complex conjugates
        assert gradients(trainer, log_probs).any()


def test_dora_keeps_its_identity_matrix_whole():
    engine, trainer = pair("sd35", config={"use_dora": True})
    batch = engine.generate(ask("sd35"))
    assert torch.equal(rollout.replay(trainer, batch, samples=[2, 1]), batch.log_probs[[2, 1]])
    with by_row(True), torch.profiler.profile() as profile:
        functional.linear(functional.linear(torch.eye(64), torch.ones(2, 64)), torch.ones(3, 2))
    assert sum(event.name == "aten::mm" for event in profile.events()) == 2


def test_attention_by_plain_products():
    def alter(models):
        models.unet.set_attn_processor(AttnProcessor())

    engine, trainer = pair("sd", alter=alter, max_batch_size=3)
    batch = engine.generate(ask("sd"))
    assert torch.equal(rollout.replay(trainer, batch, samples=[3, 0]), batch.log_probs[[3, 0]])


@pytest.mark.parametrize("function", [torch.sin, torch.cos, torch.exp, torch.log])
def test_the_functions_that_are_left_whole_treat_a_tail_like_the_rest(function):
    values = torch.rand(5000, generator=torch.Generator().manual_seed(0)) * 50
    assert torch.equal(function(values), torch.cat([function(part) for part in values.split(7)]))


def wrap_blocks(model, implementation):
    wrap = functools.partial(wrappers.checkpoint_wrapper, checkpoint_impl=implementation)
    blocks = set(model.transformer_blocks)
    wrappers.apply_activation_checkpointing(model, wrap, blocks.__contains__)
    model.img_in.register_forward_hook(lambda *call: call[2].requires_grad_())  # as reentrant checkpoints need


def reentrant(model):
    model.enable_gradient_checkpointing(lambda block, *args: checkpoint.checkpoint(block, *args, use_reentrant=True))
    model.img_in.register_forward_hook(lambda *call: call[2].requires_grad_())


CHECKPOINTS = {
    "diffusers": lambda model: model.enable_gradient_checkpointing(),
    "torch": lambda model: wrap_blocks(model, wrappers.CheckpointImpl.NO_REENTRANT),
    "both": lambda model: [CHECKPOINTS[kind](model) for kind in ("diffusers", "torch")],
    "reentrant": reentrant,
}


@pytest.mark.parametrize("mode", ["float32", "autocast"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints_recompute_as_they_computed_and_other_passes_are_unchanged(kind, mode):
    engine, trainer = pair("qwen", **MODES[mode])
    batch, model, generator = engine.generate(ask("qwen")), trainer.transformer, torch.Generator().manual_seed(0)
    inputs = {
        "hidden_states": torch.randn(5, 6, 16, generator=generator),
        "encoder_hidden_states": torch.randn(5, 9, 16, generator=generator),
        "timestep": torch.rand(5, generator=generator),
        "img_shapes": [[(1, 2, 3)]] * 5,
    }

    def run():
        own = model(**inputs).sample
        log_probs = rollout.replay(trainer, batch, samples=[3, 0], steps=[[1], [0]])
        own = own + model(**inputs).sample
        model.zero_grad()
        (own.square().mean() + log_probs.sum()).backward()
        return own, log_probs, torch.cat([weight.grad.flatten() for weight in trained(trainer)])

    untouched, originals = 2 * model(**inputs).sample, dict(vars(checkpoint.CheckpointFunction))
    expected = run()[2]
    CHECKPOINTS[kind](model)
    blocks = []
    model.transformer_blocks[0].attn.register_forward_pre_hook(lambda *_: blocks.append(1))
    own, log_probs, found = run()
    assert len(blocks) >= 8  # four passes, each recomputed
    assert torch.equal(own, untouched)
    assert torch.equal(log_probs, batch.log_probs[[3, 0], [1, 0]][:, None])
    assert distance(found, expected) < 1e-6  # only the order of summing differs
    assert dict(vars(checkpoint.CheckpointFunction)) == originals


def test_another_threads_checkpoint_is_left_alone():
    engine, trainer = pair("ddpm")
    batch, layer, outputs = engine.generate(ask("ddpm")), torch.nn.Linear(4, 4), []

    def meanwhile(*_):
        thread = threading.Thread(
            target=lambda: outputs.append(checkpoint.checkpoint(layer, torch.ones(3, 4), use_reentrant=False))
        )
        thread.start()
        thread.join()

    trainer.unet.register_forward_pre_hook(meanwhile)
    rollout.replay(trainer, batch, steps=0)
    outputs[0].sum().backward()  # which raises if it recomputes by row
    assert torch.equal(layer.weight.grad, torch.full((4, 4), 3.0))


def test_a_compiled_trainer_is_run_eagerly():
    engine, trainer = pair("sd35")
    batch, counter = engine.generate(ask("sd35")), CompileCounter()
    compiled = torch.compile(trainer.transformer, backend=counter)
    assert torch.equal(rollout.replay(compiled, batch, samples=[3, 0]), batch.log_probs[[3, 0]])
    assert counter.frame_count == 0


def test_predict_takes_any_rows_together_and_exactly():
    engine, trainer = pair("wan22", max_batch_size=1)
    batch, sigmas, calls = engine.generate(ask("wan22")), torch.tensor([0.95, 0.2, 0.9, 0.6]), calls_of(trainer)
    together = rollout.predict(trainer, batch, batch.final_latents, sigmas)
    assert calls == [("transformer", 2)] * 2 + [("transformer_2", 2)] * 2
    for row in range(4):
        assert torch.equal(
            rollout.predict(trainer, batch[row], batch[row].final_latents, sigmas[row])[0], together[row]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile": True}, "compile=True"),
        ({"fused_lora": True}, "fused_lora=True"),
        ({"backend": "vllm-omni"}, "vllm-omni"),
    ],
)
def test_it_is_refused_where_it_cannot_hold(options, message):
    with pytest.raises(ValueError, match=f"batch_invariant=True .*{message}"):
        engines.engine("ddpm", batch_invariant=True, **options)


def test_it_is_refused_without_a_family():
    with pytest.raises(ValueError, match="batch_invariant=True needs a model family"):
        rollout.Engine(diffusers.PNDMPipeline(**tiny.make("ddpm").components), device="cpu", batch_invariant=True)


@pytest.mark.parametrize("options", [{"compile": True}, {"fused_lora": True}])
def test_by_default_it_gives_way_to_kernels_of_their_own_and_replay_still_takes_one_batch(options, graphs):
    engine, trainer = pair("sd35", max_batch_size=1, **options)
    batch, calls = engine.generate(ask("sd35", window=(0, 1))), calls_of(trainer)
    assert not batch.exact
    torch.testing.assert_close(rollout.replay(trainer, batch, samples=[3, 0]), batch.log_probs[[3, 0]])
    assert calls == [("transformer", 4)]


def test_a_lone_process_replays_any_mix_and_runs_no_idle_expert():
    engine, trainer = pair("wan22")
    pool = rollout.Rollout.concat(engine.generate(ask("wan22", guided=on, window=(0, 1))) for on in (True, False))
    calls = calls_of(trainer)
    assert torch.equal(rollout.replay(trainer, pool, samples=[5, 0, 6]), pool.log_probs[[5, 0, 6]])
    assert calls == [("transformer", 2), ("transformer", 1), ("transformer", 1)]
