import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import adapter_for, net, trainer_for
from tests.support.cluster import eventually, private_ray, require_loopback
from tests.support.omni_weights import check_weights
from tests.support.trajectories import check_trajectories

LATENTS = torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(0))
ASK = engines.request("qwen", inputs={"latents": LATENTS}, eta=0, lora_scale=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.make("qwen").save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def distance(one, other):
    return (one.media.int() - other.media.int()).abs().max()


def steps_of_a_cancelled_request(engine, folder, ranks):
    logs = [folder / f"steps{rank}" for rank in range(ranks)]
    for log in logs:
        log.unlink()
    (folder / "hold").touch()
    pending = engine.submit.generate(engines.request("qwen", steps=50))
    eventually(lambda: all(log.exists() for log in logs))
    assert pending.cancel()
    eventually(lambda: list(Path(tempfile.gettempdir()).glob("lorasync-stop-*")))
    (folder / "hold").unlink()
    with pytest.raises(rollout.Cancelled):
        pending.result()
    return [log.read_text() for log in logs]


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.soak), 2])
def test_generate_sleep_push_wake_on_the_real_engine(folder, ranks, tmp_path):
    ours = engines.engine("qwen")
    options = {
        "dtype": "float32",
        "enforce_eager": True,
        "sleep_dir": tmp_path,
        "threads": 1,
        "tensor_parallel_size": ranks,
    }
    options["worker_extension_cls"] = "tests.support.omni_spy.Spy"
    options["engine_backend"] = "tests.support.omni_spy.NoWarmUp"
    (folder / "rank0.log").unlink(missing_ok=True)
    with private_ray(), rollout.launch(folder, backend="vllm-omni", **options) as engine:
        base = engine.generate(ASK)
        assert (base.version, base.media.shape) == (None, (4, 32, 48, 3))
        assert distance(base, ours.generate(ASK)) <= 1
        for version, level in enumerate((1, 2)):
            adapter = trainer_for(tiny.make("qwen"), seed=version, lora_alpha=40)
            engine.sleep(level)
            with pytest.raises(rollout.EngineAsleep):
                engine.generate(ASK)
            receipt = engine.update_lora(weightsync.publish(adapter, version=version))
            assert receipt == ours.update_lora(weightsync.pack(adapter, version=version))
            engine.wake()
            batch = engine.generate(ASK)
            assert (batch.version, batch.digest) == (version, adapter.digest)
            assert distance(batch, ours.generate(ASK)) <= 1 < distance(batch, base)
        for one in (engine, ours):
            one.update_lora(weightsync.pack(engines.adapter("qwen", seed=5), version=0, name="turbo"))
        ask = dataclasses.replace(ASK, adapter={"turbo": 4, "policy": 1})
        stacked, expected = engine.generate(ask), ours.generate(ask)
        assert stacked.adapters == expected.adapters
        assert distance(stacked, expected) <= 1 < distance(stacked, batch)
        with pytest.raises(lora.AdapterError, match="no such layer"):
            engine.update_lora(weightsync.publish(adapter_for(net()), version=5))
        with pytest.raises(rollout.NoTrajectory, match="a request that asks for one"):
            rollout.replay(tiny.make("qwen"), batch)
        assert distance(engine.generate(ASK), batch) == 0
        seeded = engines.request("qwen")
        assert distance(engine.generate(seeded)[1:2], engine.generate(seeded, samples=range(1, 2))) <= 1
        status = engine.status()["replicas"][0]
        assert [rank["adapters"]["policy"]["version"] for rank in status["ranks"]] == [1] * ranks
        processes = psutil.Process(status["pid"]).children(recursive=True)
        assert steps_of_a_cancelled_request(engine, folder, ranks) == ["."] * ranks
        assert distance(engine.generate(ASK), batch) == 0
        assert psutil.Process(status["pid"]).children(recursive=True) == processes
        check_weights(engine, "qwen", check_trajectories(engine, "qwen", version=2))
        if ranks == 2:
            engine.wake()  # the first rank alone answers a request; this waits for the other too
            sizes = [[int(size) for size in (folder / f"rank{rank}.log").read_text().split()] for rank in range(2)]
            assert len(sizes[0]) == len(sizes[1])
            assert all(sizes[0])
            assert not any(sizes[1])
    assert not list(tmp_path.iterdir())


