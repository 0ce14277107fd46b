"""The loose fields of a safetensors header in which trainers record alpha."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lora.errors import AdapterError, quoted, warn_user
from lora.formats.config import ALPHA_NAMES, USUAL_ALPHA, Statement, same_alpha
from lora.formats.keys import is_alpha, parse_key
from lora.formats.state_dict import alpha_of
from lora.names import COMPONENTS

_KOHYA = "ss_network_alpha"
_NAMES = (*ALPHA_NAMES, _KOHYA)
_COMPANIONS = ("use_rslora", "alpha_pattern")  # they change what the alpha beside them means
_NESTED = ("lora_config", "peft_config", "adapter_config")  # each holds JSON; finetrainers writes the first
_WHOLE_FILE = ("", "diffusion_model", "base_model.model", "lora", "network", *_NESTED)  # as prefixes
_OVERRIDABLE = ("alpha", _KOHYA)  # by the layers' own: converters and resizers leave these two as they were
_MAX_STATEMENTS = 64  # fields that state an alpha for more than one layer


def alphas_in(
    where: str, header: Mapping[str, str], tensors: Mapping[str, torch.Tensor]
) -> tuple[list[Statement], dict[str, float]]:
    """Return what the header says of whole components, and the alphas of single layers, each under a tensor's key."""
    tensor_alphas = {alpha_of(name, tensor).item() for name, tensor in tensors.items() if is_alpha(name)}
    complete = bool(tensor_alphas) and _each_has_alpha(tensors)
    statements = list(_nested(where, header))
    by_layer = {}
    for field, value in sorted(header.items()):
        prefix, _, name = field.rpartition(".")
        if name not in _NAMES:
            continue
        if f"{prefix}.lora_A.weight" in tensors or f"{prefix}.lora_down.weight" in tensors:
            by_layer[f"{prefix}.network_alpha"] = _number(where, field, value)
            continue
        if name == "alpha" and prefix not in (*_WHOLE_FILE, *COMPONENTS):
            continue  # such as an optimiser's
        rslora_field = field.removesuffix(name) + "use_rslora"
        if complete and name in _OVERRIDABLE and _decoded(header.get(rslora_field)) is not True:
            continue
        if name == _KOHYA and _is_folded(where, header, value, tensors):
            continue
        alpha = _number(where, field, value)
        if tensor_alphas and not any(same_alpha(alpha, other) for other in tensor_alphas):
            raise AdapterError(
                f"the adapter contradicts itself: {where} has {field}={alpha:g}, "
                f"but its .alpha tensors hold {sorted(tensor_alphas)[:8]}"
            )
        alpha_field = USUAL_ALPHA if tensor_alphas else "lora_alpha"
        fields = {alpha_field: alpha, **_companions(where, header, field, bool(tensor_alphas))}
        owner = f"{prefix}." if prefix in COMPONENTS else ""
        statements.append(Statement(f"{field} in {where}", {owner + key: setting for key, setting in fields.items()}))
        if len(statements) > _MAX_STATEMENTS:
            raise AdapterError(f"{where} has more fields with an alpha than the limit of {_MAX_STATEMENTS}")
    return statements, by_layer


def _each_has_alpha(tensors: Mapping[str, torch.Tensor]) -> bool:
    factored = sum(key.role == "down" for key in map(parse_key, tensors) if key)
    return sum(map(is_alpha, tensors)) >= factored


def _nested(where: str, header: Mapping[str, str]) -> Iterator[Statement]:
    for name in _NESTED:
        config = _decoded(header.get(name))
        if isinstance(config, dict):
            alphas = {key: _number(where, f"{name}.{key}", config[key]) for key in ALPHA_NAMES if key in config}
            yield Statement(f"{name} in {where}", config | alphas)
        elif "alpha" in header.get(name, ""):
            raise AdapterError(f"{name} in {where} speaks of an alpha, but is no JSON object: {quoted(config)}")


def _is_folded(where: str, header: Mapping[str, str], value: Any, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Return whether a conversion has already applied kohya's alpha to the factors.

    kohya's trainers write `.alpha` tensors. Their converters fold those into lora_A and B, and copy the header.
    """
    if value == "Dynamic":  # as resizing leaves it
        return True
    if "ss_network_module" not in header or not any(".lora_A." in name for name in tensors):
        return False
    if _decoded(value) != _decoded(header.get("ss_network_dim")):
        warn_user(
            f"{where} has {_KOHYA}={quoted(value)}, but the file has been converted from kohya's keys; "
            "taking it that the conversion applied the scale, as diffusers and ComfyUI do"
        )
    return True


def _companions(where: str, header: Mapping[str, str], field: str, some_have_alpha: bool) -> dict[str, Any]:
    """Return the config fields that change what the alpha in `field` means."""
    name = field.rpartition(".")[2]
    prefix = field.removesuffix(name)
    if name != _KOHYA:
        return {key: _decoded(header[prefix + key]) for key in _COMPANIONS if prefix + key in header}
    arguments = header.get(f"{prefix}ss_network_args", "")
    if other := re.search(r"""(conv_alpha|block_alphas)["']: *+(?!null|None)""", arguments):
        raise AdapterError(f"{where} gives some layers a {other[1]}, but the file has lost .alpha tensors")
    if not re.search(r"""rs_lora["']: *["']?[Tt]rue""", arguments):
        return {}
    if some_have_alpha:  # LyCORIS folds the root of the rank into those
        raise AdapterError(f"{where} sets rs_lora, but only some layers have .alpha tensors, so the scale is unknown")
    return {"use_rslora": True}


def _number(where: str, field: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise AdapterError(f"{where} has {field}={quoted(value)}, which is not a number, so the scale is unknown")
    return number


def _decoded(value: Any) -> Any:
    """Return the value behind a header's text, which writers make with `str` or as JSON."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (TypeError, ValueError, RecursionError):
        return value
