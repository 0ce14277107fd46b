from pathlib import Path

import pytest

from tests.support.ranks import torchrun


@pytest.mark.slow
@pytest.mark.usefixtures("sim")
def test_fsdp2_with_cpu_offload_pushes_and_replays_on_the_device():
    assert torchrun(Path(__file__).with_name("offloaded_rank.py")).count("exact") == 2
