"""PEFT's LoraConfig as far as it bears on arithmetic, and which rank and alpha hold for a layer.

`Configs` merges every `Statement` of a config that an adapter comes with into one `Config` for each component. That
gives a layer's scale, with `Patterns` to match the keys of `rank_pattern` and `alpha_pattern`.
"""

import math
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import Enum
from numbers import Real
from types import UnionType
from typing import Any, NamedTuple

import numpy as np
import regex

from lora.buffer.layout import MAX_TENSORS, TargetParameter
from lora.errors import AdapterError, quoted, warn_user
from lora.names import COMPONENTS, DENOISERS

MAX_TARGETS = 100  # of one module
PEFT_DEFAULT = 8  # of both rank and alpha
ALPHA_NAMES = ("lora_alpha", "alpha", "network_alpha")
USUAL_ALPHA = "the usual alpha"  # a field for the layers that have no `.alpha` tensor, which the others may differ from
_MUST_AGREE = ("r", "lora_alpha", USUAL_ALPHA, "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias")
_EMPTY: tuple[Any, ...] = (None, {}, [])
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
# Anything empty or null stands for the default.
_TYPES: dict[str, tuple[type | UnionType, str]] = {
    "peft_type": (str | Enum, "a name"),
    "init_lora_weights": (str | int, "a name, true or false"),
    "target_parameters": (list | tuple | Set, "a list of names"),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), (Mapping, "a mapping")),
    **dict.fromkeys(("use_dora", "use_rslora", "lora_bias"), (Real | np.bool_, "true or false")),
}

# The limits and the syntax of `Patterns`.
MAX_LENGTH = 1 << 20  # of one key, and of all the regexes with their repeats written out
MAX_TRIES = 1000  # regexes and shapes of name, each of which is tried on every path
_SECONDS = 2.0  # of processor time that the regexes may take, and
_SECONDS_A_TRY = 1e-4  # as much again for each try

_NAME = re.compile(r"(?P<start>\^|\.\*|)(?P<name>(?:[\w.-]|\\[.-])+)\$*")
_ANY = re.compile(r"(?<!\\)\.")
_REPEAT = re.compile(r"\{([^{},]*)|\)\s*\+")


class Statement(NamedTuple):
    """A config, in which diffusers puts a component before each field, as in "transformer.lora_alpha"."""

    where: str
    fields: Mapping[str, Any]
    stored: bool = False  # PEFT or diffusers would read it from there, and fill in their own default alpha


class Config:
    """One component's checked config. Layers that are given no alpha get `usual_alpha`, or else their rank."""

    def __init__(self, config: Mapping[str, Any], usual_alpha: float | None = None) -> None:
        for field, (kinds, wanted) in _TYPES.items():
            value = config.get(field)
            if value and not isinstance(value, kinds):
                raise AdapterError(f"the config's {field} must be {wanted}, not {quoted(value)}")
        refuse_unsupported(config, ("LORA", "LOKR"))
        self.kind = _kind_of(config)
        self.lacks_alpha = bool(config.get("r")) and "lora_alpha" not in config and usual_alpha is None
        self._usual_alpha = usual_alpha
        self.use_dora = bool(config.get("use_dora"))
        self.lora_bias = bool(config.get("lora_bias"))
        self._rslora = bool(config.get("use_rslora"))
        self._rank = _PatternedNumber(config, "r", "rank_pattern", _is_rank, "numbers that are ranks")
        self._alpha = _PatternedNumber(config, "lora_alpha", "alpha_pattern", _is_number, "numbers that fit a float")
        self._parameters = _TargetParameters(config.get("target_parameters") or ())

    def scale(self, path: str, rank: int, alpha: float | None = None) -> float:
        """Return PEFT's scale for a layer. `alpha` is the one stored with its tensors."""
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
        alpha = next(candidate for candidate in (alpha, given, self._usual_alpha, rank) if candidate is not None)
        return alpha / (math.sqrt(rank) if self._rslora else rank)

    def lokr_scale(self, path: str, rank: int | None, alpha: float | None) -> float:
        """Return a LoKr layer's scale.

        `rank` is None where both matrices are whole. PEFT scales those too, and LyCORIS does not.
        """
        if rank is None:
            rank, alpha = int(self._rank.at(path) or 0), None
        return self.scale(path, rank, alpha) if rank else 1.0

    def has_alpha(self, path: str) -> bool:
        """Return whether the config gives this layer an alpha."""
        return self._usual_alpha is not None or self._alpha.at(path) is not None

    def unused_alphas(self) -> list[str]:
        """Return the keys of `alpha_pattern` that have fitted no layer so far."""
        return self._alpha.unused()

    def plain_scale(self, name: str) -> float:
        """Return the scale at the config's own rank, for factors whose rank cannot be read from their shape."""
        path = name.replace(".base_layer", "")
        return self.scale(path, int(self._rank.at(path) or 0) or 1)

    def targets(self, name: str) -> tuple[TargetParameter, ...]:
        """Return the parameters of the module behind the key `name` that `target_parameters` selects."""
        module = name.replace(".base_layer", "")
        targets = []
        for parameter in sorted(self._parameters.of(module)):
            path = f"{module}.{parameter}"
            rank = int(self._rank.at(path) or 0)
            if rank < 1:
                raise AdapterError(f"the config needs a rank, r, to read the stacked factors of {path}")
            targets.append(TargetParameter(parameter, rank, self.scale(path, rank)))
        return tuple(targets)


