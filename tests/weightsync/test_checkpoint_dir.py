"""A checkpoint directory resumes only its own base, and has one writer."""

import contextlib
import multiprocessing
import os
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

import rollout
import weightsync
from rollout.cli import status
from rollout.cli.main import main
from tests.support import engines, tiny
from tests.support.engines import adapter
from weightsync import UpdateError
from weightsync.weights import buckets

pytestmark = pytest.mark.filterwarnings("ignore:.*same digest")


def update(version):
    return weightsync.pack(adapter("ddpm"), version=version)


def new_bias(version):
    bias = torch.full_like(tiny.make("ddpm").unet.conv_out.bias, version / 10)
    return weightsync.pack_weights({"conv_out.bias": bias}, version=version)


def resumed_weights(folder, pipeline=None, **options):
    """Their version, and a value that the engine holds."""
    pipeline = pipeline or tiny.make("ddpm")
    with rollout.Engine(pipeline, device="cpu", checkpoint_dir=folder, **options) as engine:
        return engine.status()["weights"]["version"], round(10 * pipeline.unet.conv_out.bias[0].item())


def resumed(folder, pipeline=None, **options):
    with rollout.Engine(pipeline or tiny.make("ddpm"), device="cpu", checkpoint_dir=folder, **options) as engine:
        return engine.status()["adapters"]["policy"]["version"]


def changed(change):
    pipeline = tiny.make("ddpm")
    change(pipeline.unet)
    return pipeline


def fine_tuned(unet):
    weight = unet.conv_out.weight
    weight.data += 0.1 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_same_weights_resume_in_any_dtype_and_others_only_if_allowed(stored, dtype, tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path, dtype=stored).close()
    assert resumed(tmp_path, dtype=dtype) == 4
    with pytest.raises(UpdateError, match=r"(?s)other base weights.*allow_other_base=True.*unet\.conv_out\.weight"):
        resumed(tmp_path, changed(fine_tuned), dtype=dtype)
    assert resumed(tmp_path, changed(fine_tuned), dtype=dtype, allow_other_base=True) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda unet: unet.bfloat16().float(),
        lambda unet: unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    ],
    ids=["upcast from a narrower file", "stored in float8"],
)
def test_the_same_weights_rounded_in_other_ways_resume(change, tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path).close()
    assert resumed(tmp_path, changed(change)) == 4


def test_in_one_dtype_one_changed_value_is_another_base(tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path).close()
    with pytest.raises(UpdateError, match="other base weights"):
        resumed(tmp_path, changed(lambda unet: unet.conv_in.weight.data[3, 1, 1].mul_(1.0001)))


def test_what_is_pushed_after_taking_another_base_records_the_new_one(tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path).close()
    with rollout.Engine(changed(fine_tuned), device="cpu", checkpoint_dir=tmp_path, allow_other_base=True) as engine:
        engine.update_lora(update(5))
    assert resumed(tmp_path, changed(fine_tuned)) == 5


def test_a_job_that_is_submitted_twice_deletes_no_acknowledged_version(tmp_path):
    first, second = (engines.engine("ddpm", checkpoint_dir=tmp_path) for _ in range(2))
    first.update_lora(update(10))
    with pytest.raises(UpdateError, match=r"in use by another engine \(process \d+ on "):
        second.update_lora(update(0))
    first.close()
    with pytest.raises(UpdateError, match="another engine has written"):
        second.update_lora(update(0))
    assert (second.status()["adapters"], resumed(tmp_path)) == ({}, 10)


def test_a_reader_cannot_remove_the_writers_checkpoints_and_takes_over_once_it_closes(tmp_path):
    writer = engines.engine("ddpm", 1, checkpoint_dir=tmp_path)
    reader = engines.engine("ddpm", checkpoint_dir=tmp_path)
    with pytest.raises(UpdateError, match="in use"):
        reader.remove_lora("policy")
    writer.close()
    reader.update_lora(update(2))
    assert resumed(tmp_path) == 2


@pytest.mark.parametrize(
    "lose_lock",
    [lambda root: (root / ".writer").unlink(), lambda root: root.rename(root.with_name("old"))],
    ids=["its file is deleted", "the directory is moved away"],
)
def test_a_writer_that_has_lost_its_lock_deletes_nothing_of_the_next_one(lose_lock, tmp_path):
    root = tmp_path / "run"
    first = engines.engine("ddpm", 4, checkpoint_dir=root)
    lose_lock(root)
    second = engines.engine("ddpm", 6, checkpoint_dir=root)
    for change in (lambda: first.update_lora(update(5)), lambda: first.remove_lora("policy")):
        with pytest.raises(UpdateError, match=r"another engine"):
            change()
    second.update_lora(update(7))
    assert (first.status()["adapters"]["policy"]["version"], resumed(root)) == (4, 7)


