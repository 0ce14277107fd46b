"""lorasync as VeRL-Omni's rollout engine; see docs/verl.md.

verl loads `plugin`, and makes a `replica` in its controller and a `client` in each rank. A replica starts one `server`
on its rank's card. Only those three and `buckets` import verl, and nothing imports VeRL-Omni.
"""

NAME = "lorasync"  # as in actor_rollout_ref.rollout.name


def server_name(replica_rank: int) -> str:
    """The Ray actor of that replica, within the job."""
    return f"{NAME}_server_{replica_rank}"
