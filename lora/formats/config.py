"""PEFT's LoraConfig, as far as it bears on arithmetic."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from enum import Enum
from numbers import Real
from types import UnionType
from typing import Any

import numpy as np

from lora.errors import AdapterError, quoted, warn_user
from lora.formats.patterns import Patterns
from lora.layout import MAX_TENSORS, TargetParameter

MAX_TARGETS = 100  # of one module

_REWRITES_BASE = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "loftq": "LoftQ",
    "corda": "CorDA",
    "astra": "Astra",
    "lora_ga": "LoRA-GA",
}
_CHANGES_ARITHMETIC = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "modules_to_save",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_UNDERSTOOD = {
    *(f"use_{name}" for name in ("dora", "rslora", "effective_conv2d")),
    *(f"{name}_config" for name in ("eva", "megatron", "runtime", "velora", *_REWRITES_BASE)),
}
PEFT_DEFAULT = 8  # of both rank and alpha


# Anything empty or null stands for the default.
_TYPES: dict[str, tuple[type | UnionType, str]] = {
    "peft_type": (str | Enum, "a name"),
    "init_lora_weights": (str | int, "a name, true or false"),
    "target_parameters": (list | tuple | Set, "a list of names"),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), (Mapping, "a mapping")),
    **dict.fromkeys(("use_dora", "use_rslora", "lora_bias"), (Real | np.bool_, "true or false")),
}


def _kind_of(config: Mapping[str, Any]) -> str:
    kind = config.get("peft_type") or ""
    return str(getattr(kind, "value", kind)).upper()


def refuse_unsupported(config: Mapping[str, Any], kinds: tuple[str, ...] = ("LORA",)) -> None:
    kind = _kind_of(config) or "LORA"
    if kind not in kinds:
        raise AdapterError(f"peft_type is {kind}; only {' and '.join(kinds)} adapters are supported")
    start = str(config.get("init_lora_weights")).lower()
    for prefix, name in _REWRITES_BASE.items():
        if start.startswith(prefix):
            raise AdapterError(
                f"init_lora_weights={start!r}: {name} rewrites the trainer's base weights, so the adapter does not "
                "fit the original model. Train from a plain initialisation, or convert the adapter to plain LoRA "
                "(PEFT's path_initial_model_for_weight_conversion)"
            )
    if config.get("bias") not in (None, "none"):
        bias = quoted(config["bias"])
        raise AdapterError(
            f"bias={bias} trains the base model's biases, which an adapter cannot carry. To train them, set "
            "bias='none', unfreeze them yourself and push them with weightsync.pack_weights"
        )
    for key, value in config.items():
        if value and key in _CHANGES_ARITHMETIC:
            raise AdapterError(
                f"the config sets {key}={quoted(value)}, which changes the arithmetic and is not supported"
            )
        if value and key not in _UNDERSTOOD and (key.startswith("use_") or key.endswith("_config")):
            warn_user(f"the config sets {key}, which is unknown here; loading as plain LoRA")


class Config:
    def __init__(self, config: Mapping[str, Any], usual_alpha: float | None = None) -> None:
        """`usual_alpha` is for layers that are given none. Without it they get their rank."""
        for field, (kinds, wanted) in _TYPES.items():
            if (value := config.get(field)) and not isinstance(value, kinds):
                raise AdapterError(f"the config's {field} must be {wanted}, not {quoted(value)}")
        refuse_unsupported(config, ("LORA", "LOKR"))
        self.kind = _kind_of(config)
        self.lacks_alpha = bool(config.get("r")) and "lora_alpha" not in config and usual_alpha is None
        self._usual_alpha = usual_alpha
        self.use_dora = bool(config.get("use_dora"))
        self.lora_bias = bool(config.get("lora_bias"))
        self._rslora = bool(config.get("use_rslora"))
        self._rank = _Patterned(config, "r", "rank_pattern", _is_rank, "numbers that are ranks")
        self._alpha = _Patterned(config, "lora_alpha", "alpha_pattern", _is_number, "numbers that fit a float")
        self._parameters = _Parameters(config.get("target_parameters") or ())

    def scale(self, path: str, rank: int, alpha: float | None = None) -> float:
        """PEFT's scale for a layer. `alpha` is the one stored with its tensors."""
        stated = self._rank.at(path)
        if stated is not None and stated != rank:
            raise AdapterError(f"{path} has rank {rank}, but the config gives it rank {stated}; is it the right one?")
        given = self._alpha.at(path)
        if alpha is not None and given is not None and math.isfinite(alpha + given) and not same_alpha(alpha, given):
            raise AdapterError(
                f"the adapter contradicts itself: {path}.alpha is {alpha:g}, but the config gives it alpha {given:g}"
            )
        if given is not None and not math.isfinite(given):
            return given  # for the layout to name
        alpha = next(one for one in (alpha, given, self._usual_alpha, rank) if one is not None)
        return alpha / (math.sqrt(rank) if self._rslora else rank)

    def lokr_scale(self, path: str, rank: int | None, alpha: float | None) -> float:
        """`rank` is None where both matrices are whole. PEFT scales those too, and LyCORIS does not."""
        if rank is None:
            rank, alpha = int(self._rank.at(path) or 0), None
        return self.scale(path, rank, alpha) if rank else 1.0

    def has_alpha(self, path: str) -> bool:
        return self._usual_alpha is not None or self._alpha.at(path) is not None

    def unused_alphas(self) -> list[str]:
        """The keys of `alpha_pattern` that have fitted no layer so far."""
        return self._alpha.unused()

    def plain_scale(self, name: str) -> float:
        """The scale at the config's own rank, for factors whose rank cannot be read from their shape."""
        path = name.replace(".base_layer", "")
        return self.scale(path, int(self._rank.at(path) or 0) or 1)

    def targets(self, name: str) -> tuple[TargetParameter, ...]:
        """The parameters of the module behind the key `name` that `target_parameters` selects."""
        module = name.replace(".base_layer", "")
        found = []
        for parameter in sorted(self._parameters.of(module)):
            path = f"{module}.{parameter}"
            rank = int(self._rank.at(path) or 0)
            if rank < 1:
                raise AdapterError(f"the config needs a rank, r, to read the stacked factors of {path}")
            found.append(TargetParameter(parameter, rank, self.scale(path, rank)))
        return tuple(found)


