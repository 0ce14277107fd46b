import os

import pytest
import torch

import weightsync
from rollout.omni.weights.spool import Spool
from weightsync.weights.update import Reader


def test_the_sum_has_the_newest_of_each_and_its_file_stops_growing(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsync.weights.buckets.BUCKET_BYTES", 8192)
    generator = torch.Generator().manual_seed(0)
    spool, total, expected, sizes = Spool(str(tmp_path)), None, {}, []
    for version in range(200):
        chosen = torch.randperm(12, generator=generator)[: 1 + version % 12].tolist()
        tensors = {f"dit.w{at}": torch.randn(700 * (at + 1), generator=generator) for at in chosen}
        total = spool.added(total, spool.hold(weightsync.pack_weights(tensors, version=version)), list(tensors))
        expected |= tensors
        sizes.append(os.stat(spool.address([])["path"]).st_size)
    reader = Reader(total.manifest, total.buckets)
    torch.testing.assert_close({one.full_name: reader.tensor(one) for one in total.manifest.entries}, expected)
    assert max(sizes) < 3 * sum(one.nbytes for one in expected.values())
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(weightsync.UpdateError, match=r"cannot be written under .*file.* sleep_dir"):
        Spool(str(tmp_path / "file")).hold(weightsync.pack_weights({"w": torch.ones(2)}, version=0))
