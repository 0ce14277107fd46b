"""How much of a shared-memory file system is really free.

Ray's object store is one sparse file there. The file system counts its unwritten pages as free, and if they are taken,
the next process to write to the store dies of SIGBUS.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROCESSES = Path("/proc")
_MOST_MARGIN = 1 << 30


class Room(NamedTuple):
    """In bytes."""

    size: int
    free: int  # as the file system says
    promised: int  # of that, what Ray's object stores may yet write

    @property
    def spare(self) -> int:
        """What weights may take; negative if too much is gone already. NCCL and data loaders are left a margin."""
        return self.free - self.promised - min(self.size // 20, _MOST_MARGIN)


def room_in(folder: Path) -> Room:
    try:
        system, device = os.statvfs(folder), folder.stat().st_dev
    except OSError:
        return Room(0, 0, 0)
    unwritten = {
        file.st_ino: max(file.st_size - 512 * file.st_blocks, 0) for file in _object_stores() if file.st_dev == device
    }
    return Room(system.f_blocks * system.f_frsize, system.f_bavail * system.f_frsize, sum(unwritten.values()))


def _object_stores() -> Iterator[os.stat_result]:
    """Ray deletes the file's name at once, so it is found through the process that has it open."""
    for process in _PROCESSES.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if (process / "comm").read_bytes() == b"raylet\n":
                for descriptor in (process / "fd").iterdir():
                    with contextlib.suppress(OSError):
                        if descriptor.readlink().name.startswith("plasma"):
                            yield descriptor.stat()
