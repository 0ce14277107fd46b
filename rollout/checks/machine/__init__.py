"""The product's promises, run on the machine at hand by `lorasync check`. This is every check, by name."""

from collections.abc import Callable
from functools import partial

from rollout.checks.machine import exactness, hardware, memory, speed
from rollout.checks.machine.result import Result
from rollout.checks.machine.subject import Subject

Check = Callable[[Subject], Result]
OF_THE_MACHINE = (  # no model runs
    "a GPU is in use",
    "room in /dev/shm",
    "the host copy is pinned",
    "gradients of masked attention",
    "time of a push",
)


def checks(device_chosen: bool) -> dict[str, Check]:
    """Return every check by name, in the order to run them. `device_chosen` is whether the user named a device."""
    table: dict[str, Check] = {
        "a GPU is in use": partial(hardware.usable_gpu, chosen=device_chosen),
        "room in /dev/shm": hardware.shared_memory,
        "the host copy is pinned": hardware.pinning,
    }
    for offload in ("layerwise", "model", "none"):
        table[f"adapter grown asleep, offload={offload}"] = partial(memory.adapter_placement, offload=offload)
    for level in (1, 2):
        table[f"memory returned at level {level}"] = partial(memory.returned_memory, level=level)
        table[f"equal output after level {level}"] = partial(memory.equal_output, level=level)
    table["new weights, asleep and awake"] = memory.new_weights
    for kernel in exactness.KERNELS:
        for masked, words in ((False, "no mask"), (True, "with a mask")):
            table[f"replay, {kernel} attention, {words}"] = partial(
                exactness.replay_under, kernel=kernel, masked=masked
            )
    table["gradients of masked attention"] = exactness.masked_gradients
    table["batch invariance"] = exactness.batch_invariance
    table["time of a push"] = speed.push
    table["time of sleep and wake"] = speed.sleep_and_wake
    return table
