"""The one off-device copy of a run of regions: in shared memory, on disk, or both."""

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import xxhash

from sleepwake import transfer
from sleepwake.errors import SleepError
from sleepwake.regions import Region
from sleepwake.room import room_in
from sleepwake.shared_file import BLOCK, SharedFile, being_written, offered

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
        self.host: torch.Tensor | None = None
        self._pages: np.ndarray | None = None  # those of `host`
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
            assert self._pages is not None
            pages = self._pages
            if self._shared and transfer.pins(self.home):  # to pin the tensors' private mapping would copy every page
                pages = np.frombuffer(mmap.mmap(self._shared.descriptor, self.nbytes), dtype=np.uint8)
            transfer.pin(pages, self.home)
            self._pinned = _tensor(pages)
        return self._pinned

    def unshare(self) -> None:
        """Swap the shared file for a copy of its own."""
        assert self.host is not None
        pages = mmap.mmap(-1, self.nbytes, flags=mmap.MAP_PRIVATE)
        _tensor(pages).copy_(self.host)
        self.free_host()
        self._hold(pages)
        self.point_at_stored()

    def point_at_host(self) -> None:
        assert self.host is not None
        for region in self.regions:
            region.point_into(self.host.untyped_storage())

    def write(self, folder: Path) -> None:
        """Make sure that the disk has these bytes. It gets them at most once."""
        if self._disk is not None:
            if self._stamp() != self._written and self._disk.digest() != self.digest:
                path = self._disk.path
                self._disk = None
                raise SleepError(f"{path} has changed since it was written; sleep again to write it anew")
            return
        assert self.host is not None
        self._store(folder, SharedFile.join(folder, self.digest), [self.host.numpy()])

    def stored(self) -> torch.Tensor:
        """Its bytes, wherever they are. Those on disk are checked first."""
        if self.host is not None:
            return self.host
        assert self._disk is not None
        if self._disk.digest() != self.digest:
            raise SleepError(f"{self._disk.path} has changed since the weights were written to it")
        return self._mapped()

    def point_at_stored(self) -> None:
        """Those of its tensors that are not on a device."""
        storage = (self._mapped() if self.host is None else self.host).untyped_storage()
        for region in self.regions:
            if region.views[0].ref.tensor.is_cpu:
                region.point_into(storage)

    def close(self) -> None:
        """Let its files go. Tensors keep what they point at."""
        self.free_host()
        self.forget_disk()

    def forget_disk(self) -> None:
        if self._disk:
            self._disk.close()
        self._disk = None

    def drop_host(self) -> None:
        """Point the tensors at the file. That takes no memory until they are read, and keeps their shapes."""
        mapped = self._mapped()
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
        self.host = self._pages = self._pinned = self._shared = None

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
        """Writing to shared memory takes half the time of faulting its pages in through a mapping."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(file.close)
            with open(file.descriptor, "wb", closefd=False) as stream:
                stream.writelines(block.data for block in blocks)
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

    def _mapped(self) -> torch.Tensor:
        assert self._disk is not None
        return _tensor(mmap.mmap(self._disk.descriptor, self.nbytes, flags=mmap.MAP_PRIVATE))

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
        pages = mmap.mmap(-1, self.nbytes, flags=mmap.MAP_PRIVATE)
        own = np.frombuffer(pages, dtype=np.uint8)
        copy_blocks(blocks, own)
        if twin := self._twin(_TWIN_SECONDS if share else 0):  # which takes no more room
            self._adopt(twin)
        elif not (share and self._fill_shared([own])):
            self._hold(pages)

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
        self._hold(mmap.mmap(file.descriptor, self.nbytes, flags=mmap.MAP_PRIVATE))  # a write reaches no other holder
        self._shared = file

    def _hold(self, pages: mmap.mmap) -> None:
        self._pages = np.frombuffer(pages, dtype=np.uint8)
        self.host = _tensor(self._pages)


def _new_shared_file(nbytes: int) -> SharedFile | None:
    """None if there is no room. That is asked again afterwards, as others may be taking it at the same moment."""
    with contextlib.suppress(OSError):
        if nbytes <= room_in(SHARED_MEMORY).spare:
            file = SharedFile.create(SHARED_MEMORY, nbytes)
            if room_in(SHARED_MEMORY).spare >= 0:
                return file
            file.close()
    return None


def copy_blocks(blocks: Iterable[np.ndarray], into: np.ndarray) -> None:
    at = 0
    for block in blocks:
        into[at : at + len(block)] = block
        at += len(block)


@torch.inference_mode(False)
def _tensor(pages: mmap.mmap | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pages if isinstance(pages, np.ndarray) else np.frombuffer(pages, dtype=np.uint8))
