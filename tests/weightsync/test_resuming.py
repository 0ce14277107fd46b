"""What a directory resumes after kills, damage, rewinds and removals, and beside a writer; and what it keeps."""

import functools
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

import lora
import weightsync
from rollout.backends.diffusers import executor
from tests.support import engines
from tests.support.adapters import adapter_for, net
from weightsync import UpdateError
from weightsync.base import BaseRecord
from weightsync.checkpoints import resuming
from weightsync.checkpoints import weights as weights_checkpoints
from weightsync.checkpoints.adapters import Checkpoints
from weightsync.checkpoints.directory import CheckpointDir
from weightsync.checkpoints.folder import Draft
from weightsync.checkpoints.resuming import Pairings
from weightsync.versions import VersionId
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.update import Reader

pytestmark = pytest.mark.filterwarnings("ignore:passing over")
BASE = BaseRecord("none", {})
NAMES = {"a": "policy", "e": "ema", "t": "turbo"}
IN_STEP = "w1 a1 w2 a2"


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@functools.cache
def update(word):
    """The word w3 is version 3 of the weights, and a3 of the policy; a3' has that number and other values."""
    version = int(word[1:].rstrip("'"))
    seed = 2 * version + word.endswith("'")
    if word[0] == "w":
        return weightsync.pack_weights({"bias": torch.full((3,), float(seed))}, version=version, component="unet")
    return weightsync.pack(adapter_for(net(), ["first"], seed=seed), version=version, name=NAMES[word[0]])


def word_for(found):
    if isinstance(found, weightsync.Update):
        letter = next(letter for letter, name in NAMES.items() if name == found.name)
    else:
        letter, manifest = "w", WeightsManifest.decode(found.manifest)
        Reader(manifest, found.buckets).verify(manifest.entries[0])
    word = f"{letter}{found.version}"
    return word if update(word).digest == found.digest else f"{word}'"


def opened(root, keep=3):
    directory = CheckpointDir(Checkpoints(root, keep), False)
    directory.resume(BASE, word_for)
    return directory


def push(directory, words):
    for word in words.split():
        draft = directory.draft(update(word))
        draft.publish()
        draft.tidy()


def run(root, words, keep=3):
    """A writer that is killed after these pushes."""
    push(directory := opened(root, keep), words)
    directory.release()


def resumed(root):
    return " ".join(CheckpointDir(Checkpoints(root), False).resume(BASE, word_for))


