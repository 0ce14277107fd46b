import os
import shutil
import sys

import pytest

import lora
import weightsync
from tests.support.adapters import adapter_for, net
from weightsync.checkpoints.adapters import Checkpoints

ADAPTERS = [adapter_for(net(), seed=seed) for seed in range(3)]


def update(version, which=None, name="policy"):
    return weightsync.pack(ADAPTERS[version % 3 if which is None else which], version=version, name=name)


def stored(root):
    return sorted(int(path.stem[1:]) for path in root.glob("*/v*.json"))


def newest(root, name="policy"):
    found = Checkpoints(root).newest(name)
    return found.version, found.digest


def test_it_keeps_the_last_few_and_a_rewind_sets_later_ones_aside(tmp_path):
    store = Checkpoints(tmp_path, keep=3)
    for version in range(6):
        store.save(update(version))
    assert stored(tmp_path) == [3, 4, 5]
    store.save(update(4, which=0))
    assert stored(tmp_path) == [3, 4]
    assert newest(tmp_path) == (4, ADAPTERS[0].digest)
    digests = sorted(lora.Adapter.load(path).digest for path in tmp_path.glob("*/*.safetensors"))
    assert digests == sorted(ADAPTERS[which].digest for which in (0, 0, 2))


def test_any_name_stays_inside_the_folder(tmp_path):
    store = Checkpoints(tmp_path / "store")
    for name in ("..", "a/../../b", "ü %"):
        store.save(update(1, name=name))
    store.remove("..")
    assert store.names() == ["a/../../b", "ü %"]
    assert os.listdir(tmp_path) == ["store"]


@pytest.mark.parametrize(("version", "which"), [(5, 2), (2, 0), (4, 0)], ids=["next", "rewind", "rewrite"])
def test_a_kill_before_any_line_of_a_write_leaves_the_old_or_the_new(tmp_path, version, which):
    store = Checkpoints(tmp_path / "live")
    for earlier in range(5):
        store.save(update(earlier))
    pending, images = update(version, which), []

    def photograph(frame, event, _):
        if (
            not frame.f_code.co_filename.endswith(("checkpoints/adapters.py", "checkpoints/folder.py", "writing.py"))
            or "<" in frame.f_code.co_name
        ):
            return None
        images.append(shutil.copytree(store.root, tmp_path / str(len(images))))
        return photograph

    sys.settrace(photograph)
    try:
        store.save(pending)
    finally:
        sys.settrace(None)
    assert {newest(image) for image in images} == {(4, ADAPTERS[1].digest), (version, pending.digest)}
    for image in images[:: len(images) // 10]:
        Checkpoints(image, keep=1).save(update(9))
        assert len(list(image.glob("*/*"))) == 2


@pytest.mark.parametrize("pattern", ["v00000001.json", "v00000001-*"])
def test_a_damaged_checkpoint_is_passed_over_aloud(tmp_path, pattern):
    for version in range(2):
        Checkpoints(tmp_path).save(update(version))
    (path,) = tmp_path.glob(f"*/{pattern}")
    path.write_bytes(path.read_bytes()[:-3] + b"\x01\x01\x01")
    with pytest.warns(UserWarning, match="damaged"):
        assert newest(tmp_path) == (0, ADAPTERS[0].digest)
    next(tmp_path.glob("*/v00000000-*")).unlink()
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(weightsync.UpdateError, match="every checkpoint"):
        newest(tmp_path)
