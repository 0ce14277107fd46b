"""Every check by name, in an order that starts few engines."""

from collections.abc import Callable
from functools import partial

from rollout.check import exactness, machine, memory, new_weights, speed
from rollout.check.result import Result
from rollout.check.subject import Subject

Check = Callable[[Subject], Result]
OF_THE_MACHINE = (  # no model runs
    "a GPU is in use",
    "room in /dev/shm",
    "the host copy is pinned",
    "gradients of masked attention",
    "time of a push",
)


def checks(device_chosen: bool) -> dict[str, Check]:
    table: dict[str, Check] = {
        "a GPU is in use": partial(machine.usable_gpu, chosen=device_chosen),
        "room in /dev/shm": machine.shared_memory,
        "the host copy is pinned": machine.pinning,
    }
    for offload in ("layerwise", "model", "none"):
        table[f"adapter grown asleep, offload={offload}"] = partial(memory.adapter_placement, offload=offload)
    for level in (1, 2):
        table[f"memory returned at level {level}"] = partial(memory.returned_memory, level=level)
        table[f"equal output after level {level}"] = partial(memory.equal_output, level=level)
    table["new weights, asleep and awake"] = new_weights.round_trip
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