def damage(root, word):
    folder = "weights" if word[0] == "w" else f"adapter-{NAMES[word[0]]}"
    (path,) = root.glob(f"{folder}/v{int(word[1:]):08}-*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("[!.]*") if path.is_file()}


def images_during(root, work):
    """Each state that the directory goes through, as a kill could leave it."""
    images = []

    def photograph(frame, event, _):
        if "weightsync/checkpoints/" not in frame.f_code.co_filename:
            return None
        if frame.f_code.co_name in ("publish", "write", "set_aside", "tidy") and (now := contents(root)) not in images:
            images.append(now)
        return photograph

    previous = sys.gettrace()
    sys.settrace(photograph)
    try:
        work()
    finally:
        sys.settrace(previous)
    for number, image in enumerate(images):
        copy = root.with_name(f"image{number}")
        for path, content in image.items():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            (copy / path).write_bytes(content)
        yield copy


@pytest.mark.parametrize(
    ("pushes", "damaged", "expected"),
    [
        (IN_STEP, "w2", "w1 a1"),
        (IN_STEP, "a2", "w1 a1"),
        ("a1 w1 a2 w2", "w2", "w1 a1"),
        ("a1 w1 a2 w2", "a2", "w1 a1"),
        ("w1 a1 e1 w2 a2 e2", "e2", "w1 e1 a1"),
        ("t7 w1 a1 w2 a2", "w2", "w1 a1 t7"),
        ("w0 a5 a6 a7", "a7", "w0 a6"),
        ("w1 a10 a11 w2 a12", "w2", "w1 a11"),
        ("a1 e1 a2 e2 a3", "e2", "e1 a3"),
        ("a1 e1 a2 e2", "a2", "e1 a1"),
        ("w0 e1 a1 e2 a2 e3", "a2", "w0 e1 a1"),
    ],
)
def test_damage_falls_back_to_versions_that_went_together(pushes, damaged, expected, tmp_path):
    run(tmp_path, pushes)
    damage(tmp_path, damaged)
    with pytest.warns(UserWarning, match="damaged"):
        assert resumed(tmp_path) == expected
    run(tmp_path, "t8", keep=1)
    assert resumed(tmp_path) == expected.removesuffix(" t7") + " t8"


@pytest.mark.parametrize(
    ("pushes", "expected"),
    [
        (f"{IN_STEP} w3", "w2 a2"),
        (f"{IN_STEP} w3 w3", "w2 a2"),
        (f"{IN_STEP} a3", "w2 a2"),
        ("a0 w0 w1 a1 w2", "w1 a1"),
        ("w1 a1 e1 w2 a2 e2 w3 a3", "w2 e2 a2"),
        (f"{IN_STEP} w3 a3 w2", "w2 a2"),
        (f"{IN_STEP} w3 a3 w2'", "w1 a1"),
        (f"{IN_STEP} w2'", "w1 a1"),
        ("w1 a10 w2 a20 w3 a30 w2", "w2 a20"),
    ],
)
def test_a_step_that_was_cut_short_is_passed_over_aloud(pushes, expected, tmp_path):
    run(tmp_path, pushes)
    with pytest.warns(UserWarning, match="not whole steps"):
        assert resumed(tmp_path) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keep", [1, 3])
@pytest.mark.parametrize(
    ("pushes", "expected"),
    [
        ("w0 a0 a1", "w0 a1"),
        ("a1 w1 w2", "w2 a1"),
        (f"{IN_STEP} a3 a4", "w2 a4"),
        (f"{IN_STEP} w2 a2 w2 a2 w2' a2'", "w2' a2'"),
        (f"{IN_STEP} w2' a2", "w2' a2"),
        (f"{IN_STEP} w3 a3 w1' a1'", "w1' a1'"),
        ("w1 a10 w2 a20 w3 a30 a10' w1'", "w1' a10'"),
        ("w0 a5 a6 a7 a5'", "w0 a5'"),
    ],
)
def test_whatever_else_was_acknowledged_is_resumed(pushes, expected, keep, tmp_path):
    run(tmp_path, pushes, keep)
    assert resumed(tmp_path) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("last", "expected"), [("w3", "w3 a2"), ("a3", "w2 a3"), ("w0", "w0 a2")])
def test_a_writer_that_closes_is_resumed_as_it_ended(last, expected, tmp_path):
    push(directory := opened(tmp_path), f"{IN_STEP} {last}")
    directory.close()
    assert resumed(tmp_path) == expected


def test_a_writer_that_has_lost_its_lock_leaves_the_next_ones_record_alone(tmp_path):
    push(first := opened(tmp_path), f"{IN_STEP} w3")
    (tmp_path / ".writer").unlink()
    run(tmp_path, "w4 a4 w5")
    first.close()
    assert resumed(tmp_path) == "w4 a4"


@pytest.mark.parametrize("keep", [1, 3])
@pytest.mark.parametrize("step", ["w3 a3", "a3 w3"])
def test_a_kill_anywhere_in_a_step_leaves_a_whole_step_and_the_run_goes_on(step, keep, tmp_path):
    push(directory := opened(tmp_path / "live", keep), IN_STEP)
    found = []
    for image in images_during(tmp_path / "live", lambda: push(directory, step)):
        found.append(resumed(image))
        run(image, "w4 a4", keep)
        assert resumed(image) == "w4 a4"
    assert (found, set(found)) == (sorted(found), {"w2 a2", "w3 a3"})


