"""Users' own values, which follow their samples."""

import pickle

import numpy as np
import pytest
import torch

from rollout import Rollout
from tests.support import engines
from tests.support.engines import request, same


@pytest.fixture(scope="module")
def batch():
    return engines.engine("ddpm", max_batch_size=3).generate(request("ddpm", group_size=4, steps=2))


def labelled(batch):
    """With columns that can be worked out again from any sample alone."""
    return batch.with_columns(corner=batch.latents[:, 0, :, 0, 0], name=[f"member {seed[2]}" for seed in batch.seeds])


def test_columns_follow_their_samples(batch, tmp_path):
    whole = labelled(batch)
    assert same(whole, batch)
    assert not batch.columns
    assert "columns ['corner', 'name']" in repr(whole)
    pool = Rollout.concat([whole[[3, 1]], whole[:0], whole[::-2], whole[-1]])
    pool.save(tmp_path / "pool")
    travelled = Rollout.load(tmp_path / "pool"), pickle.loads(pickle.dumps(pool))
    for found in (whole[torch.tensor([True, False, False, True])], *whole.batches(), *whole, pool, *travelled):
        assert list(found.columns) == ["corner", "name"]
        assert torch.equal(found.columns["corner"], found.latents[:, 0, :, 0, 0])
        assert found.columns["name"] == [f"member {member}" for _, _, member in found.seeds]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0.5, 1, 2, 3], torch.tensor([0.5, 1, 2, 3])),
        (range(4), torch.arange(4)),
        ((True, False, True, True), torch.tensor([True, False, True, True])),
        (np.arange(4.0)[::-1], torch.tensor([3, 2, 1, 0], dtype=torch.float64)),
        ([np.full(2, row, np.int16) for row in range(4)], torch.arange(4, dtype=torch.int16)[:, None].expand(4, 2)),
        (list(torch.arange(4.0, requires_grad=True)), torch.arange(4.0)),
        (torch.ones(1, dtype=torch.bfloat16).expand(4), torch.ones(4, dtype=torch.bfloat16)),
        (torch.eye(4).to_sparse(), torch.eye(4)),
        ([[1, 2]] * 4, torch.tensor([[1, 2]] * 4)),
    ],
)
def test_numbers_become_a_tensor_that_can_be_stored(batch, given, expected, tmp_path):
    batch.with_columns(value=given).save(tmp_path / "rollout")
    torch.testing.assert_close(Rollout.load(tmp_path / "rollout").columns["value"], expected, rtol=0, atol=0)


def test_a_reward_from_a_model_comes_to_the_host_fit_for_a_loss(batch, device):
    weight = torch.ones(4, requires_grad=True)
    attached = batch.with_columns(reward=weight.to(device) * 2).columns["reward"]
    assert (attached.device.type, attached.requires_grad, attached.tolist()) == ("cpu", False, [2] * 4)
    with torch.inference_mode():
        scored = batch.with_columns(reward=torch.arange(4.0))
    (scored.columns["reward"] * weight).sum().backward()
    assert weight.grad.tolist() == [0, 1, 2, 3]


def test_a_column_is_its_rollouts_own_and_can_be_replaced(batch):
    given, texts = np.zeros(4, np.float32), np.array(list("abcd"))
    first = batch.with_columns(reward=torch.from_numpy(given), array=given, text=texts)
    given += 1
    second = first.with_columns(array=[5] * 4)
    for other in (second, first[:], Rollout.concat([first])):
        other.columns["reward"].add_(1)
        other.columns["text"][0] = "z"
    assert [list(column) for column in first.columns.values()] == [[0] * 4, [0] * 4, list("abcd")]
    assert second.columns["array"].tolist() == [5] * 4
    with pytest.raises(TypeError):
        first.columns["other"] = given


def test_any_name_will_do_and_hides_nothing(batch, tmp_path):
    names = ["self", "latents", "media", "description", "conditioning.float32", "__metadata__", "", "é/\0\ud800"]
    batch.with_columns(**{name: [number] * 4 for number, name in enumerate(names)}).save(tmp_path / "rollout")
    loaded = Rollout.load(tmp_path / "rollout")
    assert same(loaded, batch)
    assert [(int(column[0]), name) for name, column in loaded.columns.items()] == list(enumerate(names))


