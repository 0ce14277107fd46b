"""Pushes and replay on two gloo ranks. The scenarios are in on_each_rank.py, and share one launch."""

import json
from pathlib import Path

import pytest

from tests.distributed.gathers import BUCKET, LAYOUTS
from tests.distributed.on_each_rank import RETRAINED, SHUFFLED
from tests.support.ranks import torchrun


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    torchrun(Path(__file__).with_name("on_each_rank.py"), folder := tmp_path_factory.mktemp("ranks"))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("scenario", SHUFFLED)
def test_ranks_that_draw_other_samples_keep_step_and_get_one_processs_gradient(ranks, scenario):
    for found in (rank[scenario] for rank in ranks):
        assert max(found["gap"], found["diagnosed"]) <= (1e-5 if "inexact" in scenario else 0)
        assert found["gradient"] < 1e-5


@pytest.mark.parametrize("scenario", ["recipe sd35", "recipe flux", "recipe qwen", "recipe wan22", "fsdp1 uncast"])
def test_mixed_precision_can_be_matched_by_hand(ranks, scenario):
    for found in (rank[scenario] for rank in ranks):
        assert (found["gaps"], found["causes"], found["warnings"]) == ([0, 0], [], [[]] * 4)
        assert [cause.partition(":")[0] for cause in found["later"]] == ["another adapter digest"]


@pytest.mark.parametrize(
    ("scenario", "cause", "warning"),
    [
        ("fsdp2 default", "Set cast_forward_inputs=False", None),
        ("fsdp2 norms", "float32 on the engine, in transformer.scale_shift_table", None),
        ("fsdp2 masters pushed", "from_peft(model, dtype=torch.bfloat16)", None),
        ("fsdp2 other base", "differ from the engine's in transformer.proj_out.weight", "rollout.diagnose"),
        ("fsdp1 masters", "Set cast_root_forward_inputs=False", None),
    ],
)
def test_a_sharded_trainers_fault_is_named_once_for_each_version(ranks, scenario, cause, warning):
    for found in (rank[scenario] for rank in ranks):
        assert [cause in one for one in found["causes"]] == [True]
        assert [[(warning or cause) in one for one in epoch] for epoch in found["warnings"]] == [[True], []] * 2


@pytest.mark.parametrize("scenario", ["fsdp2 off policy", "fsdp2 weights off policy", "fsdp2 cast state off policy"])
def test_shards_tell_whether_a_replay_is_on_policy_with_no_collective(ranks, scenario):
    assert [rank[scenario] for rank in ranks] == [[0, 1]] * 2


def test_a_sharded_trainers_state_dict_that_is_partial_or_at_another_scale_is_an_error(ranks):
    said = ["- a guessed scale", "- a partial adapter", "- another scale", None]
    assert [rank["fsdp2 state dicts"] for rank in ranks] == [said, said]


@pytest.mark.parametrize("scenario", RETRAINED)
def test_trained_weights_are_pushed_and_replayed_exactly(ranks, scenario):
    for found in (rank[scenario] for rank in ranks):
        assert found["gaps"] == [0, 0, 0]
        assert len(set(found["bases"])) == 3
        assert found["bases"][-1] == found["fresh"]


@pytest.mark.parametrize("scenario", LAYOUTS)
def test_shards_are_sent_whole_and_one_rank_leads(ranks, scenario):
    assert [rank[scenario]["wrong"] for rank in ranks] == [[], []]
    assert [rank[scenario]["leads"] for rank in ranks] == [True, False]


@pytest.mark.parametrize("scenario", ["rows", "rows in bf16", "hsdp", "left unsharded", "state dict"])
def test_each_gather_is_one_full_bucket(ranks, scenario):
    for found in (rank[scenario] for rank in ranks):
        assert found["largest tensor"] > 5 * BUCKET
        assert max(found["gathers"]) <= BUCKET
        assert len(found["gathers"]) <= found["nbytes"] / BUCKET + 2 < found["tensors"]


def test_sharded_weights_are_refused_alike_and_before_any_collective(ranks):
    first, second = (rank["refusals"] for rank in ranks)
    assert first == second
    assert first["gathers"] == []
    causes = ["meta device", "both mean w", "no parameter requires grad"]
    assert [cause in message for cause, message in zip(causes, first["messages"], strict=True)] == [True] * 3


@pytest.mark.parametrize("scenario", ["fsdp1 original parameters", "fsdp1 flat parameters"])
def test_fsdp1_is_packed_only_where_it_has_summoned_its_weights(ranks, scenario):
    first, second = (rank[scenario] for rank in ranks)
    assert first["wrong"] == second["wrong"] == []
    assert first["summoned to the first"] is None
    for refusal in (first["outside"], second["outside"], second["summoned to the first"]):
        assert "summon_full_params" in refusal


def test_the_second_rank_publishes_without_ray_and_its_refs_are_refused(ranks):
    first, second = (rank["second rank's refs"] for rank in ranks)
    assert (second["digest"], second["ray"]) == (first["digest"], False)
    assert "push only those of the first" in second["refusal"]
