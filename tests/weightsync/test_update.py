import dataclasses
import subprocess
import sys

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lora
import weightsync
from tests.support.adapters import adapter_for, net
from weightsync.update import Manifest, unpack

ADAPTER = adapter_for(net())
UPDATE = weightsync.pack(ADAPTER, version=3, name="ema")


def test_an_update_is_a_msgpack_manifest_and_one_buffer():
    fields = msgpack.unpackb(UPDATE.manifest)
    assert (fields["format"], fields["name"], fields["version"], fields["digest"]) == (1, "ema", 3, ADAPTER.digest)
    assert (UPDATE.name, UPDATE.version, UPDATE.digest) == ("ema", 3, ADAPTER.digest)
    assert (UPDATE.buffer.dtype, UPDATE.buffer.shape, UPDATE.buffer.flags.writeable) == (
        np.uint8,
        (ADAPTER.nbytes,),
        False,
    )
    assert unpack(UPDATE)[1].scales == ADAPTER.scales


@given(st.data())
def test_any_flipped_bit_is_refused(data):
    field = data.draw(st.sampled_from(["manifest", "buffer"]))
    damaged = np.frombuffer(getattr(UPDATE, field), np.uint8).copy()
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(weightsync.UpdateError, match="corrupt"):
        unpack(dataclasses.replace(UPDATE, **{field: damaged if field == "buffer" else damaged.tobytes()}))


@pytest.mark.parametrize(
    "change",
    [{"buffer": UPDATE.buffer[:-1]}, {"buffer": None}, {"manifest": UPDATE.manifest[:-1]}, {"manifest": b"\x01"}],
)
def test_truncated_or_foreign_parts_are_refused(change):
    with pytest.raises(weightsync.UpdateError, match="corrupt"):
        unpack(dataclasses.replace(UPDATE, **change))


def test_an_update_prints_as_its_name_and_version():
    assert repr(weightsync.pack(ADAPTER, version=7, name="ema")) == "<Update: version 7 of 'ema'>"
    assert repr(weightsync.pack_weights({"w": torch.ones(2)}, version=3)) == "<WeightsUpdate: version 3 of the weights>"
    assert repr(dataclasses.replace(UPDATE, manifest=b"?")) == "<Update: damaged>"


def test_refs_cannot_claim_another_version_than_their_bytes_have(monkeypatch):
    monkeypatch.setattr("weightsync.on_ray.refs.get", lambda values, title, timeout: values)
    refs = weightsync.UpdateRefs(UPDATE.manifest, UPDATE.buffer, UPDATE.header)
    assert refs.fetched(1).digest == ADAPTER.digest
    with pytest.raises(weightsync.UpdateError, match="version 9 of 'ema' is corrupt: its refs lead to version 3"):
        dataclasses.replace(refs, header=refs.header._replace(version=9)).fetched(1)


def test_a_newer_format_is_named():
    manifest = msgpack.packb(msgpack.unpackb(UPDATE.manifest) | {"format": 3})
    with pytest.raises(weightsync.UpdateError, match="format version 3"):
        unpack(weightsync.Update(manifest, UPDATE.buffer))


def test_the_receiver_does_not_trust_the_sender_to_have_checked_values():
    buffer = torch.full((ADAPTER.nbytes,), 255, dtype=torch.uint8)
    digest, _ = lora.buffer.flat.examine(ADAPTER._layout, buffer)
    manifest = Manifest.decode(UPDATE.manifest)._replace(digest=digest).encode()
    with pytest.raises(weightsync.UpdateError, match="non-finite"):
        unpack(weightsync.Update(manifest, buffer.numpy()))


@pytest.mark.parametrize("options", [{"version": -1}, {"version": 1.0}, {"version": True}, {"version": 1, "name": ""}])
def test_bad_versions_and_names(options):
    with pytest.raises(ValueError, match="must be"):
        weightsync.pack(ADAPTER, **options)


def test_a_reused_buffer_never_changes_an_update_that_is_still_held():
    def large(value):
        tensors = {"a.lora_A.weight": torch.full((1, 2 << 20), value), "a.lora_B.weight": torch.ones(1, 1)}
        return weightsync.pack(lora.Adapter.from_state_dict(tensors), version=0)

    view = large(1.0).buffer[:4]
    others = [large(2.0).digest for _ in range(3)]
    assert view.view(np.float32)[0] == 1.0
    assert len(set(others)) == 1


@pytest.mark.slow
def test_the_engine_works_where_ray_and_vllm_are_not_installed():
    program = """
import sys
sys.modules["ray"] = sys.modules["vllm"] = None
import lora, sleepwake, weightsync
assert "diffusers" not in sys.modules
import rollout
from tests.support import adapters, tiny
engine = rollout.Engine(tiny.make("ddpm"), device="cpu")
engine.update_lora(weightsync.pack(adapters.trainer_for(tiny.make("ddpm")), version=7))
print(engine.generate(rollout.Request(steps=1, seed=0)).version)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "7"
