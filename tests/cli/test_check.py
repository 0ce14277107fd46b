"""`lorasync check` passes where all is well, and each of its rows fails on the fault that it is for."""

import functools
import json
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

from lora import Manager
from rollout.backends.diffusers.edits import EditWatcher
from rollout.backends.worker import Worker
from rollout.checks.machine import checks, hardware, memory, speed
from rollout.checks.machine.result import attempt
from rollout.checks.machine.subject import Subject
from rollout.cli.main import main
from sleepwake import Sleeper, chunk, regions, transfer
from sleepwake.weights import Weights
from tests.support import devices, tiny
from tests.support.pages import ROOT
from weightsync.receiver import Receiver

pytestmark = pytest.mark.slow

CHECKS = checks(device_chosen=False)


def verdicts(path):
    return {row["name"]: row["result"] for row in json.loads(path.read_text())["checks"]}


@pytest.fixture
def byte_clock(sim, monkeypatch):
    """No test is timed. Here a byte takes a microsecond to move, and four from pageable memory."""

    def now():
        moved = devices.sim().counters()
        return (moved.to_device_bytes + moved.to_host_bytes + 3 * moved.unpinned_bytes) / 1e6

    monkeypatch.setattr(speed, "time", types.SimpleNamespace(perf_counter=now))
    with devices.sim().caching():
        yield


@pytest.fixture
def subject(sim, byte_clock, tmp_path):
    made = Subject(None, torch.device(sim), torch.float32, tmp_path, {})
    yield made
    made.close_engine()


@pytest.fixture
def _blind_sleep(monkeypatch):
    """Sleep would itself refuse wrong weights on the device, before a row could compare their output."""
    monkeypatch.setattr(chunk.Chunk, "changed", lambda *_: set())


def result_of(name, subject):
    return attempt(functools.partial(CHECKS[name], subject))


def fails(name, subject, words):
    result = result_of(name, subject)
    assert (result.verdict, words in result.detail) == ("fail", True), result


def test_on_a_device_every_row_passes_but_for_kernels_that_it_lacks(device, tmp_path, request, capsys):
    if device == "sim:0":
        request.getfixturevalue("byte_clock")
        with devices.sim().new_process():
            code = main(["check", "--device", "sim:1", "--output", str(tmp_path / "report.json")])
            assert devices.sim().contexts() == {1}
    else:
        code = main(["check", "--device", device, "--output", str(tmp_path / "report.json")])
    found = verdicts(tmp_path / "report.json")
    assert list(found) == list(CHECKS)
    if device != "sim:0":  # a GPU's times are real, and no test is timed
        code, found = 0, {name: verdict for name, verdict in found.items() if not name.startswith("time")}
    fused = {name for name in found if any(kernel in name for kernel in ("flash", "efficient", "cudnn"))}
    assert {verdict for name, verdict in found.items() if name not in fused} == {"pass"}, capsys.readouterr().out
    assert {found[name] for name in fused} <= ({"not run"} if device == "sim:0" else {"pass", "not run"})
    assert code == 0


PROGRAM = """
import sys
sys.modules.update(ray=None, vllm=None, vllm_omni=None, av=None)
from rollout.cli.main import main
sys.exit(main(["check", "--device", "cpu"]))
"""


