"""Where each of an adapter's tensors lies in its flat buffer.

The same layout serves the trainer's snapshot, the bytes on the wire and the arena on the device, so moving an adapter
is always one copy. Offsets follow from the description and are never stored.
"""

import functools
import math
import re
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgpack
import torch

from lora.errors import AdapterError, quoted
from lora.names import DENOISERS, joined

ALIGNMENT = 256  # cuBLAS picks kernels by alignment up to this, and PEFT's tensors always have it
MAX_BYTES = 16 << 30
MAX_DIMENSIONS = 64
MAX_RANK = 4096
MAX_TENSORS = 200_000

DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The suffix of each part of a layer, as PEFT spells it where it has the part.
SUFFIXES = {
    "down": "lora_A.weight",
    "up": "lora_B.weight",
    "bias": "lora_B.bias",
    "magnitude": "lora_magnitude_vector",
    "left": "lokr_w1",  # the weight changes by the Kronecker product of these two
    "right": "lokr_w2",
    "diff": "diff",  # a whole difference to a weight
    "diff_b": "diff_b",  # and to a bias
    "whole": "weight",  # a norm's new weight
}
DENSE = frozenset({"diff", "diff_b", "whole"})
_FIRST_ROLES = frozenset({"down", "up", "bias", "magnitude", "diff", "diff_b"})  # all that format 1 can hold
# Fields of a layer that are stored by name where they are set. Only the first two bear on arithmetic.
_DIGESTED_FLAGS = ("follows", "live")
_FLAGS = (*_DIGESTED_FLAGS, "foreign_to_peft", "foreign_to_diffusers")
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can hold one, and UTF-8 cannot


class Part(NamedTuple):
    """The description of one tensor of a layer. Its role is a key of `SUFFIXES`."""

    role: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, role: str, dtype: torch.dtype, shape: torch.Size) -> "Part":
        return cls(role, DTYPE_NAMES[dtype], tuple(shape))


class TargetParameter(NamedTuple):
    """A parameter that PEFT's `target_parameters` names, with the rank and scale that it would have."""

    name: str
    rank: int
    scale: float


class Layer(NamedTuple):
    """The description of one layer of an adapter, without its values."""

    component: str  # "" where the adapter does not say
    name: str
    scale: float
    parts: tuple[Part, ...]
    flattened: bool = False  # the name has underscores for dots
    # PEFT's keys name the module, not the parameter: one ".base_layer" in `name` for each later target of the module.
    targets: tuple[TargetParameter, ...] = ()
    follows: bool = False  # its 16-bit tensors compute in the dtype of the layer that they adapt
    live: bool = False  # its keys had PEFT's adapter name, and that bears on what `name` means
    foreign_to_peft: bool = False  # that library would not find `name` in the model, so it cannot be exported
    foreign_to_diffusers: bool = False

    @property
    def path(self) -> str:
        return joined(self.component, self.name)

    @property
    def unflagged(self) -> "Layer":
        """The layer as `from_peft` has it: under the model's own name, and computing in its own dtype."""
        return Layer(self.component, self.name, self.scale, self.parts, self.flattened, self.targets)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {part.role: part.shape for part in self.parts}

    @property
    def rank(self) -> int:
        if self.targets:
            return max(target.rank for target in self.targets)
        shapes = self.shapes
        if "left" in shapes:  # the most that a Kronecker product of these shapes can have
            return math.prod(min(shapes[role][0], math.prod(shapes[role][1:])) for role in ("left", "right"))
        return shapes.get("down", (0,))[0]


class Extent(NamedTuple):
    """The bytes that one tensor takes in the buffer, with the number of its layer."""

    layer: int
    part: Part
    start: int
    nbytes: int


