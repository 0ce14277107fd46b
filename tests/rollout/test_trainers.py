"""What real trainers do around `replay`: widen outputs, autocast, set switches, pick steps, and change guidance."""

import contextlib
import gc
import itertools
import types
from pathlib import Path

import diffusers
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.nn.attention import SDPBackend, sdpa_kernel

import rollout
from rollout.backends.diffusers.loading import load_pipeline
from rollout.families.models.ddpm import Ddpm
from rollout.result.rollout import samples_of
from rollout.sampling import precision
from rollout.sampling.precision import Precision
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.engines import FAMILIES, request
from tests.support.needs import soak_unless
from tests.support.trainers import calls_of, distance, gradients, pair, trained

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch")


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["sdxl", "sd35", "flux", "qwen", "wan22"])
def test_guidance_under_accelerate(accelerator, name, dtype):
    engine, trainer = pair(name, dtype, autocast="bfloat16")
    batch = engine.generate(request(name, steps=3))
    vars(trainer).update({key: accelerator.prepare(model) for key, model in vars(trainer).items()})
    with accelerator.autocast():
        assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)


def test_a_file_of_format_1_combines_guidance_in_bf16_as_it_was_made(accelerator):
    """It was made on another processor, so the reference is its arithmetic, written out."""
    batch = rollout.Rollout.load(Path(__file__).parents[1] / "stored/1/autocast.safetensors")
    trainer_for(pipeline := tiny.make("sd3"))
    model, x, given = pipeline.transformer, batch.latents[:, 0], batch.conditioning[0]
    text, pooled = (
        torch.stack([given[f"negative_{name}"]] * 2 + [given[name]] * 2)
        for name in ("prompt_embeds", "pooled_prompt_embeds")
    )
    with torch.autocast("cpu"):
        negative, positive = model(torch.cat([x, x]), text, pooled, torch.full((4,), 1000.0)).sample.chunk(2)
    expected = (negative + 3.0 * (positive - negative)).float()
    assert torch.equal(rollout.predict(model, batch, x, 1.0), expected)
    assert torch.equal(rollout.predict(accelerator.prepare(model), batch, x, 1.0), expected)


def test_a_denoiser_that_gives_float32_itself_is_not_narrowed():
    def alter(models):
        models.transformer.proj_out.register_forward_hook(lambda *call: call[2].float() * 1.001)

    engine, trainer = pair("sd35", alter=alter, autocast="bfloat16")
    batch = engine.generate(request("sd35", steps=3))
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)


def test_the_callers_autocast_keeps_no_stale_weights_for_us_nor_ours_for_it(accelerator):
    engine, trainer = pair("sd35", autocast="bfloat16")
    batch, model = engine.generate(request("sd35", window=(0, 1))), accelerator.prepare(trainer.transformer)
    optimiser = torch.optim.SGD(trained(trainer), lr=10)
    with torch.autocast("cpu"):
        with torch.no_grad():
            rollout.replay(model, batch)
        rollout.replay(model, batch).sum().backward()
        assert all(weight.grad is not None for weight in trained(trainer))
        layer = model.transformer_blocks[0].attn.to_q
        layer(torch.ones(1, 16))
        optimiser.step()
        inside = rollout.replay(model, batch)
    assert torch.equal(inside, rollout.replay(model, batch))
    assert not torch.equal(inside, batch.log_probs)


@contextlib.contextmanager
def switched(**wanted):
    before = precision.read_switches()
    precision.write_switches(wanted)
    try:
        yield
    finally:
        precision.write_switches(before)


SETTINGS = {
    "sdpa": lambda: sdpa_kernel(SDPBackend.MATH),
    "diffusers": lambda: diffusers.attention_backend("_native_math"),
    "mkldnn": lambda: switched(mkldnn=False),
}


