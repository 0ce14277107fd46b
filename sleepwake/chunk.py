"""The one off-device copy of a run of regions: in shared memory if the model fits, in private memory, or on disk.

Its bytes never change. Tensors point at a private mapping of them, so a write to a tensor reaches no other holder, and
can be found by comparison. A twin is another process's file with the same bytes, which can be mapped in place of ours.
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

logger = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
# Large enough to copy at full speed; small enough that the duplicate that exists until a replica finds its twin, and
# each allocation on the device, stay modest.
CHUNK_BYTES = 512 << 20
_CACHE_LINE = 64
_TWIN_SECONDS = 10.0

BytesOf = Callable[[Region], Iterable[np.ndarray]]


class Chunk:
    """The stored bytes of a run of regions, on the host, on disk or both."""

    def __init__(self, regions: Sequence[Region]) -> None:
        """Give each region its place in the chunk. Nothing is copied yet."""
        self.regions = list(regions)
        self.home = regions[0].home
        self.nbytes = 0
        # Kernels are chosen by alignment. CUDA's allocator gives 256 or more; on a CPU, keep whatever a weight had.
        alignment = 256 if self.home.type == "cuda" else _CACHE_LINE
        for region in regions:
            skew = region.address % _CACHE_LINE if self.home.type == "cpu" else 0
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
        self._stamp_when_written = (0, 0)

    @property
    def on_disk(self) -> bool:
        return self._disk is not None

    @property
    def private(self) -> bool:
        """Whether it has a host copy that is not in shared memory."""
        return self.host is not None and self._shared is None

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def seems_shared(self) -> bool:
        """Tell whether another holder has these bytes in shared memory. Until they are hashed, a sample decides."""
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
        """Copy the regions' bytes to the host, into shared memory if `share`. No tensor is touched."""
        self._fill(self._laid_out(Region.blocks), share)

    def fill(self, bytes_of: BytesOf, folder: Path | None) -> None:
        """Store what `bytes_of` gives for each region, on disk alone if there is a `folder`. No tensor is touched."""
        if folder:
            self._store(folder, None, self._laid_out(bytes_of))
            self._drop_cached_pages()
        else:
            self._fill(self._laid_out(bytes_of), share=True)

    def pinned(self) -> torch.Tensor:
        """Return the pinned bytes to upload.

        Pinning waits until now because it makes a CUDA context, for which a card may be too full.
        """
        if self._pinned is None:
            assert self._original is not None
            transfer.pin(self._original, self.home)
            self._pinned = _tensor(self._original)
        return self._pinned

    def changed(self, regions: Sequence[Region]) -> set[View]:
        """Return the views, among these regions of the chunk, whose tensors no longer have the stored bytes."""
        edited: set[View] = set()
        places: dict[View, slice] = {}
        for region in regions:
            for view in region.views:
                if view.edited:
                    edited.add(view)
                else:
                    places[view] = region.place_of(view)
        suspects = self._perhaps_written(places)
        if not suspects:
            return edited
        if self.host is None and self._stamp()[0] != self.nbytes:  # cut short, as reading it back will say
            return edited
        unknown = [view for view in suspects if view not in self._checksums]
        if unknown:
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
        """Point the tensors of these regions, or of all, at the host copy."""
        assert self.host is not None
        for region in regions or self.regions:
            region.point_into(self.host.untyped_storage())

    def write(self, folder: Path) -> None:
        """Make sure that the disk has these bytes. It gets them at most once."""
        if self._disk is not None:
            if self._stamp() != self._stamp_when_written and self._disk.digest() != self.digest:
                path = self._disk.path
                self._disk = None
                raise SleepError(f"{path} has changed since it was written; sleep again to write it anew")
            return
        assert self._original is not None
        self._store(folder, SharedFile.join(folder, self.digest), [self._original])

    def stored(self) -> torch.Tensor:
        """Return the chunk's bytes, wherever they are. Those on disk are checked first."""
        if self.host is None and self._disk and self._disk.digest() != self.digest:
            raise SleepError(f"{self._disk.path} has changed since the weights were written to it")
        return self._bytes()

    def point_at_stored(self) -> None:
        """Point the tensors that are not on a device at the host copy, or else at the file on disk."""
        memory = self.host
        if memory is None:
            memory = self._stand_in = self._mapped()
        for region in self.regions:
            if region.views[0].ref.tensor.is_cpu:
                region.point_into(memory.untyped_storage())

    def close(self) -> None:
        """Release the chunk's files. Tensors keep what they point at."""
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
        """Return the views that may have been written to: all but those still in place, in unwritten pages."""
        memory = self._stand_in if self.host is None else self.host
        if memory is None:
            return list(places)
        base = memory.data_ptr()
        placed = {view: at for view, at in places.items() if view.ref.tensor.data_ptr() == base + at.start}
        if not placed:
            return list(places)
        start = min(at.start for at in placed.values())
        stop = max(at.stop for at in placed.values())
        written = shared_memory.WrittenPages(base + start, base + stop)
        untouched = {view for view, at in placed.items() if not written.any_between(base + at.start, base + at.stop)}
        return [view for view in places if view not in untouched]

    def _store(self, folder: Path, file: SharedFile | None, blocks: Iterable[np.ndarray]) -> None:
        """Write the blocks to a file in `folder`, unless `file` is given: a twin, which has the bytes already."""
        try:
            if not file:
                folder.mkdir(parents=True, exist_ok=True)
                file = self._write_and_share(SharedFile.create(folder, self.nbytes), blocks)
        except OSError as error:
            raise SleepError(
                f"cannot write {self.nbytes:,} bytes of weights to the disk at {folder}: {error}"
            ) from None
        self._disk = file
        self._stamp_when_written = self._stamp()

    def _write_and_share(self, file: SharedFile, blocks: Iterable[np.ndarray]) -> SharedFile:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(file.close)
            shared_memory.write_all(file.descriptor, blocks)
            os.fsync(file.descriptor)
            file = file.share(self.digest)
            on_failure.pop_all()
        return file

    def _laid_out(self, bytes_of: BytesOf) -> Iterator[np.ndarray]:
        """Yield all the chunk's bytes, with zeros between the regions, and then set its digest."""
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
        """Yield the bytes on disk, and raise at the end if they have changed.

        They are read through the descriptor, which works even if a cleaner of temporary files has taken their name.
        """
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
        """Make the host copy from these blocks: in a twin if there is one, else shared if allowed and there is room."""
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
        """Write the blocks to shared memory. Return False, having read none, if there is no room."""
        if file := _new_shared_file(self.nbytes):
            self._adopt(self._write_and_share(file, blocks))
        return file is not None

    def _twin(self, timeout: float) -> SharedFile | None:
        """Return a twin, if there is one. While any shared file is being written, wait up to `timeout` seconds.

        Replicas that sleep together each write a chunk before they find it equal, so the room may be a twin's.
        """
        deadline = time.monotonic() + timeout
        while True:
            more_to_come = time.monotonic() < deadline and being_written(SHARED_MEMORY)
            twin = SharedFile.join(SHARED_MEMORY, self.digest)
            if twin or not more_to_come:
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


