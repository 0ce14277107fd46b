"""Finding PEFT's layers in a model and reading their state, in the same way on an engine and on a trainer.

Nothing here imports PEFT or involves a collective.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora import fsdp
from lora.names import unwrapped

# LoRA layers


def lora_layers(model: nn.Module, adapter_name: str | None = None) -> Iterator[Any]:
    """Yield the LoRA layers that have this adapter, or all of them."""
    for _, layer in named_lora_layers(model, []):
        if adapter_name is None or adapter_name in lora_names(layer):
            yield layer


def named_lora_layers(module: Any, configs: list[Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each LoRA layer with its path, and append each `peft_config` on the way to `configs`.

    This runs at every push and replay, and `named_modules` would also visit ten containers inside every layer.
    """
    children = module._modules
    if config := module.__dict__.get("peft_config"):
        configs.append(config)
    if "lora_A" in children and "base_layer" in children:
        yield path, module
        children = {"base_layer": children["base_layer"]}
    for name, child in children.items():
        if child is not None and child._modules:
            yield from named_lora_layers(child, configs, f"{path}.{name}" if path else name)


def lora_names(layer: Any) -> Iterable[str]:
    """Return the names of the LoRAs that a layer holds, whether or not they are on."""
    table = layer._modules.get("lora_A")
    return () if table is None else table._modules


def lora_factors(layer: Any, adapter_name: str) -> list[Any]:
    """Return the modules that hold A, B and any DoRA magnitude, inside whatever FSDP1 has wrapped them in."""
    tables = (layer._modules[name]._modules for name in ("lora_A", "lora_B", "lora_magnitude_vector"))
    found = (table[adapter_name] for table in tables if adapter_name in table)
    return [factor._modules.get("_fsdp_wrapped_module", factor) for factor in found]


def selected_loras(model: nn.Module) -> Iterator[tuple[Any, str]]:
    """Yield each LoRA layer with each name that `set_adapter` has selected in it, even while adapters are disabled."""
    for layer in lora_layers(model):
        for name in layer.active_adapters:
            if name in lora_names(layer):
                yield layer, name


def enabled_lora_names(models: Iterable[nn.Module]) -> list[str]:
    """Return the names of the LoRAs that are selected and not disabled. They may be merged."""
    names = (name for model in models for layer, name in selected_loras(model) if not layer.disable_adapters)
    return list(dict.fromkeys(names))


def trains_lora(model: nn.Module) -> bool:
    """Return whether a selected LoRA requires grad."""
    ups = (lora_factors(layer, name)[1] for layer, name in selected_loras(model))
    return any(weight.requires_grad for up in ups for weight in up.parameters())


def has_learned(model: nn.Module) -> bool:
    """Return whether this rank's part of some selected B that requires grad is nonzero, by reading its values."""
    shards = fsdp.shards_of(model)
    for layer, name in selected_loras(model):
        up = lora_factors(layer, name)[1]
        shard = shards.get((up, "weight"))
        values, is_trained = (shard.local, shard.trained) if shard else (up.weight, up.weight.requires_grad)
        if is_trained and values.any():
            return True
    return False


def local_tensor(factor: nn.Module, name: str, shards: fsdp.Shards) -> Tensor:
    """Return this rank's part of a factor's parameter, which is all of it unless FSDP has sharded it."""
    return shards[factor, name].local if (factor, name) in shards else getattr(factor, name).detach()


def fsdp_dtype(model: nn.Module, adapter_name: str) -> torch.dtype | None:
    """Return the dtype to which FSDP casts the adapter's factors, if it does."""
    shards = fsdp.shards_of(model)
    for layer in lora_layers(model, adapter_name) if shards else ():
        shard = shards.get((lora_factors(layer, adapter_name)[0], "weight"))
        if shard and shard.dtype != shard.local.dtype:
            return shard.dtype
    return None


# Adapters of any kind


class Site(NamedTuple):
    """One of PEFT's layers, and where it is."""

    component: str
    path: str
    layer: Any


@dataclass(frozen=True)
class ActiveAdapter:
    """An adapter that is switched on, with the layers that apply it."""

    name: str
    roots: Mapping[str, nn.Module]
    sites: list[Site]

    def within(self, component: str) -> "ActiveAdapter":
        """Return the part of the adapter that is in one component."""
        sites = [site for site in self.sites if site.component == component]
        return ActiveAdapter(self.name, {component: self.roots[component]}, sites)

    def scalings(self) -> list[float]:
        """Return the factor on the adapter's output in each layer that has one."""
        return [float(layer.scaling[self.name]) for layer in self._scaled_layers()]

    def weight(self) -> float:
        """Return the weight that `set_adapters` was given, or 1 if no single number explains every layer's scaling."""
        current = self.scalings()
        with self._at_weight(1.0):
            at_weight_one = self.scalings()
        ratio = current[0] / at_weight_one[0] if current and at_weight_one[0] else 1.0
        for weight in (float(f"{ratio:.12g}"), ratio):
            with self._at_weight(weight):
                if self.scalings() == current:
                    return weight
        return 1.0

    def unweighted(self) -> contextlib.AbstractContextManager[None]:
        """Take the adapter's `weight` off for the length of a block."""
        return contextlib.nullcontext() if self.weight() == 1 else self._at_weight(1.0)

    def _scaled_layers(self) -> list[Any]:
        layers = (site.layer for site in self.sites if hasattr(site.layer, "set_scale"))
        return [layer for layer in layers if self.name in getattr(layer, "scaling", ())]

    @contextlib.contextmanager
    def _at_weight(self, weight: float) -> Iterator[None]:
        before = [(layer, layer.scaling[self.name]) for layer in self._scaled_layers()]
        try:
            for layer, _ in before:
                layer.set_scale(self.name, weight)
            yield
        finally:
            for layer, scaling in before:
                layer.scaling[self.name] = scaling