def same_alpha(one: float, other: float) -> bool:
    """A tensor may hold it in bfloat16."""
    return math.isclose(one, other, rel_tol=2**-8)


def _is_number(value: Any) -> bool:
    """NaN and Inf pass, so that the layout can name a layer that gets one."""
    return isinstance(value, float) or (
        type(value) is not bool and isinstance(value, int) and abs(value) <= sys.float_info.max
    )


def _is_rank(value: Any) -> bool:
    return _is_number(value) and 0 <= value < math.inf


class _Patterned:
    """A number with exceptions: each key is a regex on the end of a module path, and the first match wins."""

    def __init__(
        self, config: Mapping[str, Any], field: str, pattern_field: str, valid: Callable[[Any], bool], wanted: str
    ) -> None:
        self._default = config.get(field)
        exceptions = config.get(pattern_field) or {}
        if len(exceptions) > MAX_TENSORS:
            raise AdapterError(
                f"the config's {pattern_field} has {len(exceptions):,} keys, past the limit of {MAX_TENSORS:,}"
            )
        for value in (0 if self._default is None else self._default, *exceptions.values()):
            if not valid(value):
                raise AdapterError(f"the config's {field} and {pattern_field} must hold {wanted}, not {quoted(value)}")
        self._exceptions = {str(key): value for key, value in exceptions.items()}
        self._patterns = Patterns(f"the config's {pattern_field}", self._exceptions)
        self._used: set[str] = set()

    def unused(self) -> list[str]:
        return [key for key in self._exceptions if key not in self._used]

    def at(self, path: str) -> float | None:
        key = self._patterns.first(path)
        key = path if key is None else key  # PEFT too tries the path as it is
        self._used.add(key)
        return self._exceptions.get(key, self._default)


class _Parameters:
    """PEFT's `target_parameters`: each is a parameter's name, perhaps after the end of its module's path."""

    def __init__(self, entries: Any) -> None:
        self._by_owner: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            if not isinstance(entry, str):
                raise AdapterError(f"the config's target_parameters must hold names, not {quoted(entry)}")
            owner, _, parameter = entry.rpartition(".")
            self._by_owner[f".{owner}" if owner else ""].add(parameter)
        self._lengths = set(map(len, self._by_owner))

    def of(self, module: str) -> set[str]:
        path = f".{module}"
        found: set[str] = set()
        for length in self._lengths:
            found.update(self._by_owner.get(path[-length:] if length else "", ()))
        if len(found) > MAX_TARGETS:
            raise AdapterError(
                f"the config's target_parameters gives {module} {len(found):,} parameters, "
                f"past the limit of {MAX_TARGETS}"
            )
        return found
