"""vLLM-Omni's own process, as a guest in a trainer's."""

import os
import subprocess
import sys

import pytest
import torch

from rollout.omni import process
from tests.support import omni, tiny
from tests.support.cluster import ended, eventually, require_loopback

# It has no `__main__` guard.
TRAINER = """
import multiprocessing, os, signal, sys, psutil, pytest, torch, rollout, weightsync
from rollout.sampling.precision import Precision
from tests.support import engines

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.backends.cudnn.benchmark = True
update, ask = weightsync.pack(engines.adapter("qwen"), version=3), engines.request("qwen", sampler="flow")
def settings():
    start_method = multiprocessing.get_start_method(allow_none=True)
    return dict(os.environ), Precision.current(), torch.get_rng_state().tolist(), start_method
before = settings()
options = {"dtype": "float32", "enforce_eager": True, "engine_backend": "tests.support.omni_spy.NoWarmUp"}
engine = rollout.Engine(sys.argv[1], backend="vllm-omni", **options)
engine.update_lora(update)
batch, (first,) = engine.generate(ask), psutil.Process().children()
assert rollout.result.rollout.samples_of(batch)[0].spec.precision.switches["cudnn_benchmark"]
if sys.argv[2] == "killed":
    first.kill()
    with pytest.raises(RuntimeError, match="process has ended with the code -9"):
        engine.generate(ask)
    again = engine.generate(ask)
    assert again.version == 3 and again.latents.equal(batch.latents)
assert settings() == before and "vllm" not in sys.modules
torch.distributed.barrier()
(last,) = psutil.Process().children()
if not os.fork():  # as a DataLoader's worker, it keeps the engine's socket open
    os.closerange(1, 3)
    sys.stdin.read()
    os._exit(0)
print("the engine is in", last.pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("fate", ["lives", pytest.param("killed", marks=pytest.mark.soak)])
def test_it_leaves_a_trainer_alone_and_ends_with_it(fate, tmp_path):
    require_loopback()
    tiny.make("qwen").save_pretrained(tmp_path / "model")
    (script := tmp_path / "train.py").write_text(TRAINER)
    # With these, a rank would wait for ever for the store of torchrun's agent.
    launcher = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(omni.free_port())}
    command, log = [sys.executable, script, tmp_path / "model", fate], tmp_path / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, env=os.environ | launcher, stdin=subprocess.PIPE, stdout=file, stderr=file
        ) as trainer,
    ):
        try:
            trainer.wait(600)
        finally:
            trainer.kill()
        _, found, rest = log.read_text().partition("the engine is in ")
        assert found, log.read_text()[-4000:]
        eventually(lambda: ended(int(rest.split()[0])), 20)


@pytest.mark.parametrize(
    ("visible", "current", "device", "shown"),
    [
        (None, 0, None, "0,1,2,3"),
        (None, 2, None, "2,3"),
        ("7,5,GPU-a,4", 2, "cuda", "GPU-a,4"),
        ("7,5,GPU-a,4", 2, "cuda:3", "4"),
    ],
)
def test_its_first_card_is_the_one_named_or_else_the_callers_own(visible, current, device, shown, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
    for module in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(module, "device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert process.environment_for(device)["CUDA_VISIBLE_DEVICES"] == shown
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