def sites_in(roots: Mapping[str, nn.Module]) -> list[Site]:
    """Return all of PEFT's layers in these components."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    if tuners is None:
        return []
    return [
        Site(component, path, module)
        for component, root in roots.items()
        for path, module in root.named_modules()
        if isinstance(module, tuners.BaseTunerLayer)
    ]


def active_adapters(roots: Mapping[str, nn.Module]) -> list[ActiveAdapter]:
    """Return the adapters that these components apply, in the order in which their outputs are added."""
    applied = [(site, _applied_names(site.layer)) for site in sites_in(roots)]
    # A component lists only the adapters that it has, so the longest list says most about their order.
    orders = sorted((site.layer.active_adapters for site, names in applied if names), key=len, reverse=True)
    adapters = []
    for name in dict.fromkeys(name for order in orders for name in order):
        sites = [site for site, names in applied if name in names]
        if sites:
            adapters.append(ActiveAdapter(name, {site.component: roots[site.component] for site in sites}, sites))
    return adapters


def adapter_names(layer: Any) -> list[str]:
    """Return the names of the adapters that a layer holds, whether or not they are on."""
    return list(dict.fromkeys(name for table in _tables(layer).values() for name in table))


def adapter_factors(layer: Any, name: str) -> dict[str, nn.Module | Tensor]:
    """Return an adapter's modules and tensors in one layer, by PEFT's attribute for each."""
    return {role: table[name] for role, table in _tables(layer).items() if name in table}


def settings_of(layer: Any) -> list[object]:
    """Return all that PEFT's and diffusers' methods change in a layer, short of writing over values."""
    settings = [layer, layer.merged, _applied_names(layer), dict(getattr(layer, "scaling", {}))]
    for name in adapter_names(layer):
        factors = adapter_factors(layer, name).values()
        settings += [name, *(factor for factor in factors if isinstance(factor, nn.Module))]
    return settings


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules that hold adapters' own tensors."""
    modules: set[nn.Module] = set()
    for _, _, layer in sites_in({"": model}):
        modules |= set(layer.modules()) - set(layer.get_base_layer().modules())
    return modules


def merged_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules whose weights have an adapter added in."""
    merged = (site.layer for site in sites_in({"": model}) if site.layer.merged)
    return {module for layer in merged for module in layer.get_base_layer().modules()}


def _applied_names(layer: Any) -> list[str]:
    """Return the adapters that a layer applies, in PEFT's order. One into which any adapter is merged applies none."""
    if layer.disable_adapters or layer.merged:
        return []
    held = adapter_names(layer)
    return [name for name in layer.active_adapters if name in held]


def _tables(layer: Any) -> dict[str, Any]:
    """Return a layer's containers of factors, each of which is keyed by adapter."""
    roles = (*layer.adapter_layer_names, *layer.other_param_names)
    found = {role: layer._modules.get(role) for role in roles if "dropout" not in role}
    return {role: table for role, table in found.items() if hasattr(table, "keys")}


# `modules_to_save`: for each adapter, a copy of a whole module that is trained in its place

_packed: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def active_copies(model: nn.Module) -> list[nn.Module]:
    """Return the copies that a forward pass uses."""
    copies = []
    for module in model.modules():
        if name := _active_copy_name(module):
            copies.append(_copies_in(module)[name])
    return copies


def idle_versions(module: nn.Module) -> list[str]:
    """Return the paths in a `modules_to_save` wrapper that a call does not use. Any other module has none."""
    if not _is_wrapper(module):
        return []
    active = _active_copy_name(module)
    idle = [f"modules_to_save.{name}" for name in _copies_in(module) if name != active]
    return idle if active is None else [*idle, "original_module"]


def note_packed(copies: Iterable[nn.Module]) -> None:
    """Record that these copies travel as weights, so that a snapshot of their adapter may leave them out."""
    _packed.update(copies)


def unpacked_copies(model: nn.Module, adapter_name: str) -> list[str]:
    """Return the paths of the adapter's copies that hold tensors and have not been packed as weights."""
    paths = []
    for path, module in model.named_modules():
        copy = _copies_in(module).get(adapter_name)
        if copy is not None and copy not in _packed and [*copy.parameters(), *copy.buffers()]:
            paths.append(unwrapped(path))
    return paths


def _is_wrapper(module: nn.Module) -> bool:
    return "modules_to_save" in module._modules and "original_module" in module._modules


def _copies_in(module: Any) -> dict[str, nn.Module]:
    return module.modules_to_save._modules if _is_wrapper(module) else {}


def _active_copy_name(module: Any) -> str | None:
    copies = _copies_in(module)
    names = module.active_adapters if copies and not module.disable_adapters else []
    return names[0] if names and names[0] in copies else None
