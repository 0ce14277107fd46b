"""How an update reaches vLLM-Omni's ranks. None of this needs vLLM."""

import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import weightsync
from rollout.omni import Workers
from rollout.omni.mapped_files import AdapterReader, AdapterSender, Address, BucketFile, OutOfReach
from tests.support import engines
from weightsync.weights.update import Reader

opened = AdapterReader().opened


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_a_rank_reads_exactly_the_bytes_and_cannot_write_them(size):
    sent = np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)
    parcel = AdapterSender().pack(sent)
    got = opened(parcel.address)
    assert (got.tobytes(), got.flags.writeable) == (sent.tobytes(), False)


def test_another_process_can_open_it_until_it_is_dropped():
    parcel = AdapterSender().pack(b"abc")
    address, read = parcel.address, [sys.executable, "-c", "import sys; print(open(sys.argv[1]).read())"]
    assert subprocess.check_output([*read, address.path], text=True) == "abc\n"
    del parcel
    with pytest.raises(OutOfReach):
        opened(address)


def test_a_rank_keeps_a_mapping_only_while_the_sender_keeps_the_parcel():
    post, mailbox = AdapterSender(), AdapterReader()
    parcel = post.pack(b"abc")
    name, first = parcel.address.name, mailbox.opened(parcel.address).ctypes.data
    post.recycle(parcel)
    again = mailbox.opened(post.pack(b"xyz").address)
    assert (again.tobytes(), again.ctypes.data) == (b"xyz", first)
    del parcel, again
    mailbox.opened(b"another")
    assert name not in Path("/proc/self/maps").read_text()


def test_a_file_that_only_has_its_number_is_not_read(tmp_path):
    parcel = AdapterSender().pack(b"abc")
    (tmp_path / "other").write_bytes(b"xyz")
    with (tmp_path / "other").open() as other, pytest.raises(OutOfReach, match="another file"):
        opened(dataclasses.replace(parcel.address, path=f"/proc/{os.getpid()}/fd/{other.fileno()}"))


def test_a_file_that_cannot_be_mapped_is_out_of_reach():
    parcel = AdapterSender().pack(b"abc")
    with mock.patch("mmap.mmap", side_effect=PermissionError("denied")), pytest.raises(OutOfReach, match="denied"):
        opened(parcel.address)


def test_ranks_out_of_reach_get_the_bytes_after_one_warning(caplog):
    post, tried = AdapterSender(), []

    def far_away(sent):
        tried.append(type(sent))
        return opened(dataclasses.replace(sent, path="/proc/0/fd/0") if isinstance(sent, Address) else sent).tobytes()

    assert [post.send(post.pack(data), far_away) for data in (b"one", b"two")] == [b"one", b"two"]
    assert (tried, len(caplog.records)) == ([Address, bytes, bytes], 1)


def test_memory_is_used_again_only_once_its_version_is_replaced():
    held, names = {}, set()

    def collective_rpc(method, args):
        name, (_, *given), _ = pickle.loads(args[0])
        if name != "stage_adapter":
            return {"results": pickle.dumps([None])}
        update = weightsync.Update(given[0], opened(given[1]))
        held[update.name] = update
        names.add(given[1].name)
        return {"results": pickle.dumps([weightsync.Receipt(update.name, update.version, update.digest, 1)])}

    omni = mock.Mock()
    omni.engine.collective_rpc = collective_rpc
    for version, name in enumerate(["policy", "ema", "policy", "policy", "ema", "policy"]):
        Workers(omni).update_lora(weightsync.pack(engines.adapter("ddpm", seed=version), version=version, name=name))
        for update in held.values():
            assert weightsync.update.unpack(update)[1].digest == engines.adapter("ddpm", seed=update.version).digest
    assert len(names) == 3


def test_the_sum_has_the_newest_of_each_and_its_file_stops_growing(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsync.weights.buckets.BUCKET_BYTES", 8192)
    generator = torch.Generator().manual_seed(0)
    spool, total, expected, sizes = BucketFile(str(tmp_path)), None, {}, []
    for version in range(200):
        chosen = torch.randperm(12, generator=generator)[: 1 + version % 12].tolist()
        tensors = {f"dit.w{at}": torch.randn(700 * (at + 1), generator=generator) for at in chosen}
        total = spool.added(total, spool.hold(weightsync.pack_weights(tensors, version=version)), list(tensors))
        expected |= tensors
        sizes.append(os.stat(total.held[0].path).st_size)
    reader = Reader(total.manifest, total.buckets)
    torch.testing.assert_close({one.full_name: reader.tensor(one) for one in total.manifest.entries}, expected)
    assert max(sizes) < 3 * sum(one.nbytes for one in expected.values())
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(weightsync.UpdateError, match=r"cannot be written under .*file.* sleep_dir"):
        BucketFile(str(tmp_path / "file")).hold(weightsync.pack_weights({"w": torch.ones(2)}, version=0))