@pytest.mark.parametrize(
    ("pushes", "harm"),
    [
        (f"{IN_STEP} e2", lambda root: damage(root, "w2")),
        ("w1 a1 a2 w2 a3 a4 a5", lambda root: damage(root, "w2")),
        (IN_STEP, lambda root: shutil.rmtree(root / "weights")),
        (f"{IN_STEP} w0", lambda root: None),
    ],
)
def test_with_no_pairing_left_it_refuses_and_its_advice_works(pushes, harm, tmp_path):
    run(tmp_path, pushes)
    harm(tmp_path)
    with pytest.raises(UpdateError, match=r"no whole versions of the weights and of .*'policy' that were trained"):
        resumed(tmp_path)
    (tmp_path / "pairings.json").unlink()
    (tmp_path / "weights/v00000002.json").unlink(missing_ok=True)
    assert resumed(tmp_path).endswith(("a2", "a5"))


@pytest.mark.parametrize("record", [None, "{"], ids=["none", "garbled"])
def test_with_no_record_the_newest_go_together_and_so_do_equal_numbers(record, tmp_path):
    run(tmp_path, f"{IN_STEP} a3 a4", keep=4)
    (tmp_path / "pairings.json").write_text(record) if record else (tmp_path / "pairings.json").unlink()
    assert resumed(tmp_path) == "w2 a4"
    damage(tmp_path, "w2")
    assert resumed(tmp_path) == "w1 a1"


def test_the_stored_record_is_read_and_is_written_as_it_was(tmp_path):
    stored, served = Path(__file__).parents[1] / "stored/1", Pairings(None, {})
    for version in (1, 2):
        served = served.with_adapter("policy", VersionId(version, "a" * 32)).with_weights(VersionId(version, "b" * 32))
    assert resuming.read(stored) == served.histories
    resuming.write(tmp_path, served)
    assert (tmp_path / "pairings.json").read_text() == (stored / "pairings.json").read_text()


def test_an_adapter_that_has_only_the_damaged_policys_steps_is_refused(tmp_path):
    run(tmp_path, "a1 a2 e2")
    damage(tmp_path, "a2")
    with pytest.raises(UpdateError, match=r"'policy' is damaged from version 2, and .*adapter-ema has no whole"):
        resumed(tmp_path)
    shutil.rmtree(tmp_path / "adapter-ema")
    assert resumed(tmp_path) == "a1"


def digests_in(root, name):
    return {lora.Adapter.load(path).digest for path in root.glob(f"adapter-{name}/*.safetensors")}


def test_a_rewind_after_a_restart_leaves_out_the_abandoned_runs_adapters_and_deletes_nothing(tmp_path):
    """The average counts its own versions, so that their numbers say nothing of the policy's."""

    def restart(*pushes):
        with engines.engine("ddpm", checkpoint_dir=tmp_path, keep_checkpoints=4) as engine:
            found = {name: one["version"] for name, one in engine.status()["adapters"].items()}
            for name, version, seed in pushes:
                adapter = engines.adapter("ddpm", seed)
                engine.update_lora(weightsync.pack(adapter, version=version, name=name), rewind=True)
        return found

    restart(("turbo", 0, 0), ("policy", 10, 0), ("ema", 1, 0), ("policy", 20, 1), ("ema", 2, 1))
    assert restart(("policy", 20, 1)) == {"ema": 2, "policy": 20, "turbo": 0}
    assert restart(("policy", 15, 2)) == {"ema": 2, "policy": 20, "turbo": 0}
    assert (len(digests_in(tmp_path, "policy")), len(digests_in(tmp_path, "ema"))) == (3, 2)
    assert restart(("ema", 2, 2)) == {"policy": 15, "turbo": 0}
    assert restart() == {"ema": 2, "policy": 15, "turbo": 0}


@pytest.mark.parametrize("word", ["a1'", "a3", "w1'", "w3"])
def test_a_withdrawn_push_leaves_the_directory_as_it_was(word, tmp_path):
    push(directory := opened(tmp_path), "w1 a1 e1 w2 a2 e2")
    before, served = contents(tmp_path), directory.served
    (draft := directory.draft(update(word), ["ema"] if word == "a1'" else [])).publish()
    draft.withdraw()
    assert (contents(tmp_path), directory.served) == (before, served)


