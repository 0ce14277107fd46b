"""The loose fields of a safetensors header in which trainers record alpha."""

import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from lora.errors import AdapterError, quoted
from lora.formats.config import same_alpha
from lora.formats.selection import is_alpha
from lora.formats.state_dict import alpha_of
from lora.formats.statements import ALPHA_NAMES, Statement
from lora.names import COMPONENTS

_KOHYA = "ss_network_alpha"
_NAMES = (*ALPHA_NAMES, _KOHYA)
_COMPANIONS = ("use_rslora", "alpha_pattern")  # they change what the alpha beside them means
_NESTED = ("lora_config", "peft_config", "adapter_config")  # each holds JSON; finetrainers writes the first
_WHOLE_FILE = ("", "diffusion_model", "base_model.model", "lora", "network", *_NESTED)  # as prefixes
_GIVE_WAY = ("alpha", _KOHYA)  # to the layers' own: converters and resizers leave these two as they were
_MOST = 64  # fields that state an alpha for more than one layer


def alphas_in(
    where: str, header: Mapping[str, str], tensors: Mapping[str, torch.Tensor]
) -> tuple[list[Statement], dict[str, float]]:
    """What the header says of whole components, and the alphas that it gives single layers, under a tensor's key."""
    fields = _unnested(where, header)
    own = {alpha_of(name, tensor).item() for name, tensor in tensors.items() if is_alpha(name)}
    statements, by_layer = [], {}
    for field, value in fields.items():
        prefix, _, name = field.rpartition(".")
        if name not in _NAMES:
            continue
        if f"{prefix}.lora_A.weight" in tensors or f"{prefix}.lora_down.weight" in tensors:
            by_layer[f"{prefix}.network_alpha"] = _number(where, field, value)
            continue
        if name == "alpha" and prefix not in (*_WHOLE_FILE, *COMPONENTS):
            continue  # such as an optimiser's
        if (own and name in _GIVE_WAY) or (name == _KOHYA and _is_folded(where, header, value, tensors)):
            continue
        alpha = _number(where, field, value)
        if own:  # then it is only the usual one
            if not any(same_alpha(alpha, other) for other in own):
                raise AdapterError(
                    f"the adapter contradicts itself: {where} has {field}={alpha:g}, "
                    f"but its .alpha tensors hold {sorted(own)[:8]}"
                )
            continue
        said = {"lora_alpha": alpha, **_companions(where, fields, field.removesuffix(name), name)}
        owner = f"{prefix}." if prefix in COMPONENTS else ""
        statements.append(Statement(f"{field} in {where}", {owner + key: one for key, one in said.items()}))
        if len(statements) > _MOST:
            raise AdapterError(f"{where} has more fields with an alpha than the limit of {_MOST}")
    return statements, by_layer


def _unnested(where: str, header: Mapping[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = dict(sorted(header.items()))
    for name in _NESTED:
        if "alpha" in header.get(name, ""):
            nested = _decoded(header[name])
            if not isinstance(nested, dict):
                raise AdapterError(f"{name} in {where} speaks of an alpha, but is no JSON object: {quoted(nested)}")
            fields |= {f"{name}.{key}": value for key, value in nested.items()}
    return fields


def _is_folded(where: str, header: Mapping[str, str], value: Any, tensors: Mapping[str, torch.Tensor]) -> bool:
    """kohya's trainers write `.alpha` tensors. Their converters fold those into lora_A and B, and copy the header."""
    if value == "Dynamic":  # as resizing leaves it
        return True
    if "ss_network_module" not in header or not any(".lora_A." in name for name in tensors):
        return False
    if _decoded(value) != _decoded(header.get("ss_network_dim")):
        warnings.warn(
            f"{where} has {_KOHYA}={quoted(value)}, but the file has been converted from kohya's keys; "
            "taking it that the conversion applied the scale, as diffusers and ComfyUI do",
            stacklevel=2,
        )
    return True


def _companions(where: str, fields: Mapping[str, Any], prefix: str, name: str) -> dict[str, Any]:
    if name != _KOHYA:
        return {one: _decoded(fields[prefix + one]) for one in _COMPANIONS if prefix + one in fields}
    arguments = str(fields.get(f"{prefix}ss_network_args", ""))
    if other := re.search(r"""(conv_alpha|block_alphas)["']: *+(?!null|None)""", arguments):
        raise AdapterError(f"{where} gives some layers a {other[1]}, but the file has lost its .alpha tensors")
    return {"use_rslora": True} if re.search(r"""rs_lora["']: *["']?[Tt]rue""", arguments) else {}


def _number(where: str, field: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise AdapterError(f"{where} has {field}={quoted(value)}, which is not a number, so the scale is unknown")
    return number


def _decoded(value: Any) -> Any:
    """A header holds only text, which writers make with `str` or as JSON."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (TypeError, ValueError, RecursionError):
        return value
