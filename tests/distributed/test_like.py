"""`like=` under accelerate, FSDP and DeepSpeed, on two gloo ranks. The scenarios are in like_on_ranks.py."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.distributed.like_on_ranks import EXACT
from tests.support.needs import unavailable
from tests.support.ranks import torchrun

DEEPSPEED = Path(sys.prefix, "deepspeed")  # where `make setup` puts it


@pytest.fixture(scope="module")
def like_ranks(tmp_path_factory):
    if not DEEPSPEED.is_dir():
        unavailable("DeepSpeed is not installed")
    folder = tmp_path_factory.mktemp("like")
    torchrun(
        Path(__file__).with_name("like_on_ranks.py"),
        folder,
        PYTHONPATH=os.pathsep.join([str(DEEPSPEED), os.environ["PYTHONPATH"]]),
        DS_ACCELERATOR="cpu",
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("scenario", EXACT)
def test_replay_is_exact_before_and_after_a_step(like_ranks, scenario):
    moved = "trained weights have changed" if "whole" in scenario else "another adapter digest"
    for found in (rank[scenario] for rank in like_ranks):
        assert found["gaps"] == [0, 0]
        assert found["made"][0] != found["made"][1]
        assert [cause.startswith(moved) for cause in found["later"]] == [True]


@pytest.mark.parametrize(
    ("scenario", "shared"),
    [("accelerate ddp flux", True), ("zero2 flux", True), ("accelerate fsdp2 flux", False), ("zero3 qwen", False)],
)
def test_only_an_unsharded_base_is_shared(like_ranks, scenario, shared):
    assert [rank[scenario]["shared"] for rank in like_ranks] == [shared] * 2


@pytest.mark.parametrize("scenario", ["fsdp2 drifted", "zero3 drifted"])
def test_a_rank_that_drifts_is_told_alone_and_no_cast_is_blamed(like_ranks, scenario):
    assert [rank[scenario] for rank in like_ranks] == [None, []]


def test_the_casts_go_when_the_engine_closes(like_ranks):
    with_casts, afterwards, never = like_ranks[0]["fsdp2 closed"]
    assert with_casts != afterwards == never


def test_zero3_is_gathered_and_partitioned_again(like_ranks):
    for rank in like_ranks:
        assert [before == after for before, after in rank["zero3 gathered"]["digests"]] == [True, True]
    assert [rank["zero3 gathered"]["leads"] for rank in like_ranks] == [True, False]


@pytest.mark.parametrize(
    ("scenario", "advice"),
    [
        ("zero2 halved inputs", "Set fp16.auto_cast to false"),
        ("zero3 autocast", "Set bf16.enabled, or use ZeRO-2"),
        ("zero2 other autocast", "sets its own to off. Leave autocast out"),
        ("fsdp2 other dtype", "reads the weights of its denoiser in bfloat16"),
    ],
)
def test_what_cannot_be_exact_is_refused_at_the_start(like_ranks, scenario, advice):
    assert [advice in rank[scenario] for rank in like_ranks] == [True] * 2