def test_a_users_own_files_neither_stop_the_writer_nor_go(tmp_path):
    with engines.engine("ddpm", 1, checkpoint_dir=tmp_path, keep_checkpoints=1) as engine:
        (tmp_path / "adapter-notes").mkdir()
        names = ["adapter-policy/v00000001-best.safetensors", "adapter-policy.zip", "adapter-notes/val.json"]
        for name in names:
            (tmp_path / name).write_text("{}")
        for version in (2, 3):
            engine.update_lora(update(version))
    assert resumed(tmp_path) == 3
    assert all((tmp_path / name).exists() for name in names)


@pytest.mark.parametrize(
    "pattern", ["", "adapter-policy", "*/v00000002.json", "*/v00000002-*", "weights", "*/*7.json", "*/v00000007-*"]
)
def test_what_may_not_be_read_fails_the_launch_and_is_not_taken_for_damaged_or_absent(pattern):
    pipeline = tiny.make("ddpm")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        with engines.engine("ddpm", 1, checkpoint_dir=root) as engine:
            engine.update_lora(update(2))
            for version in (6, 7):
                engine.update_weights(new_bias(version))
        for path in (root, *root.rglob("*")):
            path.chmod(0o755)
        forbidden = next(root.glob(pattern)) if pattern else root
        forbidden.chmod(0)
        with unprivileged(), pytest.raises(UpdateError, match=r"cannot be read.*Permission denied"):
            resumed(root, pipeline)
        forbidden.chmod(0o755)
        assert resumed(root) == 2


@contextlib.contextmanager
def unprivileged():
    """Root may read anything."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(
    "damage", [lambda text: "[" * 100_000, lambda text: text.replace("float32", "flaot32")], ids=["deep", "dtype"]
)
def test_a_garbled_manifest_is_passed_over_aloud(damage, tmp_path):
    with engines.engine("ddpm", 1, checkpoint_dir=tmp_path) as engine:
        engine.update_lora(update(2))
    manifest = tmp_path / "adapter-policy/v00000002.json"
    manifest.write_text(damage(manifest.read_text()))
    with pytest.warns(UserWarning, match="damaged"):
        assert resumed(tmp_path, dtype="bfloat16") == 1


def test_tensors_whose_manifests_have_gone_are_passed_over_aloud(tmp_path):
    engines.engine("ddpm", 1, checkpoint_dir=tmp_path).close()
    (tmp_path / "adapter-policy/v00000001.json").unlink()
    with pytest.warns(UserWarning, match="tensors but no manifest"):
        assert engines.engine("ddpm", checkpoint_dir=tmp_path).status()["adapters"] == {}


@pytest.mark.parametrize(
    ("option", "value"), [("keep_checkpoints", 1.5), ("keep_checkpoints", "3"), ("allow_other_base", "false")]
)
def test_a_bad_option_fails_the_launch(option, value, tmp_path):
    with pytest.raises(ValueError, match=f"{option} must be"):
        resumed(tmp_path, **{option: value})


def test_a_checkpoint_dir_that_is_a_file_fails_the_launch(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UpdateError, match="Not a directory"):
        resumed(tmp_path / "file")


def test_stored_files_have_the_permissions_of_any_other(tmp_path):
    with engines.engine("ddpm", 1, checkpoint_dir=tmp_path) as engine:
        engine.generate(rollout.Request(steps=2, seed=0)).save(tmp_path / "rollout.safetensors")
    adapter("ddpm").save(tmp_path / "peft")
    (tmp_path / "other").touch()
    modes = [path.stat().st_mode for path in tmp_path.rglob("*.safetensors")]
    assert modes == [(tmp_path / "other").stat().st_mode] * 3


def test_a_forked_child_does_not_hold_the_lock(tmp_path):
    """Or a data loader's worker would keep it after the trainer was killed."""
    with engines.engine("ddpm", 1, checkpoint_dir=tmp_path):
        lock = str(tmp_path / ".writer")
        assert lock in open_files()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert lock not in pool.apply(open_files)
        with pytest.raises(UpdateError, match="in use"):
            engines.engine("ddpm", 2, checkpoint_dir=tmp_path)


