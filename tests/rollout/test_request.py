"""What is past a limit, or has no end, is refused before it is spelt out."""

import itertools

import numpy as np
import pytest
import torch

import rollout
from rollout.runtime.work import GenerateCall

VAST = 10**12


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": VAST, "eta": range(VAST)}, "at most 10,000 steps"),
        ({"eta": range(10**30)}, "entries for 4 steps"),
        ({"eta": torch.zeros(1).expand(VAST)}, "entries for 4 steps"),
        ({"eta": np.broadcast_to(0, (4, VAST))}, "eta must be a number or a list"),
        ({"eta": itertools.count()}, "eta must be a finite number"),
        ({"eta": 10**400}, "eta must be a finite number"),
        ({"seed": np.broadcast_to(0, VAST)}, "entries for 1 prompts"),
        ({"seed": 10**5000}, "at most 1,024 bits"),
        ({"window": range(10**30)}, "start, stop"),
        ({"sampler": ["flow"]}, "unknown sampler"),
        ({"prompts": itertools.repeat("a cat")}, "at most 4,194,304 prompts"),
        ({"prompts": range(VAST)}, "one or more strings"),
        ({"prompts": {"a cat", "a dog"}}, "in a list"),  # each process would have its own order
        ({"prompts": 3}, "in a list"),
        ({"inputs": [("num_frames", 5)]}, "inputs must be a dict"),
        ({"inputs": {"sigmas": itertools.count()}}, "sigmas in inputs is an iterator"),
        ({"inputs": {"sigmas": range(VAST)}}, "longer than any schedule"),
        ({"inputs": {"prompt_embeds": torch.zeros(0, 5, 8)}}, "an entry for each prompt"),
        ({"inputs": {"height": 2**20, "width": 2**20}}, "one sample's pixels"),
    ],
)
def test_a_field_is_refused_at_once(fields, message):
    with pytest.raises(ValueError, match=message):
        GenerateCall.of(rollout.Request(**{"steps": 4, "seed": 0} | fields), None)


def test_prompts_may_come_from_an_iterator_and_seeds_from_an_array():
    request = rollout.Request(iter("ab"), steps=2, seed=torch.tensor([3, 4]), eta=np.float32(0.5))
    assert (request.prompts, request.seed, request.eta) == (("a", "b"), (3, 4), 0.5)


@pytest.mark.parametrize(
    "samples",
    [range(10**30), [range(VAST)], torch.zeros(1, dtype=torch.int64).expand(VAST), itertools.count()],
    ids=["range", "nested", "tensor", "endless"],
)
def test_too_many_samples_are_refused_at_once(samples):
    with pytest.raises(ValueError, match="samples"):
        GenerateCall.of(rollout.Request(group_size=10**31, steps=4, seed=0), samples)