@pytest.mark.parametrize("side", ["engine", "trainer"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_kernel_switches_on_one_side_change_nothing_even_in_a_checkpoint(setting, side):
    engine, trainer = pair("flux")
    trainer.transformer.enable_gradient_checkpointing()
    with SETTINGS[setting]() if side == "engine" else contextlib.nullcontext():
        batch = engine.generate(request("flux", steps=3))
    with SETTINGS[setting]() if side == "trainer" else contextlib.nullcontext():
        own = precision.read_switches()
        log_probs = rollout.replay(trainer, batch)
        assert gradients(trainer, log_probs).any()
        assert precision.read_switches() == own
    assert torch.equal(log_probs, batch.log_probs)


def test_every_switch_is_the_engines_during_a_replay_of_a_saved_rollout(tmp_path):
    usual = precision.read_switches()
    other = {name: not value for name, value in usual.items() if isinstance(value, bool)} | {
        "sdpa_math": True,
        "sdpa_priority": usual["sdpa_priority"][::-1],
        "diffusers_attention": "_native_math",
        "fp16_reduction": [False, True],
        "bf16_reduction": [False, True],
        "deterministic": 1,
        "blas": usual["blas"],  # a build without CUDA has one choice
        "blas_workspace": usual["blas_workspace"],
        "mkldnn_convolution": "ieee",
    }
    assert other.keys() == usual.keys()
    engine, trainer = pair("ddpm")
    with switched(**other):
        engine.generate(request("ddpm", window=(0, 1))).save(tmp_path / "batch.safetensors")
    seen = []
    trainer.unet.register_forward_pre_hook(lambda *_: seen.append(precision.read_switches()))
    rollout.replay(trainer, rollout.Rollout.load(tmp_path / "batch.safetensors"))
    assert (seen, precision.read_switches()) == ([other], usual)


@pytest.mark.parametrize(
    ("engines_word", "trainers_word"), list(itertools.permutations(["highest", "high", "medium"], 2))
)
def test_matmul_precision_is_the_engines_in_a_replay_and_the_trainers_after(engines_word, trainers_word):
    usual = Precision.current()
    try:
        torch.set_float32_matmul_precision(engines_word)
        recorded = Precision.current()
        torch.set_float32_matmul_precision(trainers_word)
        own = Precision.current()
        with recorded.installed(torch.device("cpu")):
            assert (torch.get_float32_matmul_precision(), Precision.current()) == (engines_word, recorded)
        assert (torch.get_float32_matmul_precision(), Precision.current()) == (trainers_word, own)
    finally:
        usual.install()


def test_the_blas_library_and_its_workspace_are_recorded(monkeypatch):
    engine, trainer = pair("ddpm")
    with monkeypatch.context() as patch:
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        patch.setattr(torch._C, "_get_blas_preferred_backend", lambda: torch._C._BlasBackend.Cublaslt)
        batch = engine.generate(request("ddpm", window=(0, 1)))
    recorded = samples_of(batch)[0].spec.precision.switches
    assert (recorded["blas"], recorded["blas_workspace"]) == ("cublaslt", "CUBLAS_WORKSPACE_CONFIG=:4096:8")
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sd35", "qwen", "wan22"])
def test_a_pipeline_is_cast_as_a_folder_is_loaded(name, dtype, tmp_path):
    tiny.make(name).save_pretrained(tmp_path)
    cast = load_pipeline(tiny.make(name), dtype)
    for key, loaded in diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=dtype).components.items():
        if isinstance(loaded, torch.nn.Module):
            tensors = [dict(one.named_parameters()) | dict(one.named_buffers()) for one in (getattr(cast, key), loaded)]
            torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen", "wan22"])
def test_each_samples_own_steps_in_the_engines_batches(name):
    engine, trainer = pair(name, max_batch_size=3)
    batch = engine.generate(request(name, shared_noise=True))[[3, 1, 0, 2]]
    steps = torch.tensor([[0, 3], [2, 2], [1, 0], [3, -4]])
    log_probs, means, stds = rollout.replay(trainer, batch, steps=steps, moments=True)
    assert torch.equal(log_probs, batch.log_probs.gather(1, steps % 4))
    assert torch.equal(stds, batch.stds.gather(1, steps % 4))
    assert torch.equal(means, rollout.replay(trainer, batch, moments=True).means[torch.arange(4)[:, None], steps])
    assert rollout.replay(trainer, batch, steps=steps[:, :1].numpy()).shape == (4, 1)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([[0], [1]], r"shape \[4, K\].*\[2, 1\]"),
        (torch.zeros(4, 1, 1, dtype=torch.long), r"\[4, 1, 1\]"),
        (torch.ones(4, 2, dtype=torch.bool), "torch.bool"),
        ([[0], [1, 0], [0], [1]], "rows of one length"),
        ([0.5], "whole numbers"),
        ("all", "steps must be"),
        ([[0], [1], [2], [0]], "column 2, and the rollout's window has 2"),
        (2, "steps must pick from the rollout's 2"),
        ([True], "steps must pick"),
    ],
)
def test_bad_steps(steps, message):
    batch = engines.engine("ddpm").generate(request("ddpm", group_size=4, window=(1, 3)))
    with pytest.raises(ValueError, match=message):
        rollout.replay(tiny.make("ddpm"), batch, steps=steps)


