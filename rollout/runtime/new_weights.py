"""An update of weights within one process: bound, verified on its way into a new host copy, and then swapped in."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

from sleepwake import Sleeper, SleepError
from sleepwake.errors import WeightChanged
from sleepwake.offload import foreign_offload
from sleepwake.replacement import Replacement, Values
from sleepwake.sleeper import host_copy_of, prepare_replacement
from weightsync import UpdateError
from weightsync.base_tensors import base_tensors
from weightsync.versions import WeightsReceipt
from weightsync.weights.binding import bind, refuse
from weightsync.weights.manifest import Entry, WeightsManifest
from weightsync.weights.update import Reader, WeightsUpdate

_THREADS = 2  # each holds a bucket, and a chunk that its twin on another replica may turn out to have


class StagedWeights(NamedTuple):
    receipt: WeightsReceipt
    names: Sequence[str]  # the engine's, for each of the update's entries
    replacement: Replacement
    digests: Mapping[int, str]  # those of the new values that are known already, by the id of their tensor


def stage(update: WeightsUpdate, components: Mapping[str, nn.Module], denoiser: str, sleeper: Sleeper) -> StagedWeights:
    """Nothing that serves is touched. `denoiser` is the component that a name with none belongs to."""
    manifest = WeightsManifest.decode(update.manifest)
    bindings = bind(manifest, components, denoiser)
    names = [target.name for _, target in bindings]
    _refuse_offloaded(manifest, names, components)
    entries: dict[int, list[Entry]] = defaultdict(list)
    for entry, target in bindings:
        entries[id(target.stored)].append(entry)
    readers: dict[int, Reader] = defaultdict(lambda: Reader(manifest, update.buckets))
    digests = {}

    def values(tensor: torch.Tensor) -> Iterator[np.ndarray]:
        reader, (entry, *tied) = readers[threading.get_ident()], entries[id(tensor)]
        yield from reader.read(entry, tensor.dtype)
        digests[id(tensor)] = reader.digests[entry]
        for other in tied:  # any of them may be the one that is kept for late joiners
            reader.verify(other)

    targets = [target.stored for _, target in bindings]
    return StagedWeights(manifest.receipt, names, prepared(manifest, sleeper, targets, values, _THREADS), digests)


def prepared(
    manifest: WeightsManifest, sleeper: Sleeper, targets: Sequence[torch.Tensor], values: Values, threads: int
) -> Replacement:
    try:
        return prepare_replacement(sleeper, targets, values, threads)
    except WeightChanged:
        raise
    except SleepError as error:
        raise UpdateError(f"{manifest.title} is refused: {error}") from None


def on_host(committed: StagedWeights, sleeper: Sleeper) -> dict[int, torch.Tensor | None]:
    """The host copy of each tensor that the update changed, by the tensor's id. None for one that is on disk."""
    found: dict[int, torch.Tensor | None] = {}
    for chunk in host_copy_of(sleeper):
        for region in filter(committed.replacement.changed.__contains__, chunk.regions):
            storage = None if chunk.host is None else region.storage_in(chunk.host.untyped_storage())
            found |= {id(view.ref.outer): None if storage is None else view.over(storage) for view in region.views}
    return found


class ChangedWeights:
    """The hash of each weight that an update has set. It is the same for a late joiner, which took them all at once."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._components: dict[str, str] = {}

    def note(self, staged: StagedWeights, components: Mapping[str, nn.Module]) -> None:
        """Once it is committed. Weights that share memory with the update's have changed too."""
        changed = {id(view.ref.outer) for region in staged.replacement.changed for view in region.views}
        for tensor in base_tensors(components):
            if id(tensor.stored) in changed and (digest := staged.digests.get(id(tensor.stored)) or tensor.digest()):
                self.digests[tensor.name] = digest
        hashers: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        for name, digest in sorted(self.digests.items()):
            hashers[name.partition(".")[0]].update(f"{name} {digest}".encode())
        self._components = {component: hasher.hexdigest() for component, hasher in hashers.items()}

    def outside(self, denoisers: Collection[str]) -> list[str]:
        """A line for each other component that has changed."""
        return [f"the weights {digest} in {name}" for name, digest in self._components.items() if name not in denoisers]


def _refuse_offloaded(manifest: WeightsManifest, names: Sequence[str], components: Mapping[str, nn.Module]) -> None:
    foreign = {name for name, root in components.items() if foreign_offload(root)}
    advice = 'accelerate or diffusers offloads it; use offload="model" or "layerwise" in place of their hooks'
    refuse(manifest, [f"{name}: {advice}" for name in names if name.partition(".")[0] in foreign])