OWN_ENGINE = """
import sys, numpy, pytest, torch, rollout, weightsync
from vllm_omni.entrypoints.omni import Omni
from vllm_omni.inputs.data import OmniDiffusionSamplingParams
from rollout.omni import WORKER_EXTENSION, Workers
from tests.support import engines, tiny
from tests.support.omni import failing_denoiser, in_this_process
from tests.support.omni_weights import shifted

omni = Omni(model=sys.argv[1], dtype="float32", enforce_eager=True, worker_extension_cls=WORKER_EXTENSION)
def image():
    parameters = OmniDiffusionSamplingParams(height=32, width=32, num_inference_steps=2, seed=0)
    return numpy.array(omni.generate("a cat", parameters, use_tqdm=False)[0].images[0])
base, workers, update = image(), Workers(omni), weightsync.pack(engines.adapter("qwen", r=64), version=3)
assert workers.update_lora(update).version == 3
adapted = image()
assert (adapted != base).any()
with pytest.raises(weightsync.UpdateError, match="stale"):
    workers.update_lora(weightsync.pack(engines.adapter("qwen"), version=2))
assert workers.select(None) is None and (image() == base).all()
workers.update_lora(weightsync.pack(engines.adapter("qwen", r=64), version=0, name="brief"))
assert workers.select("brief").name == "brief" and (image() == adapted).all()
def under(*selection):
    assert workers.select(*selection).name == "brief"
    return image().astype(int)
stacked = under({"policy": 4, "brief": 2}, 0.5)
gaps = [abs(stacked - under("brief", scale)).sum() for scale in (3, 2, 1, 6)]
assert 10 * gaps[0] < min(gaps[1:]), gaps
assert workers.generate(engines.request("qwen", adapter={"policy": 1, "brief": 2})).adapters[1][::3] == ("brief", 2)
workers.select("brief")
workers.remove_lora("brief")
assert (image() == base).all()
omni.close()

in_this_process().start()
OPTIONS = {"dtype": "float32", "enforce_eager": True, "engine_backend": "tests.support.omni_spy.NoWarmUp"}
with engines.engine("qwen", checkpoint_dir=sys.argv[2]) as ours:
    ours.update_lora(update)
    ours.update_weights(weightsync.pack_weights(shifted(tiny.make("qwen").transformer, 7), version=5))
    expected = ours.generate(engines.request("qwen", sampler="flow"))
with rollout.Engine(sys.argv[1], backend="vllm-omni", checkpoint_dir=sys.argv[2], **OPTIONS) as engine:
    before = engine.generate(engines.request("qwen"))
    with failing_denoiser():
        engine.generate(engines.request("qwen"))
    after = engine.generate(engines.request("qwen"))
    assert after.media.equal(before.media) and after.version == 3
    resumed = engine.generate(engines.request("qwen", sampler="flow"))
    assert (resumed.log_probs.shape, resumed.weights_version) == ((4, 4), 5)
    torch.testing.assert_close(resumed.final_latents, expected.final_latents, rtol=0, atol=1e-4)
    latents = torch.ones(4, 6, 16)
    latents[1] = torch.nan
    with pytest.warns(UserWarning, match="non-finite"):
        spoilt = engine.generate(engines.request("qwen", inputs={"latents": latents}))
    assert spoilt.finite.tolist() == [True, False, True, True] and after.finite.all()
    engine.update_lora(weightsync.pack(engines.adapter("qwen"), version=4))
assert engines.engine("qwen", checkpoint_dir=sys.argv[2]).status()["adapters"]["policy"]["version"] == 4

model, ask = tiny.make("qwen"), engines.request("qwen", sampler="flow")
with rollout.Engine(sys.argv[1], backend="vllm-omni", **OPTIONS) as engine:
    for version, part in enumerate(("", "to_k.", "img_in")):
        tensors = {name: one for name, one in shifted(model.transformer, version).items() if part in name}
        model.transformer.load_state_dict(tensors, strict=False)
        engine.update_weights(weightsync.pack_weights(tensors, version=version))
    with pytest.raises(weightsync.UpdateError, match="stale"):
        engine.update_weights(weightsync.pack_weights(shifted(model.transformer, 8), version=1))
    with pytest.raises(weightsync.UpdateError, match="nothing: .* no such weight"):
        engine.update_weights(weightsync.pack_weights(tensors | {"nothing": latents[0]}, version=3))
    before = engine.generate(ask)
    with failing_denoiser():
        engine.generate(engines.request("qwen"))
    after = engine.generate(ask)
model.save_pretrained(sys.argv[3])
with rollout.Engine(sys.argv[3], backend="vllm-omni", **OPTIONS) as engine:
    loaded = engine.generate(ask)
for batch in (before, after):
    assert (batch.weights_version, batch.base) == (2, loaded.base)
    assert batch.media.equal(loaded.media) and batch.log_probs.equal(loaded.log_probs)
print("all well")
"""


def test_in_a_users_own_engine_and_after_a_failed_request(folder, tmp_path):
    require_loopback()
    command = [sys.executable, "-c", OWN_ENGINE, folder, tmp_path / "checkpoints", tmp_path / "trained"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "all well" in done.stdout, done.stderr[-4000:]


@pytest.mark.soak
def test_a_step_cache_passes_through_from_the_command_line(folder, tmp_path):
    require_loopback()
    engines.adapter("qwen", r=64).save(tmp_path / "adapter")
    command = [
        sys.executable,
        "-m",
        "rollout.cli.main",
        "generate",
        folder,
        "a cat",
        "--backend=vllm-omni",
        "--dtype=float32",
    ]
    command += [
        "--steps=6",
        "--height=32",
        "--width=32",
        f"--adapter={tmp_path}/adapter",
        "--compare",
        f"--output={tmp_path}",
    ]
    command += ["--option=enforce_eager=true", "--option=cache_backend=tea_cache"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "TeaCache applied" in done.stdout + done.stderr
    assert Image.open(tmp_path / "0000-0-base.png").tobytes() != Image.open(tmp_path / "0000-0-adapter.png").tobytes()