class Layout:
    """An adapter's checked layers in a fixed order, and the extent of each of their tensors.

    `flat.gather` and `decode_layout` cache it, as a trainer sends the same one at every step.
    """

    def __init__(self, layers: Iterable[Layer]) -> None:
        with_sorted_parts = [layer._replace(parts=tuple(sorted(layer.parts))) for layer in layers]
        self.layers = tuple(sorted(with_sorted_parts, key=_sort_key))
        if not self.layers:
            raise AdapterError("the adapter has no LoRA tensors")
        seen: set[tuple[str, str]] = set()
        for layer in self.layers:
            _check_description(layer)
            _check_layer(layer)
            if (layer.component, layer.name) in seen:
                raise AdapterError(f"the adapter has two sets of tensors for {layer.path}")
            seen.add((layer.component, layer.name))
        parts: list[tuple[int, Part]] = []
        for index, layer in enumerate(self.layers):
            parts += [(index, part) for part in layer.parts]
        self.extents: list[Extent] = []
        self.spans: dict[str, tuple[int, int]] = {}  # each dtype lies together, so one pass can check its values
        self.nbytes = 0
        for index, part in sorted(parts, key=lambda item: item[1].dtype):
            extent = Extent(index, part, self.nbytes, math.prod(part.shape) * DTYPES[part.dtype].itemsize)
            self.extents.append(extent)
            self.nbytes += padded(extent.nbytes)
            start = self.spans[part.dtype][0] if part.dtype in self.spans else extent.start
            self.spans[part.dtype] = (start, self.nbytes)
        check_limits("the adapter", len(parts), self.nbytes)

    @functools.cached_property
    def encoded(self) -> bytes:
        """The layout as it is stored and sent, which `decode_layout` reads."""
        return msgpack.packb([_encode_layer(layer) for layer in self.layers])

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """Names, shapes and scales for the digest. Scales count at float32, the precision that they are applied in."""
        rows = []
        for layer in self.layers:
            targets = [(target.name, target.rank, _float32_bytes(target.scale)) for target in layer.targets]
            flags = _flags(layer, _DIGESTED_FLAGS)
            rows.append((*_sort_key(layer), _float32_bytes(layer.scale), _encode_parts(layer), targets, *flags))
        return msgpack.packb(rows)

    @functools.cached_property
    def format(self) -> int:
        """The oldest stored format that can hold it."""
        return 2 if any(_flags(layer) or layer.shapes.keys() - _FIRST_ROLES for layer in self.layers) else 1

    def key(self, extent: Extent) -> str:
        """Return the state-dict key of an extent's tensor."""
        return f"{self.layers[extent.layer].path}.{SUFFIXES[extent.part.role]}"

    def views(self, flat: torch.Tensor) -> list[dict[str, torch.Tensor]]:
        """Return each layer's tensors by role, as views of `flat`."""
        typed = {name: flat.view(DTYPES[name]) for name in self.spans}
        views: list[dict[str, torch.Tensor]] = [{} for _ in self.layers]
        for index, part, start, nbytes in self.extents:
            source = typed[part.dtype]
            size = source.itemsize
            views[index][part.role] = source[start // size : (start + nbytes) // size].view(part.shape).detach()
        return views


@functools.lru_cache(maxsize=16)
def decode_layout(encoded: bytes) -> Layout:
    """Return the layout that `Layout.encoded` gave these bytes for, or raise `AdapterError`."""
    try:
        return Layout(_decode_layer(*row) for row in msgpack.unpackb(encoded, use_list=False))
    except AdapterError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise AdapterError(f"the adapter's layout is unreadable: {error!r}") from None


def padded(nbytes: int) -> int:
    """Round a size up to a multiple of `ALIGNMENT`."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def check_limits(what: str, tensors: int, nbytes: int) -> None:
    """Refuse more tensors or bytes than an adapter may have. `what` is the subject of the message."""
    if tensors > MAX_TENSORS:
        raise AdapterError(f"{what} has {tensors:,} tensors, past the limit of {MAX_TENSORS:,}")
    if nbytes > MAX_BYTES:
        raise AdapterError(f"{what} is {nbytes / 2**30:.1f} GiB, past the size limit of {MAX_BYTES >> 30} GiB")


def _sort_key(layer: Layer) -> tuple[str, str]:
    """Return a layer's key for order and digest. It omits the main denoiser's name, which only some files give."""
    return "" if layer.component in DENOISERS else layer.component, layer.name


def _float32_bytes(scale: float) -> bytes:
    return struct.pack("<f", scale)


def _encode_layer(layer: Layer) -> tuple[Any, ...]:
    """Return a layer's row. The order of its values is the stored format, whatever becomes of the classes above."""
    targets = [(target.name, target.rank, target.scale) for target in layer.targets]
    return layer.component, layer.name, layer.scale, _encode_parts(layer), layer.flattened, targets, *_flags(layer)


def _flags(layer: Layer, among: tuple[str, ...] = _FLAGS) -> list[str]:
    return [flag for flag in among if getattr(layer, flag)]


def _encode_parts(layer: Layer) -> list[tuple[Any, ...]]:
    return [(part.role, part.dtype, part.shape) for part in layer.parts]


def _decode_layer(
    component: Any, name: Any, scale: Any, parts: Any, flattened: Any, targets: Any, *flags: Any
) -> Layer:
    unknown = [flag for flag in flags if flag not in _FLAGS]
    if unknown:
        raise ValueError(f"a layer has the unknown flags {quoted(unknown)}")
    return Layer(
        component=str(component),
        name=str(name),
        scale=float(scale),
        parts=tuple(
            Part(role=str(role), dtype=str(dtype), shape=tuple(map(int, shape))) for role, dtype, shape in parts
        ),
        flattened=bool(flattened),
        targets=tuple(
            TargetParameter(name=str(name), rank=int(rank), scale=float(scale)) for name, rank, scale in targets
        ),
        **{flag: flag in flags for flag in _FLAGS},
    )


def _check_description(layer: Layer) -> None:
    """Refuse the names, roles, dtypes and ranks that only a stored layout or a config can get wrong."""
    for name in (layer.path, *(target.name for target in layer.targets)):
        if not name.isascii() and _SURROGATE.search(name):
            raise AdapterError(f"the name {quoted(name)} is not valid Unicode")
    roles = [part.role for part in layer.parts]
    if not roles or len(SUFFIXES.keys() & roles) != len(roles):
        raise AdapterError(f"{layer.path} has the parts {quoted(roles)}, not some of {list(SUFFIXES)}, once each")
    for part in layer.parts:
        if part.dtype not in DTYPES:
            raise AdapterError(f"{layer.path} has the unknown dtype {quoted(part.dtype)}")
        if len(part.shape) > MAX_DIMENSIONS:
            raise AdapterError(f"{layer.path} has {len(part.shape):,} dimensions, past the limit of {MAX_DIMENSIONS}")
    for target in layer.targets:
        if not 1 <= target.rank <= MAX_RANK:
            raise AdapterError(
                f"{layer.path}.{target.name} has rank {target.rank}, not from 1 to the rank limit of {MAX_RANK}"
            )


def _check_layer(layer: Layer) -> None:
    shapes = layer.shapes
    for role, shape in shapes.items():
        if not shape or min(shape) < 1:
            raise AdapterError(f"{layer.path}.{SUFFIXES[role]} has the shape {shape}, which holds no matrix")
    for scale in (layer.scale, *(target.scale for target in layer.targets)):
        if not abs(scale) <= torch.finfo(torch.float32).max:
            raise AdapterError(f"{layer.path} has the non-finite scale {scale}; check its alpha")
    if "whole" in shapes and shapes.keys() - {"whole", "diff_b"}:
        raise AdapterError(f"{layer.path} has both a whole new weight and a change to the old one")
    if shapes.keys() & {"left", "right"}:
        _check_lokr(layer)
    elif shapes.keys() - DENSE:
        _check_factors(layer)


def _check_lokr(layer: Layer) -> None:
    shapes = layer.shapes
    if shapes.keys() - DENSE != {"left", "right"} or layer.targets:
        found = [SUFFIXES[role] for role in shapes]
        raise AdapterError(f"{layer.path} has {found}, but LoKr is lokr_w1 and lokr_w2, with no LoRA tensors")
    left, right = shapes["left"], shapes["right"]
    if len(left) != 2 or len(right) < 2:
        raise AdapterError(f"{layer.path}: lokr_w1 {left} must be a matrix, and lokr_w2 {right} a matrix or a kernel")
    if len({part.dtype for part in layer.parts if part.role not in DENSE}) > 1:
        raise AdapterError(f"{layer.path}: lokr_w1 and lokr_w2 have different dtypes")


def _check_factors(layer: Layer) -> None:
    shapes = layer.shapes
    for role in ("down", "up"):
        if role not in shapes:
            raise AdapterError(f"{layer.path}.{SUFFIXES[role]} is missing, though the layer has other LoRA tensors")
    down, up = shapes["down"], shapes["up"]
    if len(down) < 2 or len(up) < 2 or down[0] != up[1] or math.prod(up[2:]) != 1:
        # A grouped convolution splits the rank among its groups.
        grouped = len(down) > 2 and len(up) == len(down) and down[0] % up[1] == 0 and math.prod(up[2:]) == 1
        if not grouped:
            raise AdapterError(f"{layer.path}: the shapes of lora_A {down} and lora_B {up} do not share a rank")
    if layer.rank > MAX_RANK:
        raise AdapterError(f"{layer.path} has rank {layer.rank}, past the rank limit of {MAX_RANK}")
    for role in ("bias", "magnitude"):
        if role in shapes and math.prod(shapes[role]) != up[0]:
            raise AdapterError(f"{layer.path}.{SUFFIXES[role]} has the shape {shapes[role]}, for {up[0]} outputs")
    if len({part.dtype for part in layer.parts if part.role in ("down", "up", "bias")}) > 1:
        raise AdapterError(f"{layer.path}: lora_A and lora_B have different dtypes")