@pytest.fixture
def in_ddp(tmp_path, monkeypatch):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    monkeypatch.setattr("rollout.trainer.scoring.has_ranks", lambda: True)
    yield torch.nn.parallel.DistributedDataParallel
    gc.collect()
    torch.distributed.destroy_process_group()


@pytest.fixture
def among_ranks(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)


@pytest.mark.parametrize("invariant", [False, True])
def test_among_ranks_the_calls_depend_on_the_shape_alone_and_a_gradient_always_comes(invariant, among_ranks):
    engine, trainer = pair("wan22", max_batch_size=1, batch_invariant=invariant)
    asks = [{}, {"window": (3, 4), "seed": 1}, {"eta": 0, "seed": 2}]
    pool, calls = rollout.Rollout.concat([engine.generate(request("wan22", **ask)) for ask in asks]), calls_of(trainer)
    for rows, steps in (([0, 1], [0, 0]), ([3, 0], [3, 0]), ([4, 2], [0, 3]), ([5, 6], [2, 1]), ([8, 9], [0, 0])):
        calls.clear()
        log_probs = rollout.replay(trainer, pool, samples=rows, steps=[[one] for one in steps], rebatch=not invariant)
        assert [name for name, _ in calls] == ["transformer"] * 2 + ["transformer_2"] * 2
        torch.testing.assert_close(log_probs[:, 0], pool.log_probs[rows, steps], rtol=0, atol=0 if invariant else 1e-5)
        found = torch.autograd.grad(log_probs.sum(), trained(trainer))  # which raises for any that is left out
        assert any(one.any() for one in found) == pool.stochastic[rows, steps].any()


def test_either_of_wans_denoisers_can_be_trained_alone():
    engine, trainer = pair("wan22", batch_invariant=True)
    batch = engine.generate(request("wan22"))
    assert torch.equal(rollout.replay(trainer.transformer, batch, steps=0), batch.log_probs[:, :1])
    with pytest.raises(ValueError, match="needs the pipeline's transformer_2"):
        rollout.replay(trainer.transformer, batch, steps=3)
    late = types.SimpleNamespace(transformer_2=trainer.transformer_2)
    assert torch.equal(rollout.replay(late, batch, steps=3), batch.log_probs[:, 3:])


def test_an_output_that_the_family_does_not_take_is_not_counted_as_wide():
    class Model(torch.nn.Linear):
        def forward(self, x, return_dict):
            return super().forward(x), torch.zeros(1)

    denoisers = rollout.Denoisers(Model(2, 2).bfloat16(), ["transformer"])
    denoisers("transformer", x := torch.ones(1, 2).bfloat16())
    assert not denoisers.wide_outputs
    denoisers.outputs("transformer", x)
    assert denoisers.wide_outputs


