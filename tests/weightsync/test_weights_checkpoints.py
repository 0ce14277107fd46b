"""The sum of the updates of weights on disk, against a plain dict and the safetensors library."""

import errno
import json
import os
import pickle
import random
import resource
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import weightsync
from weightsync import UpdateError
from weightsync.checkpoints.tensor_files import FileRange
from weightsync.checkpoints.weights import WeightsCheckpoints
from weightsync.weights import buckets
from weightsync.weights.manifest import DTYPES, WeightsManifest
from weightsync.weights.update import Reader

BUCKET = 1024
SIZES = {"large": 700, "a": 10, "b": 20, "c": 30}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", BUCKET)


def values(version, names=SIZES, sizes=SIZES):
    generator = torch.Generator().manual_seed(version)
    return {f"unet.{name}": torch.randn(sizes[name], generator=generator) for name in names}


def packed(tensors, version):
    bare = {name.removeprefix("unet."): tensor for name, tensor in tensors.items()}
    return weightsync.pack_weights(bare, version=version, component="unet")


def save(store, tensors, version):
    draft = store.draft(packed(tensors, version), None)
    draft.publish()
    draft.tidy()
    return tensors


def opened(root, keep=3):
    return WeightsCheckpoints(root, keep)


def bits(tensors):
    return {
        name: (one.dtype, one.shape, one.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, one in tensors.items()
    }


def read(update):
    manifest = WeightsManifest.decode(update.manifest)
    reader = Reader(manifest, update.buckets)
    return bits({entry.full_name: reader.tensor(entry) for entry in manifest.entries})


def files_of(manifest):
    return {name: manifest.with_name(row["file"]) for name, row in json.loads(manifest.read_text())["tensors"].items()}


def by_the_library(manifest):
    loaded = [pair for path in set(files_of(manifest).values()) for pair in load_file(path).items()]
    assert len(loaded) == len(dict(loaded))
    return bits(dict(loaded))


def contents(root):
    return {path.name: path.read_bytes() for path in root.glob("*/*")}


def two_versions(root):
    """The store, and the sum at each."""
    store = opened(root)
    first = save(store, values(0), 0)
    return store, first, first | save(store, values(1, ["a"]), 1)


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_updates_gives_their_sum_in_bounded_files(seed, tmp_path):
    chance, keep = random.Random(seed), 1 + seed % 3
    sizes = {f"w{number}": chance.choice([1, 3, 8, 30, 60, 127, 128, 700]) for number in range(40)}
    store, total, kept, version = opened(tmp_path, keep), {}, {}, 10
    for step in range(40):
        names = chance.sample(list(sizes), chance.choice([1, 1, 1, 2, 5, 40]))
        tensors = values(step, [f"w{step % 40}"] if seed == 0 else names, sizes)
        pushed, before = max(0, version + chance.choice([1, 1, 1, 1, 2, 0, -2])), contents(tmp_path)
        draft = store.draft(packed(tensors, pushed), None)
        if chance.random() < 0.2:
            if chance.random() < 0.5:
                draft.publish()
            draft.withdraw()
            assert contents(tmp_path) == before
            continue
        draft.publish()
        draft.tidy()
        version, total = pushed, total | tensors
        kept = dict([*((number, one) for number, one in kept.items() if number < version), (version, total)][-keep:])
        manifests = {int(path.stem[1:]): path for path in tmp_path.glob("*/*.json")}
        assert {number: by_the_library(path) for number, path in manifests.items()} == {
            number: bits(one) for number, one in kept.items()
        }
        listed = {number: set(files_of(path).values()) for number, path in manifests.items()}
        aside = {path: files_of(path).values() for path in tmp_path.glob("*/*.aside")}
        assert set(tmp_path.glob("*/*")) == set(manifests.values()).union(*listed.values(), aside, *aside.values())
        assert len(manifests) + len(aside) <= keep
        assert len(listed[version]) <= 2 + sum(one.nbytes for one in total.values()) // (BUCKET // 2)
        if chance.random() < 0.3:
            store = opened(tmp_path, keep)
        newest = store.newest()
        assert (newest.version, newest.digest, read(newest)) == (version, packed(tensors, 0).digest, bits(total))


def test_every_dtype_and_odd_shape_opens_in_the_library(tmp_path):
    tensors = {f"unet.{name}": torch.arange(3).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"unet.scalar": torch.tensor(2.0), "unet.empty": torch.zeros(0, 4), 'unet.ü "': torch.eye(2)}
    save(opened(tmp_path), tensors, 0)
    assert by_the_library(tmp_path / "weights/v00000000.json") == read(opened(tmp_path).newest()) == bits(tensors)


def test_tied_tensors_are_stored_once(tmp_path):
    tied = dict.fromkeys(["unet.a", "unet.b"], torch.arange(200.0))
    opened(tmp_path).draft(packed(tied, 0).renamed(["unet.a"] * 2), None).publish()
    assert by_the_library(tmp_path / "weights/v00000000.json") == bits({"unet.a": torch.arange(200.0)})


def test_a_small_update_that_is_repeated_writes_only_itself(tmp_path):
    sizes = {f"w{number}": 40 for number in range(50)}
    save(store := opened(tmp_path), values(0, sizes, sizes), 0)
    for version in (1, 2):
        before = {path.stat().st_ino for path in tmp_path.glob("*/*")}
        tensors = save(store, values(version, ["w3", "w30"], sizes), version)
    (new,) = [path for path in tmp_path.glob("*/*.safetensors") if path.stat().st_ino not in before]
    assert bits(load_file(new)) == bits(tensors)


def test_a_tensor_of_many_buckets_is_written_and_read_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", bucket := 1 << 20)
    sizes = {"large": 3 * bucket} | {f"w{number}": bucket // 32 for number in range(64)}
    save(opened(tmp_path / "source"), values(0, sizes, sizes), 0)
    later = packed(values(1, list(sizes)[1::4], sizes), 1)
    tracemalloc.start()
    try:
        store = opened(tmp_path / "copy")
        for update in (opened(tmp_path / "source").newest(), later):
            store.draft(update, None).publish()
        store.newest()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert bucket <= peak < 3 * bucket


def test_buckets_travel_whole_and_any_threads_in_any_order_read_each_byte_once(tmp_path, monkeypatch):
    sizes = {f"w{number}": 50 * number + 1 for number in range(20)}
    tensors = values(0, sizes, sizes)
    save(opened(tmp_path), tensors, 0)
    update, nbytes, real = opened(tmp_path).newest(), [], FileRange.read
    monkeypatch.setattr(FileRange, "read", lambda span: nbytes.append(span.nbytes) or real(span))
    manifest = WeightsManifest.decode(update.manifest)
    entries = random.Random(0).sample(manifest.entries, len(sizes))
    with ThreadPoolExecutor(3) as pool:
        found = dict(pool.map(lambda one: (one.full_name, Reader(manifest, update.buckets).tensor(one)), entries))
    assert (bits(found), sum(nbytes)) == (bits(tensors), manifest.nbytes)
    sent = type(update)(update.manifest, pickle.loads(pickle.dumps(list(update.buckets))))
    shutil.rmtree(tmp_path / "weights")
    assert read(sent) == bits(tensors)


@pytest.mark.parametrize("version", [3, 0, 2], ids=["next", "rewind", "rewrite"])
def test_a_kill_before_any_line_of_a_write_leaves_the_old_or_the_new(version, tmp_path):
    store, _, old = two_versions(tmp_path / "live")
    old |= save(store, values(2, ["c"]), 2)
    tensors, images = values(9, ["large", "b"]), []

    def photograph(frame, event, _):
        if "weightsync/checkpoints/" not in frame.f_code.co_filename:
            return None
        if (image := contents(tmp_path / "live")) not in images:
            images.append(image)
        return photograph

    previous = sys.gettrace()
    sys.settrace(photograph)
    try:
        save(store, tensors, version)
    finally:
        sys.settrace(previous)
    outcomes = []
    for number, image in enumerate(images):
        after = opened(tmp_path / str(number), keep=1)
        after.folder.mkdir(parents=True)
        for name, content in image.items():
            (after.folder / name).write_bytes(content)
        newest = after.newest()
        outcomes.append([(2, bits(old)), (version, bits(old | tensors))].index((newest.version, read(newest))))
        save(after, values(4, ["a"]), 4)
        manifest = after.folder / "v00000004.json"
        assert set(after.folder.iterdir()) == {manifest, *files_of(manifest).values()}
    assert (outcomes, set(outcomes)) == (sorted(outcomes), {0, 1})


def changed(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def flipped(at):
    return changed(lambda content: content[:at] + bytes([content[at] ^ 1]) + content[at:][1:])


LOST = {"missing": os.unlink, "cut": changed(lambda content: content[:-4]), "emptied": changed(lambda content: b"")}
DAMAGED = LOST | {"a bit of a value": flipped(-3), "a bit of the header's length": flipped(6)}
DAMAGED["another dtype"] = changed(lambda content: content.replace(b"F32", b"I32"))
GARBLED = {
    "cut": changed(lambda content: content[:-4]),
    "another name": changed(lambda content: content.replace(b"unet.b", b"unet.d")),
    "another digest": flipped(45),
    "another version's": lambda path: shutil.copy(path.with_name("v00000000.json"), path),
}


@pytest.mark.parametrize(
    ("part", "how"), [*(("tensors", how) for how in DAMAGED), *(("manifest", how) for how in GARBLED)]
)
def test_a_damaged_version_is_passed_over_aloud_and_later_sums_build_on_the_one_before(part, how, tmp_path):
    _, first, _ = two_versions(tmp_path)
    manifest = tmp_path / "weights/v00000001.json"
    GARBLED[how](manifest) if part == "manifest" else DAMAGED[how](files_of(manifest)["unet.a"])
    store = opened(tmp_path)
    with pytest.warns(UserWarning, match=r"damaged checkpoint .*v00000001\.json"):
        assert read(store.newest()) == bits(first)
    later = save(store, values(2, ["b"]), 2)
    assert read(opened(tmp_path).newest()) == bits(first | later)
    assert by_the_library(manifest.with_name("v00000000.json")) == bits(first)


def test_damage_to_a_file_that_all_versions_share_is_an_error(tmp_path):
    two_versions(tmp_path)
    flipped(-3)(files_of(tmp_path / "weights/v00000001.json")["unet.large"])
    with pytest.warns(UserWarning, match=r"unet\.large"), pytest.raises(UpdateError, match="every checkpoint"):
        opened(tmp_path).newest()


@pytest.mark.parametrize(("name", "how"), [*(("large", how) for how in LOST), *(("c", how) for how in DAMAGED)])
def test_a_writer_builds_on_nothing_that_was_damaged_under_it_until_that_is_pushed_again(name, how, tmp_path):
    store, _, total = two_versions(tmp_path)
    DAMAGED[how](files_of(tmp_path / "weights/v00000001.json")[f"unet.{name}"])
    before = contents(tmp_path)
    with pytest.raises(UpdateError, match="cannot be used"):
        store.newest()
    with pytest.raises(UpdateError, match=rf"(?s)version 2 of the weights could not be stored.*unet\.{name}"):
        save(store, values(2, ["b"]), 2)
    assert contents(tmp_path) == before
    total |= save(store, values(2, ["b", name]), 2)
    assert read(opened(tmp_path).newest()) == bits(total)


def test_a_newer_format_is_refused_by_name(tmp_path):
    two_versions(tmp_path)
    (tmp_path / "weights/v00000001.json").write_text('{"format": 2}')
    with pytest.raises(UpdateError, match=r"v00000001\.json has format version 2; upgrade"):
        opened(tmp_path).newest()


def test_a_corrupt_update_changes_nothing(tmp_path):
    store, _, total = two_versions(tmp_path)
    before, update = contents(tmp_path), packed(values(2), 2)
    update.buckets[1][0][5] ^= 1
    with pytest.raises(UpdateError, match=r"corrupt: the bytes of unet\.large"):
        store.draft(update, None)
    assert (contents(tmp_path), read(store.newest())) == (before, bits(total))


@pytest.mark.parametrize(("room", "names"), [(50, ["b"]), (1500, ["large", "b"]), (400, ["a"])])
def test_a_disk_that_fills_in_a_header_a_tensor_or_the_manifest_changes_nothing(room, names, tmp_path):
    store, _, total = two_versions(tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UpdateError, match=f"could not be stored.*{os.strerror(errno.EFBIG)}"):
            save(store, values(2, names), 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    total |= save(store, values(3, ["c"]), 3)
    assert read(opened(tmp_path).newest()) == bits(total)


def test_all_is_flushed_before_it_is_published(tmp_path, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    WeightsCheckpoints(tmp_path, 1).draft(packed(values(0), 0), None)
    assert flushed == {path.stat().st_ino for path in tmp_path.rglob("*")}