def test_a_nan_reward_does_not_make_its_sample_non_finite(batch):
    assert batch.with_columns(reward=[torch.nan] * 4).finite.all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.zeros(3), "4 samples, but has 3"),
        (torch.zeros(1, 4), "4 samples, but has 1"),
        (range(10**12), "4 samples, but has 1000000000000"),
        *((lone, "in a tensor, an array or a list") for lone in (1.0, torch.tensor(1.0), None, "abcd", {1, 2, 3, 4})),
        *((mixed, "only strings, or only numbers") for mixed in ([1, 2, 3, None], [1, "a", 2, 3], [[1], [1], [1], []])),
        (torch.zeros(4, dtype=torch.complex128), "is complex128; convert"),
    ],
)
def test_what_cannot_be_a_column_is_refused_by_name(batch, given, message):
    with pytest.raises(ValueError, match=f"the column 'reward' .*{message}"):
        batch.with_columns(reward=given)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, r"the first has \['reward'\], and number 1 has \[\]"),
        ({"reward": [0.5] * 4, "more": [1] * 4}, r"number 1 has \['reward', 'more'\]"),
        ({"reward": list("abcd")}, "and strings"),
        ({"reward": torch.zeros(4, 2)}, r"shape \[\] and entries of the shape \[2\]"),
        ({"reward": [2**24 + 1] * 4}, "float32 would round its int64 values"),
    ],
)
def test_concat_refuses_to_lose_anything(batch, other, message):
    with pytest.raises(ValueError, match=message):
        Rollout.concat([batch.with_columns(reward=[0.5] * 4), batch.with_columns(**other)])


def test_concat_goes_by_name_and_widens_a_dtype(batch):
    parts = batch[:2].with_columns(a=[1, 0], b=["x", "y"]), batch[2].with_columns(b=["z"], a=[0.5])
    columns = Rollout.concat([batch[:0].with_columns(a=[], b=[]), *parts]).columns
    assert (columns["a"].tolist(), columns["b"]) == ([1, 0, 0.5], ["x", "y", "z"])


@pytest.mark.parametrize("std", ["group", "batch", "none"])
def test_advantages_follow_the_groups_through_concat_shuffling_and_filtering(std):
    engine = engines.engine("sd35")
    parts = [engine.generate(request("sd35", group_size=3, steps=1, seed=seed, decode=False)) for seed in (0, 1)]
    rewards = 100 + torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
    rows = [7, 0, 11, 3, 2, 9, 5, 1, 10]  # three of the first and last groups, two of the second and one of the third
    pool = Rollout.concat(parts).with_columns(reward=rewards)[rows]
    expected = []
    for row in rows:
        peers = rewards[[other for other in rows if other // 3 == row // 3]].double()
        spreads = {"group": peers.std(0) if len(peers) > 1 else 0, "batch": rewards[rows].double().std(0)}
        expected.append((rewards[row] - peers.mean(0)) / (spreads[std] + 1e-6 if std in spreads else 1))
    torch.testing.assert_close(pool.advantages(std=std), torch.stack(expected).float())
    assert torch.equal(pool.advantages(rewards[rows, 1].tolist(), std=std), pool.advantages(std=std)[:, 1])


def test_equal_rewards_have_no_advantage_and_verdicts_count_as_numbers(batch):
    assert batch.advantages([1000.1] * 4).tolist() == [0] * 4
    assert batch.advantages([True, False, False, False], std="none").tolist() == [0.75, -0.25, -0.25, -0.25]
    assert batch[:0].advantages([]).shape == (0,)


def test_repeated_prompts_are_not_a_group_and_that_is_said():
    repeated = engines.engine("sd35").generate(request("sd35", prompts=["a cat"] * 2, group_size=1, steps=1))
    with pytest.warns(UserWarning, match="every sample is alone in its group"):
        assert repeated.advantages([0, 1]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"no column 'reward', only \['corner', 'name'\]"),
        ({"rewards": "name"}, "numbers, not strings"),
        ({"rewards": [0, 1, torch.nan, 2]}, r"samples \[2\] have a reward of NaN"),
        ({"rewards": [0, 1]}, "4 samples, but has 2"),
        ({"rewards": "corner", "std": "global"}, "std must be"),
    ],
)
def test_advantages_refuse_what_is_not_a_reward(batch, arguments, message):
    with pytest.raises(ValueError, match=message):
        labelled(batch).advantages(**arguments)
