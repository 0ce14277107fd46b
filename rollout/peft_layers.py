"""The adapters that PEFT's own layers apply, of any kind, read in the same way on an engine and on a trainer."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from lora import marks
from lora.names import joined, unwrapped
from lora.placement import base_tensor
from weightsync.base_tensors import BaseTensor, base_tensors


class Site(NamedTuple):
    component: str
    path: str
    layer: Any


@dataclass(frozen=True)
class PeftAdapter:
    """One that is switched on, with the layers in which it is."""

    name: str
    roots: Mapping[str, nn.Module]
    sites: list[Site]

    def within(self, component: str) -> "PeftAdapter":
        sites = [site for site in self.sites if site.component == component]
        return PeftAdapter(self.name, {component: self.roots[component]}, sites)

    def scalings(self) -> list[float]:
        return [float(layer.scaling[self.name]) for layer in self._scaled_layers()]

    def weight(self) -> float:
        """What `set_adapters` was given. 1 if no single number explains every layer's scaling."""
        found = self.scalings()
        with self._at(1.0):
            plain = self.scalings()
        ratio = found[0] / plain[0] if found and plain[0] else 1.0
        for weight in (float(f"{ratio:.12g}"), ratio):
            with self._at(weight):
                if self.scalings() == found:
                    return weight
        return 1.0

    def unweighted(self) -> contextlib.AbstractContextManager[None]:
        """For its length, the adapter is as it would be without its `weight`."""
        return contextlib.nullcontext() if self.weight() == 1 else self._at(1.0)

    def digest(self) -> str:
        """As `Adapter.from_peft` would give it; for what that cannot read, `tensor_hash`."""
        holding = [site for site in sites_in(self.roots) if factors_in(site.layer, self.name)]
        if holding == self.sites and (digest := marks.digest_of(dict(self.roots), self.name)):
            return digest
        return self.tensor_hash()

    def tensor_hash(self, dtype: torch.dtype | None = None) -> str:
        """Of any kind, wherever it is offloaded to, as it is when cast to `dtype`. Under FSDP2 this gathers."""
        cast = (tensor._replace(dtype=dtype or tensor.dtype) for tensor in self.tensors())
        tensors = sorted((tensor.name, tensor.dtype_name, tensor.digest()) for tensor in cast)
        return xxhash.xxh3_128_hexdigest(repr((tensors, self.scalings())).encode())

    def tensors(self) -> Iterator[BaseTensor]:
        for site in self.sites:
            for role, factor in factors_in(site.layer, self.name).items():
                name = joined(site.component, unwrapped(site.path), role)
                if isinstance(factor, nn.Module):
                    yield from base_tensors({name: factor})
                    continue
                table = getattr(site.layer, role)
                stored = base_tensor(table, self.name, torch.device("cpu")) if factor.is_meta else factor
                yield BaseTensor(name, factor.dtype, False, stored, table)

    def _scaled_layers(self) -> list[Any]:
        layers = (site.layer for site in self.sites if hasattr(site.layer, "set_scale"))
        return [layer for layer in layers if self.name in getattr(layer, "scaling", ())]

    @contextlib.contextmanager
    def _at(self, weight: float) -> Iterator[None]:
        before = [(layer, layer.scaling[self.name]) for layer in self._scaled_layers()]
        try:
            for layer, _ in before:
                layer.set_scale(self.name, weight)
            yield
        finally:
            for layer, scaling in before:
                layer.scaling[self.name] = scaling


def sites_in(roots: Mapping[str, nn.Module]) -> list[Site]:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    if tuners is None:
        return []
    return [
        Site(component, path, module)
        for component, root in roots.items()
        for path, module in root.named_modules()
        if isinstance(module, tuners.BaseTunerLayer)
    ]


def names_in(layer: Any) -> list[str]:
    """Of the adapters that it holds, whether or not they are on."""
    return list(dict.fromkeys(name for table in _tables(layer).values() for name in table))


def factors_in(layer: Any, name: str) -> dict[str, nn.Module | Tensor]:
    return {role: table[name] for role, table in _tables(layer).items() if name in table}


def switched_on(layer: Any) -> list[str]:
    """In PEFT's order. A layer into which any adapter is merged applies none."""
    if layer.disable_adapters or layer.merged:
        return []
    held = names_in(layer)
    return [name for name in layer.active_adapters if name in held]


def active_in(roots: Mapping[str, nn.Module]) -> list[PeftAdapter]:
    """In the order in which they are added."""
    on = [(site, switched_on(site.layer)) for site in sites_in(roots)]
    # A component lists only the adapters that it has, so the longest list says most about their order.
    orders = sorted((site.layer.active_adapters for site, names in on if names), key=len, reverse=True)
    adapters = []
    for name in dict.fromkeys(name for order in orders for name in order):
        if sites := [site for site, names in on if name in names]:
            adapters.append(PeftAdapter(name, {site.component: roots[site.component] for site in sites}, sites))
    return adapters


def _tables(layer: Any) -> dict[str, Any]:
    """Its containers of factors, each by adapter."""
    roles = (*layer.adapter_layer_names, *layer.other_param_names)
    found = {role: layer._modules.get(role) for role in roles if "dropout" not in role}
    return {role: table for role, table in found.items() if hasattr(table, "keys")}