@pytest.mark.filterwarnings("error")
def test_a_removed_adapter_keeps_its_files_and_is_not_resumed(tmp_path):
    with engines.engine("ddpm", 4, checkpoint_dir=tmp_path) as engine:
        (notes := tmp_path / "adapter-policy/notes.partial").touch()
        engine.remove_lora("policy")
    assert digests_in(tmp_path, "policy") == {engines.adapter("ddpm").digest}
    with engines.engine("ddpm", checkpoint_dir=tmp_path) as engine:
        assert engine.status()["adapters"] == {}
        engine.update_lora(weightsync.pack(engines.adapter("ddpm", 1), version=0))
    assert (Checkpoints(tmp_path).newest("policy").version, notes.exists()) == (0, True)


@pytest.mark.parametrize("letter", "aw")
def test_what_a_killed_push_left_goes_before_the_next_is_written(letter, tmp_path, monkeypatch):
    push(directory := opened(tmp_path / "live", 1), f"{letter}1")
    images = list(images_during(tmp_path / "live", lambda: push(directory, f"{letter}2")))
    counts, real = [], Draft.publish
    monkeypatch.setattr(
        Draft, "publish", lambda draft: counts.append(len(list(draft.folder.glob("*.safetensors*")))) or real(draft)
    )
    for image in images:
        run(image, f"{letter}3", keep=1)
    assert set(counts) == {2}


def test_a_reader_starts_again_if_the_writer_replaces_an_adapter_under_it(tmp_path, monkeypatch):
    push(writer := opened(tmp_path, 1), "a1")
    due, real = ["a2"], lora.Adapter.load
    monkeypatch.setattr(lora.Adapter, "load", lambda path: push(writer, due.pop() if due else "") or real(path))
    assert resumed(tmp_path) == "a2"
    due += ["a3"]
    assert Checkpoints(tmp_path).newest("policy").version == 3
    due += [f"a{version}" for version in range(9, 3, -1)]
    with pytest.raises(UpdateError, match="faster than they can be read"):
        resumed(tmp_path)


def test_a_reader_starts_again_if_the_weights_go_between_choosing_and_loading_them(tmp_path, monkeypatch):
    def bias(version):
        return weightsync.pack_weights({"conv_out.bias": torch.full((3,), version / 10)}, version=version)

    def bind_after_a_push(*arguments):
        monkeypatch.setattr(executor, "bind", real)
        writer.update_weights(bias(2))
        return real(*arguments)

    with engines.engine("ddpm", checkpoint_dir=tmp_path, keep_checkpoints=1) as writer:
        writer.update_weights(bias(1))
        real = executor.bind
        monkeypatch.setattr(executor, "bind", bind_after_a_push)
        with engines.engine("ddpm", checkpoint_dir=tmp_path) as reader:
            assert reader.status()["weights"] == {"version": 2, "digest": bias(2).digest}


def test_a_push_reads_no_earlier_manifest_twice(tmp_path, monkeypatch):
    read, real = [], weights_checkpoints.read_manifest
    monkeypatch.setattr(
        weights_checkpoints, "read_manifest", lambda path, newest: read.append(path) or real(path, newest)
    )
    run(tmp_path, " ".join(f"w{version}" for version in range(10)), keep=100)
    assert len(read) == 10


@pytest.mark.soak
def test_a_push_is_linear_in_the_versions_that_are_kept(tmp_path):
    def seconds(count):
        run(root := tmp_path / str(count), f"a{count}")
        for path in list(root.glob("adapter-policy/*")):
            for version in range(count):
                os.link(path, path.with_name(path.name.replace(f"{count:08}", f"{version:08}", 1)))
        directory, start = opened(root, keep=2 * count), time.process_time()
        push(directory, f"a{count + 1}")
        return time.process_time() - start

    assert seconds(20_000) < 25 * seconds(2000)
