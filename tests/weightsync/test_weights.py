"""An update of weights on its own: buckets, verification, and sums."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsync import UpdateError, pack_weights
from weightsync.weights import buckets
from weightsync.weights.manifest import DTYPES, FLOATS, WeightsManifest
from weightsync.weights.update import Reader, Term, summed

BUCKET = 256


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", BUCKET)


def read(manifest, held, dtype=None):
    reader = Reader(manifest, held)
    return {entry.name: reader.tensor(entry, dtype) for entry in manifest.entries}


def unpacked(update, dtype=None):
    return read(WeightsManifest.decode(update.manifest), update.buckets, dtype)


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert found[name].dtype == tensor.dtype
        assert found[name].double().equal(tensor.double()), name


def sizes(held):
    return [sum(map(len, bucket)) for bucket in held]


def some():
    torch.manual_seed(0)
    return {"a": torch.randn(7, 21), "b": torch.randn(5).bfloat16(), "c": torch.arange(9)}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(list(DTYPES.values())), st.lists(st.integers(0, 9), max_size=3)), min_size=1))
def test_any_tensors_come_back_from_buckets_that_are_full(forms):
    torch.manual_seed(0)
    tensors = {f"t{number}": (3 * torch.rand(shape)).to(dtype) for number, (dtype, shape) in enumerate(forms)}
    update = pack_weights(tensors, version=0)
    assert_same(unpacked(update), tensors)
    assert sum(sizes(update.buckets)) == sum(tensor.nbytes for tensor in tensors.values())
    assert all(size <= BUCKET for size in sizes(update.buckets))
    assert all(size > BUCKET - 64 for size in sizes(update.buckets)[:-1])


def test_it_is_a_snapshot_whose_digest_follows_the_values_alone(monkeypatch):
    tensors = some()
    update = pack_weights(tensors, version=3)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1 << 20)
    assert (update.version, update.digest) == (3, pack_weights(dict(reversed(tensors.items())), version=4).digest)
    tensors["b"][4] += 1
    assert update.digest != pack_weights(tensors, version=3).digest
    assert_same(unpacked(update), some())


def test_every_byte_is_verified():
    update = pack_weights(some(), version=0)
    for piece in (piece for bucket in update.buckets for piece in bucket):
        for at in range(len(piece)):
            piece[at] ^= 1
            with pytest.raises(UpdateError, match=r"version 0 of the weights is corrupt: the bytes of [abc] "):
                unpacked(update)
            piece[at] ^= 1
    for at, byte in enumerate(update.manifest):
        with pytest.raises(UpdateError, match="corrupt"):
            WeightsManifest.decode(update.manifest[:at] + bytes([byte ^ 1]) + update.manifest[at + 1 :])


@pytest.mark.parametrize(
    "damage",
    [
        lambda held: held[:-1],
        lambda held: held[::-1],
        lambda held: [*held[:-1], held[-1][:-1]],
        lambda held: [[held[0][0][:-4]], *held[1:]],
        lambda held: [None, *held[1:]],
    ],
)
def test_a_bucket_that_is_missing_cut_or_misplaced_is_refused(damage):
    update = pack_weights(some(), version=0)
    with pytest.raises(UpdateError, match=r"has not all come: bucket \d lacks its part of [abc] "):
        unpacked(dataclasses.replace(update, buckets=damage(update.buckets)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_non_finite_values_are_refused_by_name(dtype, value):
    dtype = DTYPES[dtype]
    extremes = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=torch.float64).to(dtype)
    bad = torch.tensor([*[0.0] * 300, value]).to(dtype)
    if bad.float().isfinite().all():  # this dtype has no Inf
        bad = torch.tensor([torch.nan]).to(dtype)
    with pytest.raises(UpdateError, match=r"non-finite values \(NaN or Inf\) in:\n  bad$"):
        pack_weights({"fine": extremes, "bad": bad}, version=0)


def test_a_cast_rounds_as_torch_does_and_an_overflow_is_refused():
    tensors = {"a": torch.randn(300)}
    assert_same(unpacked(pack_weights(tensors, version=0), torch.bfloat16), {"a": tensors["a"].bfloat16()})
    with pytest.raises(UpdateError, match="in big once it is cast to float16"):
        unpacked(pack_weights({"big": torch.tensor([1e5])}, version=0), torch.float16)


@pytest.mark.parametrize("version", [-1, 1.0, True, "1", None, 2**63])
def test_a_version_is_a_whole_number(version):
    with pytest.raises(ValueError, match=r"version must be (a whole number|at least 0|at most 9,)"):
        pack_weights(some(), version=version)


@settings(max_examples=40)
@given(st.lists(st.sets(st.integers(0, 11), min_size=1), min_size=1, max_size=30))
def test_a_sum_has_the_newest_values_and_nothing_else(updates):
    lengths = [1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233]
    wanted, total = {}, []
    for version, numbers in enumerate(updates):
        tensors = {f"t{number}": torch.arange(lengths[number]) + 0.5 + 1000 * version for number in sorted(numbers)}
        wanted |= tensors
        update = pack_weights(tensors, version=version)
        later = Term(WeightsManifest.decode(update.manifest), update.buckets, update.buckets)
        manifest, held = summed([*total, later], list)
        total = [Term(manifest, held, held)]
        assert_same(read(manifest, held), wanted)
        assert (manifest.version, manifest.digest) == (version, update.digest)
        assert sum(sizes(held)) == sum(tensor.nbytes for tensor in wanted.values())
        assert sum(size < BUCKET / 2 for size in sizes(held)) <= 1


def test_an_update_of_everything_is_kept_as_it_came():
    updates = [pack_weights(some(), version=version) for version in range(2)]
    terms = [Term(WeightsManifest.decode(one.manifest), one.buckets, ()) for one in updates]
    _, held = summed(terms, np.concatenate)
    assert list(map(id, held)) == list(map(id, updates[1].buckets))
