"""lorasync as VeRL-Omni's rollout engine; see docs/guides/verl.md.

verl loads `plugin`, and makes a `replica` in its controller and a `client` in each rank. A replica starts one `server`
on its rank's card. Only `plugin`, `replica` and `client` import verl, and nothing imports VeRL-Omni.
"""

NAME = "lorasync"  # as in actor_rollout_ref.rollout.name


def server_name(replica_rank: int) -> str:
    """Return the name of a replica's Ray actor, within the job."""
    return f"{NAME}_server_{replica_rank}"
