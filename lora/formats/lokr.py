"""LoKr: a weight changes by the Kronecker product of two matrices, either of which may be stored as factors."""

import math

import torch

from lora.errors import AdapterError
from lora.formats.keys import LOKR_ROLES
from lora.layout import check_limits

Parts = dict[str, torch.Tensor]


def is_lokr(parts: Parts) -> bool:
    return not parts.keys().isdisjoint(LOKR_ROLES)


def rank_of(parts: Parts) -> int | None:
    """The rank that alpha is divided by. LyCORIS applies no alpha where both matrices are stored whole."""
    return next((len(parts[role]) for role in ("lokr_w2_b", "lokr_w1_b") if role in parts), None)


def multiplied_out(path: str, parts: Parts) -> Parts:
    """`parts` with "left" and "right" in the place of LoKr's own tensors."""
    own = {role: tensor.detach() for role, tensor in parts.items() if role in LOKR_ROLES}
    for role, tensor in own.items():
        if tensor.dim() < 2 or not tensor.numel():
            raise AdapterError(f"{path}.{role} has the shape {tuple(tensor.shape)}, which holds no matrix")
    left = _matrix(path, "lokr_w1", {role: tensor for role, tensor in own.items() if "1" in role})
    right = _matrix(path, "lokr_w2", {role: tensor for role, tensor in own.items() if "2" in role})
    dtype = torch.promote_types(left.dtype, right.dtype)
    others = {role: tensor for role, tensor in parts.items() if role not in own}
    return others | {"left": left.to(dtype), "right": right.to(dtype)}


def _matrix(path: str, name: str, parts: Parts) -> torch.Tensor:
    if parts.keys() == {name}:
        return parts[name]
    if parts.keys() - {"lokr_t2"} != {f"{name}_a", f"{name}_b"}:
        raise AdapterError(f"{path} needs either {name}, or {name}_a and {name}_b, but has {sorted(parts) or 'none'}")
    first, second, core = parts[f"{name}_a"], parts[f"{name}_b"], parts.get("lokr_t2")
    if core is None:
        fits = first.dim() == 2 and first.shape[1] == len(second)
        shape = (len(first), *second.shape[1:])
    else:
        fits = first.dim() == second.dim() == 2 and core.shape[:2] == (len(first), len(second))
        shape = (first.shape[1], second.shape[1], *core.shape[2:])
    if not fits:
        shapes = ", ".join(f"{role} {tuple(tensor.shape)}" for role, tensor in sorted(parts.items()))
        raise AdapterError(f"{path}: the shapes of {shapes} do not share a rank")
    check_limits(f"{path}.{name}, multiplied out,", 0, 8 * math.prod(shape))
    # In float64, so that the digest does not hang on the order in which one processor sums.
    if core is None:
        product = torch.tensordot(first.double(), second.double(), dims=1)
    else:
        product = torch.einsum("ij...,ip,jq->pq...", core.double(), first.double(), second.double())
    return product.to(torch.promote_types(first.dtype, torch.float32))
