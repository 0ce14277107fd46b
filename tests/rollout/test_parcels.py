"""How an update reaches vLLM-Omni's ranks. None of this needs vLLM."""

import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import weightsync
from rollout.omni import Workers
from rollout.omni.parcels import Mailbox, OutOfReach, Post
from tests.support import engines

opened = Mailbox().opened


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_a_rank_reads_exactly_the_bytes_and_cannot_write_them(size):
    sent = np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)
    parcel = Post().pack(sent)
    got = opened(parcel.address)
    assert (got.tobytes(), got.flags.writeable) == (sent.tobytes(), False)


def test_another_process_can_open_it_until_it_is_dropped():
    parcel = Post().pack(b"abc")
    address, read = parcel.address, [sys.executable, "-c", "import sys; print(open(sys.argv[1]).read())"]
    assert subprocess.check_output([*read, address["path"]], text=True) == "abc\n"
    del parcel
    with pytest.raises(OutOfReach):
        opened(address)


def test_a_rank_keeps_a_mapping_only_while_the_sender_keeps_the_parcel():
    post, mailbox = Post(), Mailbox()
    parcel = post.pack(b"abc")
    name, first = parcel.address["name"], mailbox.opened(parcel.address).ctypes.data
    post.take_back(parcel)
    again = mailbox.opened(post.pack(b"xyz").address)
    assert (again.tobytes(), again.ctypes.data) == (b"xyz", first)
    del parcel, again
    mailbox.opened(b"another")
    assert name not in Path("/proc/self/maps").read_text()


def test_a_file_that_only_has_its_number_is_not_read(tmp_path):
    parcel = Post().pack(b"abc")
    (tmp_path / "other").write_bytes(b"xyz")
    with (tmp_path / "other").open() as other, pytest.raises(OutOfReach, match="another file"):
        opened(parcel.address | {"path": f"/proc/{os.getpid()}/fd/{other.fileno()}"})


def test_a_file_that_cannot_be_mapped_is_out_of_reach():
    parcel = Post().pack(b"abc")
    with mock.patch("mmap.mmap", side_effect=PermissionError("denied")), pytest.raises(OutOfReach, match="denied"):
        opened(parcel.address)


def test_ranks_out_of_reach_get_the_bytes_after_one_warning(caplog):
    post, tried = Post(), []

    def far_away(sent):
        tried.append(type(sent))
        return opened(sent | {"path": "/proc/0/fd/0"} if isinstance(sent, dict) else sent).tobytes()

    assert [post.send(post.pack(data), far_away) for data in (b"one", b"two")] == [b"one", b"two"]
    assert (tried, len(caplog.records)) == ([dict, bytes, bytes], 1)


def test_memory_is_used_again_only_once_its_version_is_replaced():
    held, names = {}, set()

    def collective_rpc(method, args):
        update = weightsync.Update(args[0], opened(args[1]))
        held[update.name] = update
        names.add(args[1]["name"])
        return {"results": [{"name": update.name, "version": update.version, "digest": update.digest, "layers": 1}]}

    workers = Workers(types.SimpleNamespace(engine=types.SimpleNamespace(collective_rpc=collective_rpc)))
    for version, name in enumerate(["policy", "ema", "policy", "policy", "ema", "policy"]):
        workers.update_lora(weightsync.pack(engines.adapter("ddpm", seed=version), version=version, name=name))
        for update in held.values():
            assert weightsync.update.unpack(update)[1].digest == engines.adapter("ddpm", seed=update.version).digest
    assert len(names) == 3
