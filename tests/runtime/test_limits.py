import pytest

import rollout
from rollout.runtime.work import GenerateCall
from tests.support import engines
from tests.support.engines import request


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("ddpm", {"group_size": 10**12}, "at most 262,144 samples"),
        ("ddpm", {"steps": 10**9}, "at most 10,000 steps"),
        ("sd35", {"height": 2**20, "width": 2**20}, "one sample's pixels"),
        ("sd35", {"height": 4096, "width": 4096, "group_size": 2**16}, "this call's pixels"),
        ("sd35", {"height": 1024, "width": 1024, "group_size": 2**10, "steps": 5000}, "this call's latents"),
        (
            "sd35",
            {"height": 1024, "width": 1024, "group_size": 2**10, "steps": 100, "keep_predictions": True},
            "and predictions",
        ),
        ("sd35", {"inputs": {"max_sequence_length": 51200}}, "at most 16,384"),
        ("wan", {"inputs": {"num_frames": 4 * 10**9 + 1}}, "one sample's pixels"),
    ],
)
def test_a_request_past_a_limit_is_refused_in_a_few_lines(name, fields, message):
    engine = engines.engine(name)
    with pytest.raises(ValueError, match=message) as refusal:
        engine.generate(request(name, **fields))
    assert len(str(refusal.value)) < 240
    assert len(engine.generate(request(name, steps=2))) > 0


def test_part_of_a_request_that_is_too_large_is_served():
    batch = engines.engine("ddpm").generate(request("ddpm", group_size=10**12), samples=range(10**11, 10**11 + 2))
    assert [member for _, _, member in batch.seeds] == [10**11, 10**11 + 1]


def test_large_real_requests_are_within_the_limits():
    video = {"height": 1080, "width": 1920, "inputs": {"num_frames": 241}, "group_size": 256}
    images = {"height": 2048, "width": 2048, "group_size": 16384}
    for fields in (video, images):
        assert len(GenerateCall.of(rollout.Request(["a"], steps=100, seed=0, **fields), None).samples) >= 256
