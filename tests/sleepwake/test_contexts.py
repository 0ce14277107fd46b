"""On a machine with several cards, only the one that was named gets a context, and the current one stays."""

import gc

import pytest
import torch

from tests.support import devices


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
