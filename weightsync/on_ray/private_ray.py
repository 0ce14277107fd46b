"""A private Ray: the program that runs one, and the two changes to Ray's internals that keep it to this machine.

Ray kills a process whose cluster ends, so the cluster cannot belong to the process that asked for it.
This program runs it for as long as any other process is joined.
It is run by its path and imports nothing of ours, so that it needs no torch.
"""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

READY = "listening at "
_POLL_SECONDS = 0.2


def main() -> None:
    """Start Ray and print its address. Whoever asked closes our input once it has joined."""
    import ray
    from ray._private import state

    with without_dashboard():
        ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.WARNING)
    context = ray.get_runtime_context()
    print(READY + context.gcs_address, flush=True)
    sys.stdin.read()
    while any(not job["IsDead"] and job["JobID"] != context.get_job_id() for job in state.jobs()):
        time.sleep(_POLL_SECONDS)


def without_dashboard() -> contextlib.AbstractContextManager[None]:
    """Keep `ray.init` from starting the dashboard's process, for which Ray has no option.

    Even with the dashboard and usage statistics both off, that process asks cloud metadata addresses where it is.
    """
    from ray._private.node import Node

    return _replaced(Node, "start_api_server", lambda node, **options: None)


def keeping_loopback() -> contextlib.AbstractContextManager[None]:
    """Keep `ray.init` from replacing a loopback address with the machine's own, on which a private Ray does not listen.

    Ray reads its variable for this only when it is imported, which the program may have done already.
    """
    from ray._private import ray_constants

    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # it raises if Ray has moved the name, before anything starts
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


if __name__ == "__main__":
    main()
