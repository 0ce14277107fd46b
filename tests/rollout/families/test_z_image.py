"""What is particular to Z-Image. The reference is the stock pipeline."""

import functools

import pytest
import torch

import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.devices import allocated
from tests.support.engines import PROMPTS, request, same
from tests.support.trainers import calls_of, distance, gradients, pair

NO_TEXT = dict.fromkeys(("negative_prompt", "max_sequence_length"))


def ask(inputs=None, **options):
    return request("z_image", inputs=inputs, **{"group_size": 1, "steps": 2} | options)


def texts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(length, 16, generator=generator) for length in lengths]


@pytest.mark.parametrize(
    ("made", "inputs"),
    [
        ({"shift": 6.0}, NO_TEXT | {"guidance_scale": None}),
        ({"dynamic": True}, {"guidance_scale": 0.5, "sigmas": [0.9, 0.2], "negative_prompt": ["dull", "grey"]}),
        ({}, {"cfg_normalization": 0.6, "cfg_truncation": 0.0}),
    ],
)
def test_variants_and_further_inputs(made, inputs):
    rollout.check_family(tiny.make("z_image", **made), ask(inputs))


def test_normalization_only_ever_shortens_a_prediction():
    engine = engines.engine("z_image")
    plain, loose, tight = (
        engine.generate(ask({"guidance_scale": 30.0, "cfg_normalization": most})) for most in (False, 99, True)
    )
    assert same(loose, plain)
    assert not same(tight, plain)


def test_rows_on_both_sides_of_the_truncation_share_one_call():
    engine, trainer = pair("z_image", batch_invariant=True)
    batch, calls = engine.generate(ask({"cfg_truncation": 0.1, "cfg_normalization": 0.6})), calls_of(trainer)
    for steps in ([[0], [0]], [[1], [0]], [[1], [1]]):
        log_probs = rollout.replay(trainer, batch, steps=steps)
        assert torch.equal(log_probs, batch.log_probs.gather(1, torch.tensor(steps)))
    assert [rows for _, rows in calls] == [4, 3, 2]


def test_a_detached_negative_side_changes_only_the_gradient():
    engine, trainer = pair("z_image")
    batch = engine.generate(ask())
    full, detached = (rollout.replay(trainer, batch, guidance=mode) for mode in ("full", "detached"))
    assert torch.equal(full, detached)
    assert distance(gradients(trainer, detached), gradients(trainer, full)) > 0.1


def test_lists_of_embeddings_need_no_text_encoder():
    whole, pipeline = engines.engine("z_image").generate(ask()), tiny.make("z_image")
    positive, negative = pipeline.encode_prompt(list(PROMPTS), negative_prompt=["blurry"] * 2, max_sequence_length=48)
    assert [len(one) for one in positive] == [23, 37]
    asked = ask(NO_TEXT | {"prompt_embeds": positive, "negative_prompt_embeds": negative[:1]}, prompts=None)
    rollout.check_family(tiny.make("z_image"), asked)
    pipeline.register_modules(text_encoder=None)
    engine = rollout.Engine(pipeline, device="cpu")
    torch.testing.assert_close(engine.generate(asked).latents, whole.latents)
    with pytest.raises(ValueError, match="no text encoder"):
        engine.generate(ask())


