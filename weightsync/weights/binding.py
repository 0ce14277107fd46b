"""Which of a model's tensors each of an update's names means. No value is read, and nothing is changed."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from lora.errors import listing
from lora.names import DENOISERS, joined
from lora.packing import DIFFUSERS
from lora.quantised import is_quantised
from weightsync.base import BaseTensor, base_tensors, innermost, is_lora_name
from weightsync.errors import UpdateError
from weightsync.weights.manifest import FLOATS, Entry, WeightsManifest

QUANTISED = "it is quantised on the engine, which cannot take new values for it"


class WeightsBinding(NamedTuple):
    """An update's entry, and the model's tensor that it is for."""

    entry: Entry
    target: BaseTensor  # under its first name, if it is tied


def bind(manifest: WeightsManifest, components: Mapping[str, nn.Module], denoiser: str) -> list[WeightsBinding]:
    """Bind each entry to a tensor, or raise `UpdateError`. A name with no component is sought in `denoiser` first."""
    refuse_unplaced(manifest, components, denoiser)
    own = {tensor.name: tensor for tensor in base_tensors(components, aliases=True) if tensor.stored is not None}
    first: dict[object, BaseTensor] = {}
    for tensor in own.values():
        first.setdefault(_identity(tensor), tensor)
    bindings, faults = [], []
    claimed: dict[str, Entry] = {}
    for entry in manifest.entries:
        target = next((own[name] for name in candidate_names(entry, components, denoiser) if name in own), None)
        if target is None:
            faults.append(f"{entry.full_name}: {why_unknown(entry, components, denoiser)}")
            continue
        tied = first[_identity(target)]
        other = claimed.setdefault(tied.name, entry)
        fault = _misfit(entry, target) or conflict(entry, other)
        if fault:
            faults.append(f"{entry.full_name}: {fault}")
        bindings.append(WeightsBinding(entry, tied))
    for name, entry in claimed.items():
        fused = _fused_copy_of(name, own)
        if fused and fused not in claimed:
            faults.append(f"{entry.full_name}: the engine computes with a copy, {fused}; do not fuse its projections")
    refuse(manifest, faults)
    return bindings


def candidate_names(entry: Entry, components: Mapping[str, nn.Module], denoiser: str) -> list[str]:
    """Return the full names that the entry may have on the engine, likeliest first."""
    if not entry.component:
        return [f"{denoiser}.{entry.name}", entry.name]
    stands_in = entry.component in DENOISERS and entry.component not in components
    component = denoiser if stands_in else entry.component
    without_prefix = joined(component, entry.name.removeprefix(f"{entry.component}."))
    if component in components and hasattr(innermost(components[component]), entry.component):
        return [joined(component, entry.name), without_prefix]  # such as a vocoder with a vocoder inside it
    return [without_prefix]


def refuse_unplaced(manifest: WeightsManifest, components: Mapping[str, nn.Module], denoiser: str) -> None:
    """Refuse names with no component, where they would fit several denoisers."""
    kinds = {name: type(innermost(root)) for name, root in components.items()}
    alike = [name for name, kind in kinds.items() if kind is kinds[denoiser] and name.startswith(DENOISERS)]
    unplaced = [one.name for one in manifest.entries if not one.component and one.name.partition(".")[0] not in kinds]
    if len(alike) > 1:
        advice = f"it would fit {' and '.join(alike)} alike; say which with component=, or pack the pipeline"
        refuse(manifest, [f"{name}: {advice}" for name in unplaced])


def why_unknown(entry: Entry, components: Mapping[str, nn.Module], denoiser: str) -> str:
    """Return the reason to give for an entry that names none of the engine's tensors."""
    component = entry.component or entry.name.partition(".")[0]
    if is_lora_name(entry.name):
        return "it is a LoRA's, and goes to update_lora"
    if component in components:
        return f"the engine's {component} has no such weight"
    if entry.component and entry.component not in DENOISERS:
        return f"the engine has no {component}, only {', '.join(components)}"
    return f"the engine's {denoiser} has no such weight (for another component's, pass component=)"


def refuse(manifest: WeightsManifest, faults: list[str]) -> None:
    """Raise `UpdateError` with these faults, if there are any."""
    if faults:
        count = f"{len(faults)} of its {len(manifest.entries)} tensors"
        raise UpdateError(f"{manifest.title} is refused, as {count} cannot be taken:{listing(faults)}")


def conflict(entry: Entry, other: Entry) -> str | None:
    """Return the fault of two entries that mean one tensor, or None if they have the same values."""
    if (entry.dtype, entry.digest) == (other.dtype, other.digest):
        return None
    return f"on the engine it is one tensor with {other.full_name}, for which this update has other values"


def _identity(tensor: BaseTensor) -> object:
    """Return a key that is equal for tied weights, whether they are one object or two over the same memory."""
    stored = tensor.stored
    if hasattr(stored, "__tensor_flatten__") or not stored.data_ptr():
        return id(stored)
    return stored.device, stored.data_ptr(), stored.dtype, stored.shape, stored.stride()


def _misfit(entry: Entry, target: BaseTensor) -> str | None:
    """Return why the target cannot take the entry's values, or None if it can."""
    attribute = target.attribute
    held = attribute in target.module._parameters or target.is_buffer
    has_codes = is_quantised(target.module, "weight") and attribute != "bias"
    if not held or has_codes or (target.dtype.is_floating_point and is_quantised(target.module, attribute)):
        return QUANTISED
    if entry.shape != target.stored.shape:
        return f"it has the shape {list(entry.shape)}, and the engine's has {list(target.stored.shape)}"
    if entry.dtype != target.dtype_name and not (entry.dtype in FLOATS and target.dtype_name in FLOATS):
        return f"it is {entry.dtype}, and the engine's is {target.dtype_name}"
    return None


def _fused_copy_of(name: str, own: Mapping[str, BaseTensor]) -> str | None:
    """Return the name of this weight's fused copy, if any. `fuse_qkv_projections` leaves the members, unused."""
    module, _, attribute = name.rpartition(".")
    parent, _, layer = module.rpartition(".")
    copies = (f"{parent}.{packing.fused}.{attribute}" for packing in DIFFUSERS if layer in packing.members)
    return next((copy for copy in copies if copy in own), None)
