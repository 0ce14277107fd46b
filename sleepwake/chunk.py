"""The one off-device copy of a run of regions: in shared memory if the model fits, in private memory, or on disk.

Its bytes never change. Tensors point at a private mapping of them, so a write to a tensor reaches no other holder, and
can be found by comparison.
"""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import xxhash

from sleepwake import shared_memory, transfer
from sleepwake.errors import SleepError
from sleepwake.regions import Region, View, checksums
from sleepwake.shared_memory import BLOCK, SharedFile, being_written, offered, room_in

SHARED_MEMORY = Path("/dev/shm")
# Large enough to copy at full speed; small enough that the duplicate that exists until a replica finds its twin, and
# each allocation on the device, stay modest.
CHUNK_BYTES = 512 << 20
_LINE = 64
_TWIN_SECONDS = 10.0

BytesOf = Callable[[Region], Iterable[np.ndarray]]


def runs(regions: Sequence[Region]) -> Iterator[list[Region]]:
    run: list[Region] = []
    size = 0
    for region in regions:
        if run and size + region.nbytes > CHUNK_BYTES:
            yield run
            run, size = [], 0
        run.append(region)
        size += region.nbytes
    if run:
        yield run


class Chunk:
    def __init__(self, regions: Sequence[Region]) -> None:
        """Lay the regions out. Nothing is copied yet."""
        self.regions = list(regions)
        self.home = regions[0].home
        self.nbytes = 0
        # Kernels are chosen by alignment. CUDA's allocator gives 256 or more; on a CPU, keep whatever a weight had.
        alignment = 256 if self.home.type == "cuda" else _LINE
        for region in regions:
            skew = region.address % _LINE if self.home.type == "cpu" else 0
            region.start = self.nbytes + (skew - self.nbytes) % alignment
            self.nbytes = region.start + region.nbytes
        self.digest = ""
        self.host: torch.Tensor | None = None  # what its tensors point at while they are on the host
        self._stand_in: torch.Tensor | None = None  # and while it is on disk alone
        # The same pages as `host`, mapped shared. To pin a private mapping would copy it, then and at every fork.
        self._original: np.ndarray | None = None
        self._checksums: weakref.WeakKeyDictionary[View, int] = weakref.WeakKeyDictionary()  # a view holds its tensor
        self._pinned: torch.Tensor | None = None
        self._shared: SharedFile | None = None
        self._disk: SharedFile | None = None
        self._written = (0, 0)

    @property
    def on_disk(self) -> bool:
        return self._disk is not None

    @property
    def private(self) -> bool:
        return self.host is not None and self._shared is None

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def seems_shared(self) -> bool:
        """Whether another holder has these bytes in shared memory, judged by a few of them while they are unread."""
        paths = offered(SHARED_MEMORY, self.nbytes)
        if self.digest:
            return any(path.name.endswith(self.digest) for path in paths)
        at, sample = max(self.regions, key=lambda region: region.nbytes).sample()
        for path in paths:
            with contextlib.suppress(OSError), path.open("rb") as stream:
                if os.pread(stream.fileno(), len(sample), at) == sample:
                    return True
        return False

    def copy_to_host(self, share: bool) -> None:
        """The regions' tensors are not yet touched."""
        self._fill(self._laid_out(Region.blocks), share)

    def fill(self, bytes_of: BytesOf, folder: Path | None) -> None:
        """With these bytes and not its regions': on disk alone if there is a `folder`. No tensor is touched."""
        if folder:
            self._store(folder, None, self._laid_out(bytes_of))
            self._drop_cached_pages()
        else:
            self._fill(self._laid_out(bytes_of), share=True)

    def pinned(self) -> torch.Tensor:
        """The bytes to upload. Pinning waits until now: it makes a CUDA context, for which a card may be too full."""
        if self._pinned is None:
            assert self._original is not None
            transfer.pin(self._original, self.home)
            self._pinned = _tensor(self._original)
        return self._pinned

    def changed(self, regions: Sequence[Region]) -> set[View]:
        """The views, of these regions of its own, whose tensors no longer have its bytes."""
        edited = {view for region in regions for view in region.views if view.edited}
        places = {view: region.place_of(view) for region in regions for view in region.views if view not in edited}
        suspects = self._perhaps_written(places)
        if not suspects:
            return edited
        if self.host is None and self._stamp()[0] != self.nbytes:  # cut short, as reading it back will say
            return edited
        if unknown := [view for view in suspects if view not in self._checksums]:
            original = self._bytes()
            self._checksums.update(zip(unknown, checksums([original[places[view]] for view in unknown]), strict=True))
        present = checksums([view.present_bytes() for view in suspects])
        return edited | {view for view, now in zip(suspects, present, strict=True) if now != self._checksums[view]}

    def unshare(self) -> None:
        """Swap the shared file for a copy of its own."""
        assert self._original is not None
        self._fill_private([self._original])
        self.point_at_stored()

    def point_at_host(self, regions: Sequence[Region] | None = None) -> None:
        assert self.host is not None
        for region in regions or self.regions:
            region.point_into(self.host.untyped_storage())

    def write(self, folder: Path) -> None:
        """Make sure that the disk has these bytes. It gets them at most once."""
        if self._disk is not None:
            if self._stamp() != self._written and self._disk.digest() != self.digest:
                path = self._disk.path
                self._disk = None
                raise SleepError(f"{path} has changed since it was written; sleep again to write it anew")
            return
        assert self._original is not None
        self._store(folder, SharedFile.join(folder, self.digest), [self._original])

    def stored(self) -> torch.Tensor:
        """Its bytes, wherever they are. Those on disk are checked first."""
        if self.host is None and self._disk and self._disk.digest() != self.digest:
            raise SleepError(f"{self._disk.path} has changed since the weights were written to it")
        return self._bytes()

    def point_at_stored(self) -> None:
        """Those of its tensors that are not on a device."""
        memory = self.host
        if memory is None:
            memory = self._stand_in = self._mapped()
        for region in self.regions:
            if region.views[0].ref.tensor.is_cpu:
                region.point_into(memory.untyped_storage())

    def close(self) -> None:
        """Let its files go. Tensors keep what they point at."""
        self.free_host()
        self.forget_disk()

    def forget_disk(self) -> None:
        if self._disk:
            self._disk.close()
        self._disk = self._stand_in = None

    def drop_host(self) -> None:
        """Point the tensors at the file. That takes no memory until they are read, and keeps their shapes."""
        mapped = self._stand_in = self._mapped()
        for region in self.regions:
            region.point_into(mapped.untyped_storage())
        self.free_host()
        self._drop_cached_pages()

    def restore_host(self, share: bool) -> None:
        """Get the host copy back, from a replica that is awake or else from the disk."""
        if shared := SharedFile.join(SHARED_MEMORY, self.digest):
            self._adopt(shared)
        else:
            self._fill(self._read_disk(), share)

    def free_host(self) -> None:
        if self._shared:
            self._shared.close()
        self.host = self._original = self._pinned = self._shared = None

    def _perhaps_written(self, places: Mapping[View, slice]) -> list[View]:
        """All but those that lie where they were put, in pages that nothing has written to."""
        memory = self._stand_in if self.host is None else self.host
        if memory is None:
            return list(places)
        base = memory.data_ptr()
        placed = {view: at for view, at in places.items() if view.ref.tensor.data_ptr() == base + at.start}
        if not placed:
            return list(places)
        start, stop = min(at.start for at in placed.values()), max(at.stop for at in placed.values())
        written = shared_memory.WrittenPages(base + start, base + stop)
        untouched = {view for view, at in placed.items() if not written.any_between(base + at.start, base + at.stop)}
        return [view for view in places if view not in untouched]

    def _store(self, folder: Path, file: SharedFile | None, blocks: Iterable[np.ndarray]) -> None:
        """`file` is a twin's, which has the bytes already."""
        try:
            if not file:
                folder.mkdir(parents=True, exist_ok=True)
                file = self._written_to(SharedFile.create(folder, self.nbytes), blocks)
        except OSError as error:
            raise SleepError(
                f"cannot write {self.nbytes:,} bytes of weights to the disk at {folder}: {error}"
            ) from None
        self._disk = file
        self._written = self._stamp()

    def _written_to(self, file: SharedFile, blocks: Iterable[np.ndarray]) -> SharedFile:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(file.close)
            shared_memory.write_all(file.descriptor, blocks)
            os.fsync(file.descriptor)
            file = file.share(self.digest)
            on_failure.pop_all()
        return file

    def _laid_out(self, bytes_of: BytesOf) -> Iterator[np.ndarray]:
        """All its bytes, with zeros between the regions. Once they have ended, it has their digest."""
        hasher, end = xxhash.xxh3_128(), 0
        for region in self.regions:
            for data in chain([np.zeros(region.start - end, dtype=np.uint8)], bytes_of(region)):
                for at in range(0, len(data), BLOCK):
                    block = data[at : at + BLOCK]
                    hasher.update(block.data)
                    yield block
                end += len(data)
            assert end == region.start + region.nbytes
        self.digest = hasher.hexdigest()

    def _bytes(self) -> torch.Tensor:
        return self._mapped() if self._original is None else _tensor(self._original)

    def _mapped(self) -> torch.Tensor:
        assert self._disk is not None
        return _tensor(shared_memory.mapped(self._disk.descriptor, self.nbytes))

    def _drop_cached_pages(self) -> None:
        if self._disk and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._disk.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _stamp(self) -> tuple[int, int]:
        assert self._disk is not None
        status = os.fstat(self._disk.descriptor)
        return status.st_size, status.st_mtime_ns

    def _read_disk(self) -> Iterator[np.ndarray]:
        """Through the descriptor, which has the bytes even if a cleaner of temporary files has taken their name."""
        assert self._disk is not None
        hasher, nbytes = xxhash.xxh3_128(), 0
        try:
            for block in self._disk.blocks():
                nbytes += len(block)
                if nbytes > self.nbytes:
                    break
                hasher.update(block.data)
                yield block
        except OSError as error:
            raise SleepError(f"cannot read the weights back from {self._disk.path}: {error}") from None
        if nbytes != self.nbytes or hasher.hexdigest() != self.digest:
            raise SleepError(f"{self._disk.path} has changed since the weights were written to it")

    def _fill(self, blocks: Iterator[np.ndarray], share: bool) -> None:
        if share and self._fill_shared(blocks):
            return
        self._fill_private(blocks)
        assert self._original is not None
        if twin := self._twin(_TWIN_SECONDS if share else 0):  # which takes no more room
            self._adopt(twin)
        elif share:
            self._fill_shared([self._original])

    def _fill_private(self, blocks: Iterable[np.ndarray]) -> None:
        try:
            with open(shared_memory.memory_file(), "rb") as file:
                shared_memory.write_all(file.fileno(), blocks)
                self._hold(file.fileno())
        except OSError as error:
            raise SleepError(f"cannot write {self.nbytes:,} bytes of weights to the host's memory: {error}") from None

    def _fill_shared(self, blocks: Iterable[np.ndarray]) -> bool:
        """False if there is no room, and then no block has been read."""
        if file := _new_shared_file(self.nbytes):
            self._adopt(self._written_to(file, blocks))
        return file is not None

    def _twin(self, patience: float) -> SharedFile | None:
        """Replicas that sleep together each write a chunk before they find it equal, so the room may be a twin's."""
        end = time.monotonic() + patience
        while True:
            more_to_come = time.monotonic() < end and being_written(SHARED_MEMORY)
            if (twin := SharedFile.join(SHARED_MEMORY, self.digest)) or not more_to_come:
                return twin
            time.sleep(0.02)

    def _adopt(self, file: SharedFile) -> None:
        self._hold(file.descriptor)
        self._shared = file

    def _hold(self, descriptor: int) -> None:
        original = shared_memory.mapped(descriptor, self.nbytes, shared=True)
        host = _tensor(shared_memory.mapped(descriptor, self.nbytes))
        self.free_host()
        self._original, self.host, self._stand_in = original, host, None


def _new_shared_file(nbytes: int) -> SharedFile | None:
    """None if there is no room. That is asked again afterwards, as others may be taking it at the same moment."""
    with contextlib.suppress(OSError):
        if nbytes <= room_in(SHARED_MEMORY).spare:
            file = SharedFile.create(SHARED_MEMORY, nbytes)
            if room_in(SHARED_MEMORY).spare >= 0:
                return file
            file.close()
    return None


@torch.inference_mode(False)
def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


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
    spare, needed = max(room_in(SHARED_MEMORY).spare, 0), sum(one.nbytes for one in chunks)
    if needed > spare:
        needed = sum(one.nbytes for one in chunks if not one.seems_shared())
    if needed > spare:
        _log_private(needed)
    return needed <= spare


def _log_private(needed: int) -> None:
    room = room_in(SHARED_MEMORY)
    logger.warning(
        "the weights need %.0f MiB more of %s, which can spare %.0f MiB once Ray's object store has its %.0f MiB, so "
        "this process keeps a host copy of its own",
        *(needed / 2**20, SHARED_MEMORY, max(room.spare, 0) / 2**20, room.promised / 2**20),
    )