class Products(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.nn.functional.linear
        return function(*args, **kwargs or {})


@functools.cache
def wide():
    """Wide enough for kernels to block, with texts that the model pads to 32, 64 and 96 tokens beside an image's 64."""
    sizes = {"dim": 200, "n_heads": 5, "axes_dims": [8, 16, 16]}
    engine = rollout.Engine(tiny.make("z_image", **sizes), device="cpu", batch_invariant=True, max_batch_size=1)
    trainer = tiny.make("z_image", **sizes)
    engine.update_lora(weightsync.pack(trainer_for(trainer, "all-linear", lora_alpha=1), version=0))
    inputs = NO_TEXT | {"prompt_embeds": texts(1, 32, 50, 70), "guidance_scale": 0.0, "height": 24, "width": 28}
    batch = engine.generate(ask(inputs, prompts=None, window=(0, 1)))
    with torch.no_grad():
        alone = [rollout.replay(trainer, batch, samples=[row], moments=True).means for row in range(4)]
    return trainer, batch, torch.cat(alone)


@pytest.mark.parametrize(
    ("rows", "called"),
    [
        ([1, 0], 2),
        ([2, 2], 2),
        ([3, 0, 1, 2], 4),
        ([0, 3], 3),  # joined, the texts are as long as the images
        ([0, 2], 3),  # the longest text is as long as an image
    ],
)
def test_prompts_of_any_length_share_a_call_with_products_by_sample(rows, called):
    trainer, batch, alone = wide()
    calls = []
    hook = trainer.transformer.register_forward_hook(lambda _, __, output: calls.append(len(output[0])))
    with hook, torch.no_grad(), engines.always_by_row(), Products() as products:
        log_probs, means, _ = rollout.replay(trainer, batch, samples=rows, moments=True)
    assert torch.equal(log_probs, batch.log_probs[rows])
    assert torch.equal(means, alone[rows])
    layers = sum(isinstance(layer, torch.nn.Linear) for layer in trainer.transformer.modules())
    assert calls == [called]
    assert products.count == layers * called
    with torch.no_grad():
        assert torch.equal(rollout.replay(trainer, batch, samples=rows, moments=True).means, means)


def test_checkpoints_recompute_with_the_same_lengths():
    engine, trainer = pair("z_image", batch_invariant=True)
    batch = engine.generate(ask(window=(0, 1)))
    expected = gradients(trainer, rollout.replay(trainer, batch))
    trainer.transformer.enable_gradient_checkpointing()
    assert distance(gradients(trainer, rollout.replay(trainer, batch)), expected) < 1e-6


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"height": 18}, "height must be a multiple of 4"),
        ({"width": 132}, "width can be at most 128"),
        ({"max_sequence_length": 600}, "at most 544 tokens"),
        ({"cfg_normalization": "yes"}, "must be a finite number"),
        ({"prompt_embeds": texts(600)}, "at most 544 tokens"),
        ({"prompt_embeds": texts(0)}, "must be a list of tensors"),
        ({"prompt_embeds": texts(3)[0]}, "must be a list of tensors"),
        ({"prompt_embeds": [torch.ones(3, 8)]}, r"shape \(tokens, 16\)"),
        ({"negative_prompt_embeds": texts(3, 4), "negative_prompt": None}, "2 entries for 1 prompts"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(inputs, message):
    pipeline = tiny.make("z_image")
    for model in (pipeline.text_encoder, pipeline.transformer):
        model.register_forward_pre_hook(lambda *_: pytest.fail("a model ran"))
    with pytest.raises(ValueError, match=message):
        rollout.Engine(pipeline, device="cpu").generate(ask(inputs, prompts=None if "prompt_embeds" in inputs else "a"))


@pytest.mark.parametrize(
    ("offload", "level"),
    [
        ("model", 2),
        pytest.param("none", 1, marks=pytest.mark.soak),
        pytest.param("layerwise", 1, marks=pytest.mark.soak),
    ],
)
def test_the_rotary_tables_leave_the_device_at_sleep_and_a_file_replays(device, offload, level, tmp_path):
    before = allocated()
    engine = engines.engine("z_image", 0, device=device, offload=offload, sleep_dir=tmp_path, prompt_cache_bytes=0)
    batch = engine.generate(ask())
    engine.sleep(level, release_lora=True)
    assert allocated() == before
    engine.wake()
    assert same(engine.generate(ask()), batch)
    batch.save(tmp_path / "rollout")
    trainer = tiny.make("z_image")
    trainer_for(trainer)
    with torch.no_grad():
        log_probs = rollout.replay(trainer.transformer.to(device), rollout.Rollout.load(tmp_path / "rollout"))
    assert torch.equal(log_probs.cpu(), batch.log_probs)
