"""Whether a model's host copy goes in shared memory: all of it, or none."""

import logging
from collections.abc import Callable, Sequence

from sleepwake import chunk
from sleepwake.chunk import Chunk
from sleepwake.room import room_in

logger = logging.getLogger(__name__)


def fill_all(chunks: Sequence[Chunk], fill: Callable[[Chunk, bool], None], may_share: bool) -> None:
    """Call `fill(chunk, share)` on each. If another process takes the room meanwhile, what was taken is given back."""
    share = may_share and bool(chunks) and fit(chunks)
    for number, one in enumerate(chunks):
        fill(one, share)
        if share and one.private:
            share = False
            _log_private(sum(other.nbytes for other in chunks[number:]))
            for earlier in chunks[:number]:
                earlier.unshare()


def fit(chunks: Sequence[Chunk]) -> bool:
    spare, needed = max(room_in(chunk.SHARED_MEMORY).spare, 0), sum(one.nbytes for one in chunks)
    if needed > spare:
        needed = sum(one.nbytes for one in chunks if not one.seems_shared())
    if needed > spare:
        _log_private(needed)
    return needed <= spare


def _log_private(needed: int) -> None:
    room = room_in(chunk.SHARED_MEMORY)
    logger.warning(
        "the weights need %.0f MiB more of %s, which can spare %.0f MiB once Ray's object store has its %.0f MiB, so "
        "this process keeps a host copy of its own",
        *(needed / 2**20, chunk.SHARED_MEMORY, max(room.spare, 0) / 2**20, room.promised / 2**20),
    )