def open_files():
    return [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("asleep", [False, True])
def test_partial_updates_of_weights_and_an_adapter_resume_to_the_bit(asleep, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 16384)
    trained, request = tiny.make("ddpm"), engines.request("ddpm")
    generator, weights = torch.Generator().manual_seed(0), trained.unet.state_dict()
    with engines.engine("ddpm", checkpoint_dir=tmp_path, keep_checkpoints=2) as engine:
        for version, part in enumerate(["conv", "norm", "up_blocks", "conv_out.bias"]):
            tensors = {name: tensor for name, tensor in weights.items() if part in name}
            for tensor in tensors.values():
                tensor += 0.01 * torch.randn(tensor.shape, generator=generator)
            last = weightsync.pack_weights(tensors, version=version)
            engine.update_weights(last)
            if version == 1:
                engine.update_lora(update(5))
        before, held = engine.generate(request), engine.status()["weights"]
    with rollout.Engine(trained, device="cpu") as plain:
        plain.update_lora(update(5))
        expected = plain.generate(request)
    with engines.engine("ddpm", checkpoint_dir=tmp_path, asleep=asleep) as engine:
        assert (engine.status()["level"], engine.status()["weights"]) == (int(asleep), held)
        for version, why in [(2, "stale"), (3, "already pushed")]:
            with pytest.raises(UpdateError, match=why):
                engine.update_weights(new_bias(version))
        engine.update_weights(last)
        engine.wake()
        after = engine.generate(request)
    assert engines.same(after, before)
    assert engines.same(after, expected)
    assert (after.base, after.weights_version, after.version) == (before.base, 3, 5)
    assert after.base == expected.base


def test_weights_resume_only_on_their_own_base_and_a_rewind_is_the_newest(tmp_path):
    with engines.engine("ddpm", checkpoint_dir=tmp_path) as engine:
        engine.update_weights(new_bias(4))
        engine.update_weights(new_bias(2), rewind=True)
    assert resumed_weights(tmp_path) == (2, 2)
    with pytest.raises(UpdateError, match=r"(?s)version 2 of the weights .* other base.*unet\.conv_out\.weight"):
        resumed_weights(tmp_path, changed(fine_tuned))
    assert resumed_weights(tmp_path, changed(fine_tuned), allow_other_base=True) == (2, 2)


def test_another_engines_weights_are_noticed_by_any_write(tmp_path):
    first, second = (engines.engine("ddpm", checkpoint_dir=tmp_path) for _ in range(2))
    first.update_weights(new_bias(4))
    with pytest.raises(UpdateError, match="in use by another engine"):
        second.update_weights(new_bias(1))
    (tmp_path / ".writer").unlink()
    for push in (lambda: second.update_weights(new_bias(1)), lambda: second.update_lora(update(1))):
        with pytest.raises(UpdateError, match=r"another engine has written .*weights"):
            push()
    with engines.engine("ddpm", checkpoint_dir=tmp_path) as third:
        third.update_weights(new_bias(6))
    with pytest.raises(UpdateError, match="another engine has written"):
        first.update_weights(new_bias(5))
    assert (first.status()["weights"]["version"], "weights" in second.status()) == (4, False)
    assert resumed_weights(tmp_path) == (6, 6)


@pytest.mark.parametrize("name", ["weights", "weights/model.safetensors"])
def test_a_users_own_weights_are_not_taken_for_a_checkpoint(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    engines.engine("ddpm", 1, checkpoint_dir=tmp_path).close()
    assert (resumed(tmp_path), (tmp_path / name).read_text()) == (1, "mine")


def test_the_command_line_shows_the_adapter_that_would_be_resumed(tmp_path, capsys):
    with engines.engine("ddpm", 1, checkpoint_dir=tmp_path) as engine:
        engine.update_lora(update(3))
        engine.update_lora(update(2), rewind=True)
    assert main(["inspect", f"{tmp_path}/adapter-policy"]) == 0
    assert {"version  2", f"digest   {update(2).digest}"} <= set(capsys.readouterr().out.splitlines())
    (tmp_path / "adapter-policy/v00000002.json").write_text("{")
    assert main(["inspect", f"{tmp_path}/adapter-policy"]) == 1
    assert "would resume an older version" in capsys.readouterr().err


def test_the_command_line_shows_weights(tmp_path, capsys):
    with engines.engine("ddpm", 1, checkpoint_dir=tmp_path) as engine:
        digest = engine.update_weights(new_bias(4)).digest
        replica = engine.status() | {"index": 0, "host": "here", "node": "0", "restarts": 0}
    rows = [row[4:7] for row in status._rows("group", replica)]
    assert rows == [["(weights)", "4", digest[:12]], ["policy", "1", update(1).digest[:12]]]
    assert main(["inspect", f"{tmp_path}/weights/"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"version  4", "tensors  1", f"digest   {digest}", "unet.conv_out.bias  float32   [3]"} <= set(lines)
    assert main(["inspect", f"{tmp_path}/weights", "--model=model"]) == 1
    assert "the options are for adapters" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path)]) == 1
    assert "one of its folders, ['adapter-policy', 'weights']" in capsys.readouterr().err
    (tmp_path / "weights/v00000005.json").write_text("{")
    assert main(["inspect", f"{tmp_path}/weights"]) == 1
    assert "would resume an older version" in capsys.readouterr().err
