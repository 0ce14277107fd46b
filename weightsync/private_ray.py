"""A program that runs a private Ray for as long as any other process is joined to it.

Ray kills a process whose cluster ends, so the cluster cannot belong to the one that asked for it. This is run by its
path and imports nothing of ours, so that it needs no torch.
"""

import logging
import sys
import time
from unittest import mock

READY = "listening at "
_POLL_SECONDS = 0.2


def main() -> None:
    """Start Ray and print its address. Whoever asked closes our input once it has joined."""
    import ray
    from ray._private import node, state

    # Even with the dashboard and usage statistics both off, Ray starts the dashboard's process, which asks cloud
    # metadata addresses where it is running. Nothing here needs that process.
    with mock.patch.object(node.Node, "start_api_server"):
        ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.WARNING)
    context = ray.get_runtime_context()
    print(READY + context.gcs_address, flush=True)
    sys.stdin.read()
    while any(not job["IsDead"] and job["JobID"] != context.get_job_id() for job in state.jobs()):
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
