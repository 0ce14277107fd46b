"""Replay on two gloo ranks. The scenarios are in on_each_rank.py, and share one launch."""

import json
from pathlib import Path

import pytest

from tests.distributed.on_each_rank import SHUFFLED
from tests.support.ranks import torchrun


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    torchrun(Path(__file__).with_name("on_each_rank.py"), folder := tmp_path_factory.mktemp("ranks"))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("scenario", SHUFFLED)
def test_ranks_that_draw_other_samples_keep_step_and_get_one_processs_gradient(ranks, scenario):
    for found in (rank[scenario] for rank in ranks):
        assert max(found["gap"], found["diagnosed"]) <= (1e-5 if "rebatch" in scenario else 0)
        assert found["gradient"] < 1e-5


@pytest.mark.parametrize("scenario", ["recipe sd35", "recipe flux", "recipe qwen", "recipe wan22", "fsdp1 uncast"])
def test_mixed_precision_is_exact_as_documented(ranks, scenario):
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


def test_shards_tell_whether_a_replay_is_on_policy_with_no_collective(ranks):
    assert [rank["fsdp2 off policy"] for rank in ranks] == [[0, 1]] * 2