def test_one_requests_images_of_other_shapes_replay_apart():
    engine, trainer = pair("flux_kontext", batch_invariant=True)
    batch = engine.generate(request("flux_kontext", inputs={"image": [tiny.image(0, 12, 8), tiny.image(1, 8, 12)]}))
    rows, steps = [3, 0, 2], torch.tensor([[0], [2], [1]])
    assert len(batch.batches()) == 2
    assert torch.equal(
        rollout.replay(trainer, batch, samples=rows, steps=steps), batch.log_probs[rows].gather(1, steps)
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [({"guidance_scale": 5.0}, "guidance_scale: 3.0 and 5.0"), ({"inputs": {"max_sequence_length": 9}}, "the shapes")],
)
def test_rows_that_cannot_share_a_batch_are_refused_where_ddp_would_hang(other, message, in_ddp):
    engine, models = pair("sd35")
    trainer = in_ddp(models.transformer)  # it has a buffer, which each call broadcasts
    pool = rollout.Rollout.concat([engine.generate(request("sd35", **ask)) for ask in ({}, other)])
    with pytest.raises(ValueError, match=f"samples 1 and 6 cannot share a batch, as they differ in {message}"):
        rollout.replay(trainer, pool, samples=[1, 6])
    assert torch.equal(rollout.replay(trainer, pool, samples=[7, 4]), pool.log_probs[[7, 4]])
    assert torch.equal(rollout.replay(models, pool, samples=[1, 6]), pool.log_probs[[1, 6]])


@pytest.mark.parametrize("name", ["sdxl", "sd35", "flux", "wan"])
def test_detached_guidance_has_the_full_value_and_the_conditional_branchs_gradient(name):
    engine, trainer = pair(name)
    batch = engine.generate(request(name, window=(1, 2)))
    assert torch.equal(rollout.replay(trainer, batch, guidance="detached"), batch.log_probs)
    full, detached, off = (
        rollout.predict(trainer, batch, batch.latents[:, 0], 0.7, guidance=mode) for mode in ("full", "detached", "off")
    )
    assert torch.equal(detached, full)
    found, scale = gradients(trainer, detached), 2.5 if name == "flux" else 3.0
    assert distance(found, scale * gradients(trainer, off)) < 1e-4 < distance(found, gradients(trainer, full))


@pytest.mark.parametrize(
    "name", soak_unless(FAMILIES, lambda name: name in (*engines.FEW, "sdxl", "sd35", "flux", "z_image", "ltx2"))
)
def test_guidance_off_is_the_unguided_model(name):
    engine, trainer = pair(name)
    guided, plain = (engine.generate(request(name, on, steps=2, window=(0, 1))) for on in (True, False))
    off = rollout.replay(trainer, guided, guidance="off", moments=True)
    assert torch.equal(off.means, rollout.replay(trainer, plain, moments=True).means)
    assert torch.equal(rollout.replay(trainer, guided, guidance="detached"), guided.log_probs)


def test_a_family_that_cannot_change_its_guidance_says_so(monkeypatch):
    batch = engines.engine("ddpm").generate(request("ddpm"))
    monkeypatch.delattr(Ddpm, "with_guidance")
    for mode, message in (("off", "cannot do guidance='off'"), ("none", "must be 'full', 'detached' or 'off'")):
        with pytest.raises(ValueError, match=message):
            rollout.replay(tiny.make("ddpm"), batch, guidance=mode)


def test_another_librarys_attention_is_named_and_not_forced_on_the_trainer():
    engine, trainer = pair("sd35")  # whose attention does not go through diffusers' back ends
    with switched(diffusers_attention="sage"):
        batch = engine.generate(request("sd35", window=(0, 1)))
    seen = []
    trainer.transformer.register_forward_pre_hook(
        lambda *_: seen.append(precision.read_switches()["diffusers_attention"])
    )
    trainer.transformer.proj_out.register_forward_hook(lambda *call: call[2] + 0.01)
    assert rollout.diagnose(trainer, batch).causes == [
        "other attention code: the trainer has native, and the engine had sage"
    ]
    assert seen == ["native"]