class Configs:
    """Each component's config, made of all the statements. They may complete each other, but not disagree."""

    def __init__(self, statements: Sequence[Statement], component: str | None, adapter_name: str | None) -> None:
        unkeyed: list[Statement] = []
        for statement in statements:
            unkeyed += _unkeyed(statement, adapter_name)
        self._statements = [(statement, _by_owner(statement.fields)) for statement in unkeyed]
        self.component = component
        self.owners: set[str] = set()
        self.is_complete = False  # one of them is a full config, as PEFT writes it
        for _, by_owner in self._statements:
            for owner, fields in by_owner.items():
                self.owners.add(owner)
                self.is_complete |= "r" in fields and "target_modules" in fields
        self._configs = {owner: self._merge(owner) for owner in self.owners}

    def of(self, component: str) -> Config:
        if component not in self._configs:
            self._configs[component] = self._merge(component)
        return self._configs[component]

    def _merge(self, component: str) -> Config:
        merged: dict[str, Any] = {}
        origins: dict[str, str] = {}
        stored = False
        for statement, by_owner in self._statements:
            for name, value in self._fields_for(component, by_owner).items():
                stored |= statement.stored
                field = "lora_alpha" if name in ALPHA_NAMES else name
                origin = f"{statement.where} has {name}={quoted(value)}" if field in _MUST_AGREE else ""
                if field == "lora_alpha" and value is None:
                    raise AdapterError(f"{origin}, so the scale is unknown; give the number that it was trained with")
                if merged.get(field) in _EMPTY:
                    merged[field], origins[field] = value, origin
                elif origin and value not in _EMPTY and value != merged[field]:
                    raise AdapterError(f"the adapter contradicts itself: {origins[field]}, but {origin}")
        default_alpha = PEFT_DEFAULT if stored and merged.get("r") else None
        return Config(merged, merged.get(USUAL_ALPHA, default_alpha))

    def _fields_for(self, component: str, by_owner: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
        """Return the fields of one statement that are for this component.

        Writers differ in what they call the main denoiser, and may name it in the config but not in the keys.
        """
        names = [component or self.component or "", ""]
        if component in ("", *DENOISERS):
            names += DENOISERS
        if not component and len(by_owner) == 1:
            names += [owner for owner in by_owner if owner in COMPONENTS and not owner.startswith("text_encoder")]
        return next((by_owner[name] for name in names if name in by_owner), {})


def _unkeyed(statement: Statement, adapter_name: str | None) -> list[Statement]:
    """Flatten the configs that some writers nest under a component's name, an adapter's, or one and then the other."""
    fields: dict[str, Any] = {}
    for key, value in statement.fields.items():
        if key in COMPONENTS and isinstance(value, Mapping):
            fields |= {f"{key}.{field}": setting for field, setting in value.items()}
        else:
            fields[str(key)] = value
    by_adapter: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in fields.items():
        config = value.to_dict() if hasattr(value, "peft_type") else value
        if isinstance(config, Mapping) and config.keys() & {"r", "lora_alpha"} and not key.endswith("_pattern"):
            owner, dot, name = key.rpartition(".")
            by_adapter[name] |= {f"{owner}{dot}{field}": setting for field, setting in config.items()}
    names = [adapter_name] if adapter_name in by_adapter else sorted(by_adapter)
    if len(names) > 1:
        raise AdapterError(f"{statement.where} holds several configs, {quoted(names)}; say which with adapter_name=")
    return [statement._replace(fields=fields), *(statement._replace(fields=by_adapter[name]) for name in names)]


def _by_owner(fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group fields by the component before their first dot, or under "" if they have no dot."""
    by_owner: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in fields.items():
        owner, dot, field = str(key).partition(".")
        by_owner[owner if dot else ""][field if dot else owner] = value
    return by_owner


def refuse_unsupported(config: Mapping[str, Any], kinds: tuple[str, ...] = ("LORA",)) -> None:
    """Refuse a config whose adapter would not compute here as it does under PEFT, and warn of unknown options."""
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


def same_alpha(one: float, other: float) -> bool:
    """Return whether two alphas are equal to within bfloat16, in which a tensor may hold one."""
    return math.isclose(one, other, rel_tol=2**-8)


def _kind_of(config: Mapping[str, Any]) -> str:
    kind = config.get("peft_type") or ""
    return str(getattr(kind, "value", kind)).upper()


def _is_number(value: Any) -> bool:
    """Return whether a value fits a float. NaN and Inf pass, so that the layout can name a layer that gets one."""
    return isinstance(value, float) or (
        type(value) is not bool and isinstance(value, int) and abs(value) <= sys.float_info.max
    )


def _is_rank(value: Any) -> bool:
    return _is_number(value) and 0 <= value < math.inf


class _PatternedNumber:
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


class _TargetParameters:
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


class _NameShape(NamedTuple):
    """Names that can be looked up together. A bare dot matches any character, so it parts a name into words."""

    start: str  # "^" for the whole path, "" for whole levels at its end, and ".*" for any end
    lengths: tuple[int, ...]  # of the words

    def words_of(self, path: str) -> tuple[str, ...] | None:
        """Return the words that a name of this shape needs in order to match `path`, or None if none can."""
        at = len(path) - sum(self.lengths) - len(self.lengths) + 1
        if at < 0 or (at and self.start != ".*" and (self.start or path[at - 1] != ".")):
            return None
        words = []
        for length in self.lengths:
            words.append(path[at : at + length])
            at += length + 1
        return tuple(words)


class Patterns:
    """The keys of a `rank_pattern` or an `alpha_pattern`, ready to be matched against paths.

    Each key is a regex on the end of the path. Most are only a layer's name, and those are looked up. The rest are
    tried in order, by the `regex` package, which can stop one that backtracks without end.
    """

    def __init__(self, what: str, keys: Iterable[str]) -> None:
        self._what = what
        self._keys = list(keys)
        self._names: dict[_NameShape, dict[tuple[str, ...] | None, int]] = defaultdict(dict)  # to the keys' numbers
        self._seconds_left = _SECONDS
        regexes = {}
        for number, key in enumerate(self._keys):
            if len(key) > MAX_LENGTH:
                raise AdapterError(f"{what} has a key of {len(key):,} characters, past the limit of {MAX_LENGTH:,}")
            if plain := _NAME.fullmatch(key):
                words = tuple(word.replace("\\", "") for word in _ANY.split(plain["name"]))
                self._names[_NameShape(plain["start"], tuple(map(len, words)))].setdefault(words, number)
            else:
                regexes[number] = key
        if len(regexes) + len(self._names) > MAX_TRIES:
            raise AdapterError(f"{what} has more regexes than the limit of {MAX_TRIES:,}; use the layers' names")
        if sum(map(_expanded_length, regexes.values())) > MAX_LENGTH:
            longest = quoted(max(regexes.values(), key=_expanded_length))
            raise AdapterError(
                f"{what} has a bad regex, {longest}: with their repeats written out, its regexes are past the limit "
                f"of {MAX_LENGTH:,} characters"
            )
        self._regexes = {number: self._compiled(key) for number, key in regexes.items()}

    def first(self, path: str) -> str | None:
        """Return the first key that matches."""
        no_match = len(self._keys)  # past the number of every key
        numbers = (names.get(shape.words_of(path), no_match) for shape, names in self._names.items())
        first_name = min(numbers, default=no_match)
        for number in self._regexes:
            if number > first_name:
                break
            if self._matches(number, path):
                return self._keys[number]
        return None if first_name == no_match else self._keys[first_name]

    def _compiled(self, key: str) -> "regex.Pattern[str]":
        pattern = rf"(.*\.)?({key})$"  # as PEFT has it, to the numbers of the groups
        try:
            re.compile(pattern)  # `regex` takes more than PEFT does
            return regex.compile(pattern, cache_pattern=False)
        except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
            raise AdapterError(f"{self._what} has a bad regex, {quoted(key)}: {error}") from None

    def _matches(self, number: int, path: str) -> bool:
        started = time.thread_time()
        try:
            match = self._regexes[number].match(path, timeout=_SECONDS)
            self._seconds_left += _SECONDS_A_TRY - (time.thread_time() - started)
        except TimeoutError:
            self._seconds_left = 0
        if self._seconds_left <= 0:
            raise AdapterError(
                f"{self._what} has a regex that takes too long to match, {quoted(self._keys[number])}; "
                "use the layers' names"
            )
        return match is not None


def _expanded_length(key: str) -> float:
    """Return a bound on a key's length once `regex` has compiled it, which copies what must be repeated."""
    counts = (re.sub(r"\D", "", count) or "1" for count in _REPEAT.findall(key))
    return len(key) * math.prod(float(count) + 1 for count in counts)
