"""Everything that is said of an adapter's scale beside its tensors, and which of it holds for a layer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lora.errors import AdapterError, quoted
from lora.formats.config import PEFT_DEFAULT, Config
from lora.names import COMPONENTS, DENOISERS

ALPHA_NAMES = ("lora_alpha", "alpha", "network_alpha")
USUAL_ALPHA = "the usual alpha"  # a field for the layers that have no `.alpha` tensor, which the others may differ from
_MUST_AGREE = ("r", "lora_alpha", USUAL_ALPHA, "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias")
_EMPTY: tuple[Any, ...] = (None, {}, [])


class Statement(NamedTuple):
    """A config, in which diffusers puts a component before each field, as in "transformer.lora_alpha"."""

    where: str
    fields: Mapping[str, Any]
    stored: bool = False  # PEFT or diffusers would read it from there, and fill in their own default alpha


class Configs:
    """Each component's config, made of all the statements. They may complete each other, but not disagree."""

    def __init__(self, statements: Sequence[Statement], component: str | None, adapter_name: str | None) -> None:
        unkeyed = [one for statement in statements for one in _unkeyed(statement, adapter_name)]
        self._statements = [(statement, _by_owner(statement.fields)) for statement in unkeyed]
        self.component = component
        self.owners = {owner for _, by_owner in self._statements for owner in by_owner}
        every = [fields for _, by_owner in self._statements for fields in by_owner.values()]
        self.is_whole = any("r" in fields and "target_modules" in fields for fields in every)  # as PEFT writes one
        self._made = {owner: self._make(owner) for owner in self.owners}

    def of(self, component: str) -> Config:
        if component not in self._made:
            self._made[component] = self._make(component)
        return self._made[component]

    def _make(self, component: str) -> Config:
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
        return Config(merged, merged.get(USUAL_ALPHA, PEFT_DEFAULT if stored and merged.get("r") else None))

    def _fields_for(self, component: str, by_owner: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
        """Writers differ in what they call the main denoiser, and may name it in the config but not in the keys."""
        names = [component or self.component or "", ""]
        if component in ("", *DENOISERS):
            names += DENOISERS
        if not component and len(by_owner) == 1:
            names += [owner for owner in by_owner if owner in COMPONENTS and not owner.startswith("text_encoder")]
        return next((by_owner[name] for name in names if name in by_owner), {})


def _unkeyed(statement: Statement, adapter_name: str | None) -> list[Statement]:
    """Some writers keep whole configs under a component's name, an adapter's, or the one and then the other."""
    fields: dict[str, Any] = {}
    for key, value in statement.fields.items():
        if key in COMPONENTS and isinstance(value, Mapping):
            fields |= {f"{key}.{field}": one for field, one in value.items()}
        else:
            fields[str(key)] = value
    by_adapter: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in fields.items():
        config = value.to_dict() if hasattr(value, "peft_type") else value
        if isinstance(config, Mapping) and config.keys() & {"r", "lora_alpha"} and not key.endswith("_pattern"):
            owner, dot, name = key.rpartition(".")
            by_adapter[name] |= {f"{owner}{dot}{field}": one for field, one in config.items()}
    names = [adapter_name] if adapter_name in by_adapter else sorted(by_adapter)
    if len(names) > 1:
        raise AdapterError(f"{statement.where} holds several configs, {quoted(names)}; say which with adapter_name=")
    return [statement._replace(fields=one) for one in (fields, *(by_adapter[name] for name in names))]


def _by_owner(fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    by_owner: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in fields.items():
        owner, dot, field = str(key).partition(".")
        by_owner[owner if dot else ""][field if dot else owner] = value
    return by_owner
