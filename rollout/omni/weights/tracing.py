"""What a loader would write where, learnt by running it on meta tensors, and the same writes with real values.

All that leans on torch's dispatcher is here. Views need no record: a tensor is a window on a storage, and a storage is
one of an update's tensors, one of the model's, or what an operation made of other windows.
"""

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from weightsync.weights.manifest import DTYPES, Entry

aten = torch.ops.aten
_FILLS = (aten.fill_, aten.zero_)


class UnsupportedWrite(Exception):
    """A tensor cannot be loaded, for the reason given."""


@dataclass(frozen=True, eq=False)
class TargetTensor:
    """One of the model's tensors."""

    name: str
    tensor: Tensor
    refusal: str | None


@dataclass(frozen=True, eq=False)
class Computed:
    """One of an operation's results. Its arguments have windows in the place of tensors."""

    operation: Any
    arguments: tuple[Any, dict[str, Any]]
    place: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """A strided view of a storage, which stands for a tensor."""

    origin: Any  # an Entry, a TargetTensor or a Computed
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """The offsets from its first element to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return range(self.offset, self.offset + last + 1)

    def over(self, whole: Tensor) -> Tensor:
        """Return this view of a real tensor."""
        return whole.as_strided(self.shape, self.stride, self.offset)

    def lineage(self) -> Iterator["Window"]:
        """Yield this window, and all that it is computed from."""
        yield self
        if isinstance(self.origin, Computed):
            for argument in tree_leaves(self.origin.arguments):
                if isinstance(argument, Window):
                    yield from argument.lineage()

    def entries(self) -> list[Entry]:
        """Return the update's tensors that this window comes from."""
        return list(dict.fromkeys(window.origin for window in self.lineage() if isinstance(window.origin, Entry)))

    def values(self, read: Callable[[Entry], Tensor]) -> Tensor:
        """Compute the real values, given a function that reads the update's tensors."""
        origin = self.origin
        if isinstance(origin, Entry):
            return self.over(read(origin))
        args, kwargs = tree_map_only(Window, lambda window: window.values(read), origin.arguments)
        result = tree_leaves(origin.operation(*args, **kwargs))[origin.place]
        if result.stride() != origin.stride or result.storage_offset():
            result = result.new_empty_strided(origin.shape, origin.stride).copy_(result)
        return self.over(result)


class Write(NamedTuple):
    """A copy into one of the model's tensors."""

    into: Window
    source: Window


class Trace(TorchDispatchMode):
    """A recorder of a loader's writes. Inside it no real tensor is written to, and nothing is made on a device."""

    def __init__(self) -> None:
        super().__init__()
        self.writes: list[Write] = []
        self._origins: dict[StorageWeakRef, tuple[Any, torch.dtype]] = {}

    def know(self, meta: Tensor, origin: Entry | TargetTensor | Computed) -> Tensor:
        """Record what a meta tensor's storage stands for, and return the tensor."""
        self._origins[StorageWeakRef(meta.untyped_storage())] = origin, meta.dtype
        return meta

    def stand_in(self, entry: Entry) -> Tensor:
        """Return a meta tensor that stands for one of the update's."""
        return self.know(torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta"), entry)

    def check_nothing_kept(self) -> None:
        """Refuse a loader that has kept a tensor, as an attribute or as `.data`, since that would not be replaced."""
        temporary = [storage for storage, (origin, _) in self._origins.items() if not isinstance(origin, TargetTensor)]
        if not all(storage.expired() for storage in temporary):
            gc.collect()
        if not all(storage.expired() for storage in temporary):
            raise UnsupportedWrite(
                "the model's load_weights keeps it, or a tensor made from it, other than by copying it in"
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func._schema.is_mutable:
            self._write(func, args)
            return args[0]
        metas = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_meta]
        on_host = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
        if not metas and str(kwargs.get("device", "cpu")) == "cpu":
            return func(*args, **kwargs)
        result = func(*args, **(kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs))
        for place, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, Tensor) and StorageWeakRef(leaf.untyped_storage()) not in self._origins:
                arguments = tree_map_only(Tensor, self._operand, (args, on_host))
                self.know(leaf, Computed(func, arguments, place, tuple(leaf.shape), leaf.stride()))
        return result

    def _write(self, func: Any, args: Any) -> None:
        into = self._window(args[0]) if isinstance(args[0], Tensor) and args[0].is_meta else None
        if (
            into is None
            or not isinstance(into.origin, TargetTensor)
            or func.overloadpacket not in (aten.copy_, *_FILLS)
        ):
            raise UnsupportedWrite(f"the model's load_weights does more than copy it into a weight ({func})")
        source = self._operand(args[1]) if func.overloadpacket is aten.copy_ else None
        if not isinstance(source, Window) or not source.entries():
            return  # padding or a default, which the first load has written
        if into.origin.refusal:
            raise UnsupportedWrite(into.origin.refusal)
        if source.shape != into.shape and not source.numel == into.numel == 1:
            raise UnsupportedWrite(
                f"the engine's {into.origin.name} takes {list(into.shape)} of it, not {list(source.shape)}"
            )
        if args[0].is_floating_point() != args[1].is_floating_point():
            raise UnsupportedWrite(f"it is {args[1].dtype}, and the engine's is {args[0].dtype}")
        self.writes.append(Write(into, source))

    def _operand(self, tensor: Tensor) -> Window | Tensor:
        if not tensor.is_meta:
            return tensor.cpu()
        window = self._window(tensor)
        if isinstance(window.origin, TargetTensor):
            raise UnsupportedWrite(f"the model's load_weights computes with {window.origin.name} once that is loaded")
        return window

    def _window(self, meta: Tensor) -> Window:
        origin, dtype = self._origins.get(StorageWeakRef(meta.untyped_storage()), (None, None))
        if dtype != meta.dtype:
            raise UnsupportedWrite(
                "the model's load_weights reads a tensor's bits as another dtype, or one that has no values"
            )
        return Window(origin, tuple(meta.shape), meta.stride(), int(meta.storage_offset()))