def runs(regions: Sequence[Region]) -> Iterator[list[Region]]:
    """Split the regions, in order, into runs of at most `CHUNK_BYTES`. A larger region is a run by itself."""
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


def fill_all(chunks: Sequence[Chunk], fill: Callable[[Chunk, bool], None], may_share: bool) -> None:
    """Call `fill(chunk, share)` on each. If another process takes the room meanwhile, what was taken is given back."""
    share = may_share and bool(chunks) and fits_in_shared_memory(chunks)
    for number, chunk in enumerate(chunks):
        fill(chunk, share)
        if share and chunk.private:
            share = False
            _log_private(sum(other.nbytes for other in chunks[number:]))
            for earlier in chunks[:number]:
                earlier.unshare()


def fits_in_shared_memory(chunks: Sequence[Chunk]) -> bool:
    """Tell whether shared memory has room for the chunks that are not there yet, and log a warning if not."""
    spare = max(room_in(SHARED_MEMORY).spare, 0)
    needed = sum(chunk.nbytes for chunk in chunks)
    if needed > spare:
        needed = sum(chunk.nbytes for chunk in chunks if not chunk.seems_shared())
    if needed > spare:
        _log_private(needed)
    return needed <= spare


def _new_shared_file(nbytes: int) -> SharedFile | None:
    """Create a file in shared memory, or return None if there is no room.

    The room is checked again afterwards, as others may be taking it at the same moment.
    """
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


def _log_private(needed: int) -> None:
    room = room_in(SHARED_MEMORY)
    logger.warning(
        "the weights need %.0f MiB more of %s, which can spare %.0f MiB once Ray's object store has its %.0f MiB, so "
        "this process keeps a host copy of its own",
        *(needed / 2**20, SHARED_MEMORY, max(room.spare, 0) / 2**20, room.promised / 2**20),
    )
