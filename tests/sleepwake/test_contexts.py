"""On a machine with several cards, only the one that was named gets a context, and the current one stays."""

import gc

import pytest
import torch

from rollout.backends.worker import usable_after
from sleepwake import Sleeper
from tests.support import devices
from tests.support.memory import Awkward


@pytest.fixture
def contexts(sim):
    """Says which devices have been given one. Memory is cached, as giving it back needs a context too."""
    gc.collect()
    with devices.sim().caching(), devices.sim().new_process():
        yield devices.sim().contexts


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: torch.ones(4, device="sim:1").sum().item(), {1}),
        (lambda: torch.accelerator.get_memory_info(1), {1}),
        (lambda: torch.accelerator.memory_reserved(1), set()),
        (lambda: torch.accelerator.synchronize(1), {0, 1}),
        (lambda: torch.Stream("sim:1").record_event(), {0, 1}),
        (lambda: torch.accelerator.current_stream(1), {0}),
    ],
)
def test_the_simulated_device_makes_contexts_where_cuda_does(contexts, call, expected):
    call()
    assert (contexts(), torch.accelerator.current_device_index()) == (expected, 0)


def test_tensors_of_two_simulated_devices_do_not_mix(sim):
    with pytest.raises(RuntimeError, match="sim:1 and sim:2"):
        torch.ones(2, device="sim:1") + torch.ones(2, device="sim:2")


@pytest.mark.parametrize("offload", ["none", "model", "layerwise"])
def test_a_sleeper_touches_only_its_own_device(contexts, offload, tmp_path):
    model = Awkward("sim:1")
    sleeper = Sleeper(model, offload=offload, directory=tmp_path)
    for level in (1, 2):
        sleeper.sleep(level)
        assert torch.accelerator.memory_reserved(1) == 0
        sleeper.wake()
        model(torch.ones(64, device="sim:1"))
    sleeper.close()
    del model, sleeper
    gc.collect()
    assert (contexts(), torch.accelerator.current_device_index()) == ({1}, 0)


def test_asking_whether_a_device_is_still_usable_touches_no_other(contexts):
    assert usable_after(RuntimeError("a request's own"), torch.device("sim:1"))
    assert contexts() == {1}