def test_on_a_cpu_it_needs_no_ray_or_download_and_passes_nothing_that_it_cannot_see(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = verdicts(tmp_path / "lorasync-check.json")
    unseen = ("GPU", "pinned", "adapter grown", "memory returned", "efficient", "cudnn", "sleep and wake")
    assert found == {name: "not run" if any(words in name for words in unseen) else "pass" for name in CHECKS}
    assert all(f"{verdict:7}  {name}" in done.stdout for name, verdict in found.items())

    written, stored = (
        json.loads(path.read_text()) for path in (tmp_path / "lorasync-check.json", ROOT / "tests/stored/1/check.json")
    )
    assert (written["format"], written.keys()) == (stored["format"], stored.keys())
    assert written["environment"].keys() >= stored["environment"].keys()
    rows = {row["name"]: row for row in written["checks"]}
    for row in stored["checks"]:
        assert (rows[row["name"]].keys(), rows[row["name"]]["figures"].keys()) == (row.keys(), row["figures"].keys())


def test_a_users_model_with_a_failure_an_error_and_an_interrupt(tmp_path, monkeypatch, capsys):
    tiny.make("sd3").save_pretrained(tmp_path / "model")
    monkeypatch.setattr(chunk, "SHARED_MEMORY", tmp_path / "missing")
    monkeypatch.setattr(speed, "push", lambda _: 1 / 0)
    report = tmp_path / "reports/sd3.json"
    command = ["check", str(tmp_path / "model"), "--device=cpu", "--dtype=float32", f"--output={report}"]
    assert main([*command, "--input", "max_sequence_length=8"]) == 1
    found = verdicts(report)
    assert [name for name in found if found[name] == "fail"] == ["room in /dev/shm", "time of a push"]
    assert [found[f"replay, default attention, {mask}"] for mask in ("no mask", "with a mask")] == ["pass", "not run"]
    assert "ZeroDivisionError" in json.loads(report.read_text())["checks"][-2]["traceback"]
    assert "2 failed" in capsys.readouterr().out

    monkeypatch.setattr(memory, "equal_output", mock.Mock(side_effect=KeyboardInterrupt))
    assert main(command) == 130
    assert "pass" not in verdicts(report).values()
    assert main([*command, f"--sleep-dir={report}"]) == 1
    assert "--sleep-dir needs" in capsys.readouterr().err
    for wrong, words in (
        ("--input=frames=3", "frames would be ignored"),
        ("--device=cuda:99", "cannot use the device"),
    ):
        assert main([*command, wrong]) == 1
        assert words in capsys.readouterr().err


def test_a_pipeline_with_no_family_has_no_replay_and_its_refusal_is_no_failed_row(tmp_path, monkeypatch, capsys):
    tiny.make("ddpm").save_pretrained(tmp_path)
    for module in ("rollout.checks.machine.subject", "rollout.backends.diffusers.executor"):
        monkeypatch.setattr(f"{module}.family_for", lambda _: None)
    command = ["check", str(tmp_path), "--device=cpu", "--dtype=float32", f"--output={tmp_path}/report.json"]
    assert main([*command, "--height=32"]) == 1
    assert "does not take the check's request" in capsys.readouterr().err
    assert main(command) == 0
    found = verdicts(tmp_path / "report.json")
    assert (found["equal output after level 2"], found["batch invariance"]) == ("pass", "not run")


def test_a_driver_that_torch_cannot_use(tmp_path, monkeypatch):
    on_cpu = types.SimpleNamespace(device=torch.device("cpu"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "NVIDIA_DRIVER", tmp_path)
    fails("a GPU is in use", on_cpu, "there is an NVIDIA driver")


def test_a_model_that_does_not_fit_is_not_run_or_is_offloaded_and_spoils_no_later_row(subject):
    with devices.room_for(subject.nbytes * 9 // 10):
        assert result_of("memory returned at level 1", subject).verdict == "not run"
        result = result_of("equal output after level 1", subject)
        assert (result.verdict, "layerwise" in result.detail) == ("pass", True)
    assert result_of("memory returned at level 1", subject).verdict == "pass"


def test_a_run_in_which_nothing_fits_is_no_success(sim, tmp_path, capsys):
    tiny.make("ddpm").save_pretrained(tmp_path)
    with devices.room_for(1000):
        assert main(["check", str(tmp_path), "--dtype=float32", f"--output={tmp_path}/report.json"]) == 1
    assert "no check of the engine could run" in capsys.readouterr().err


def test_a_driver_that_refuses_to_pin(subject, monkeypatch):
    monkeypatch.setattr(torch.sim.cudart(), "cudaHostRegister", lambda *_: 1)
    with pytest.warns(UserWarning, match="could not pin"):
        fails("the host copy is pinned", subject, "refuses to pin")


@pytest.mark.usefixtures("_blind_sleep")
def test_new_weights_that_do_not_reach_an_awake_device(subject, monkeypatch):
    monkeypatch.setattr(regions.Region, "write_from", lambda *_: None)
    monkeypatch.setattr(EditWatcher, "look", lambda _: None)  # the engine too would notice the old values first
    fails("new weights, asleep and awake", subject, "did not bring back the old output")


def test_a_gap_fails_even_where_the_trainer_falls_back_to_another_kernel(subject):
    subject.pipeline.transformer.img_in.register_forward_hook(lambda _, __, output: 1.01 * output)
    fails("replay, cudnn attention, no mask", subject, "the log-probs differ")


def test_a_second_denoiser_is_replayed_too(tmp_path):
    tiny.make("wan22").save_pretrained(tmp_path)
    fields = {"height": 16, "width": 16, "guidance_scale": 1, "inputs": {"num_frames": 1, "max_sequence_length": 4}}
    subject = Subject(str(tmp_path), torch.device("cpu"), torch.float32, tmp_path, fields)
    subject.trainer.transformer_2.proj_out.register_forward_hook(lambda _, __, output: 1.1 * output)
    fails("replay, default attention, no mask", subject, "the log-probs differ")


@pytest.mark.parametrize("offload", ["none", "model", "layerwise"])
def test_an_adapter_that_follows_the_sleeping_weights_to_the_host(subject, offload, monkeypatch):
    add = Manager.add
    monkeypatch.setattr(
        Manager, "add", lambda self, name, adapter, on_host=False: add(self, name, adapter, on_host=True)
    )
    fails(f"adapter grown asleep, offload={offload}", subject, "not on the device")


def test_a_push_that_is_acknowledged_and_not_served(subject, monkeypatch):
    monkeypatch.setattr(Receiver, "activate", lambda *_: None)
    fails("adapter grown asleep, offload=none", subject, "changed no output")


@pytest.mark.parametrize("level", [1, 2])
def test_memory_that_stays_in_torchs_cache(subject, level, monkeypatch):
    monkeypatch.setattr(transfer, "return_device_memory", lambda _: None)
    monkeypatch.setattr(Worker, "_reseat_lora", lambda _: None)
    fails(f"memory returned at level {level}", subject, "the driver got less")


def test_an_adapter_that_holds_an_activations_segment(subject, monkeypatch):
    def large_activation(*_):
        torch.empty(128 << 20, dtype=torch.uint8, device=subject.device)

    subject.pipeline.transformer.register_forward_pre_hook(large_activation)
    assert result_of("memory returned at level 1", subject).verdict == "pass"
    monkeypatch.setattr(Worker, "_reseat_lora", lambda _: None)
    fails("memory returned at level 1", subject, "much more than the adapter")


@pytest.mark.parametrize(("level", "step"), [(1, "evict_all"), (2, "restore_host")])
@pytest.mark.usefixtures("_blind_sleep")
def test_a_host_copy_that_is_damaged_after_the_first_request(subject, level, step, monkeypatch):
    original = getattr(Weights, step)

    def damaging(weights):
        original(weights)
        max((one.pinned() for one in weights.chunks), key=len)[-4096:-2048] = 0

    subject.pipeline.transformer.register_forward_hook(lambda *_: monkeypatch.setattr(Weights, step, damaging))
    fails(f"equal output after level {level}", subject, "the samples changed")


def attention_that(change, monkeypatch):
    real = torch.nn.functional.scaled_dot_product_attention

    def attention(*args, attn_mask=None, **kwargs):
        return change(real(*args, attn_mask=attn_mask, **kwargs), attn_mask)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)


@pytest.mark.parametrize(("kernel", "device"), [("default", "sim:0"), ("math", "sim:0"), ("flash", "cpu")])
def test_a_kernel_that_rounds_otherwise_with_gradients_and_a_mask(sim, kernel, device, tmp_path, monkeypatch):
    subject = Subject(None, torch.device(device), torch.float32, tmp_path, {})
    attention_that(lambda out, mask: out * 1.01 if out.requires_grad and mask is not None else out, monkeypatch)
    assert result_of(f"replay, {kernel} attention, no mask", subject).verdict == "pass"
    fails(f"replay, {kernel} attention, with a mask", subject, "the log-probs differ")


def test_a_kernel_that_scores_the_padding_of_its_last_tile_as_zero(monkeypatch):
    """As cuDNN's backward pass does on Hopper. The padding's keys are zero, so it shows only where exp overflows."""
    real = torch.nn.functional.scaled_dot_product_attention

    def attention(query, key, value, attn_mask=None):
        if attn_mask is not None and key.shape[-2] % 128 == 64:
            log_sum = (query.detach() @ key.detach().mT / key.shape[-1] ** 0.5).logsumexp(-1, keepdim=True)
            query.register_hook(lambda gradient: gradient + 0 * torch.exp(0 - log_sum))
        return real(query, key, value, attn_mask=attn_mask)

    on_cpu = types.SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32)
    assert result_of("gradients of masked attention", on_cpu).verdict == "pass"
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    fails("gradients of masked attention", on_cpu, "can give NaN")


def test_a_backward_pass_that_gives_nan(subject):
    subject.trained()[0].register_hook(lambda gradient: gradient * torch.nan)
    fails("replay, default attention, no mask", subject, "norm is nan")


@pytest.mark.parametrize(("side", "words"), [("pipeline", "a sample alone differs"), ("trainer", "shuffled replay")])
def test_a_layer_whose_result_depends_on_its_batch(subject, side, words):
    layer = getattr(subject, side).transformer.img_in
    layer.register_forward_hook(lambda _, __, output: output if len(output) == 4 else 1.01 * output)
    fails("batch invariance", subject, words)


def test_a_push_that_moves_the_base_weights(subject, monkeypatch):
    commit = Worker.commit
    monkeypatch.setattr(Worker, "commit", lambda self, *more: (self.wake(), commit(self, *more), self.sleep(1, False)))
    monkeypatch.setattr(transfer, "pin", lambda *_: None)
    fails("time of a push", subject, "over ten times")


def test_a_host_copy_that_is_not_pinned_and_a_sleep_that_copies_every_time(subject, monkeypatch):
    sleep = Sleeper.sleep

    def copying(sleeper, level=1):
        for weight in subject.pipeline.transformer.parameters():
            weight.cpu()
        return sleep(sleeper, level)

    monkeypatch.setattr(transfer, "pin", lambda *_: None)
    monkeypatch.setattr(Sleeper, "sleep", copying)
    fails("time of sleep and wake", subject, "sleep takes over half as long as .to(); wake takes over twice")
