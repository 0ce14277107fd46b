"""The PEFT adapters that a pipeline came with. PEFT's layers go on applying them, under any that are pushed."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import xxhash
from torch import nn

from lora import AdapterError
from lora.names import components_of, joined, unwrapped
from lora.peft import layers, marks
from lora.placement import base_tensor
from rollout.result.policy import Loaded, Scales
from weightsync.base import BaseTensor, Sketch, base_tensors


class LoadedAdapters:
    """The names, scales and hashes of the PEFT adapters in a pipeline."""

    def __init__(self, pipeline: Any, has_its_base: Callable[[], bool]) -> None:
        self._has_its_base = has_its_base
        self._components = components_of(pipeline)
        self._wrapped = {site.component for site in layers.sites_in(self._components)}
        self.read()

    def read(self) -> None:
        """Hash and describe the adapters as they are now."""
        sites = layers.sites_in(self._roots())
        for site in sites:  # `set_adapters` thaws them, and kernels are picked by that
            site.layer.requires_grad_(False)
        self.active = tuple(map(_described, layers.active_adapters(self._roots())))
        self.names = list(dict.fromkeys(name for site in sites for name in layers.adapter_names(site.layer)))
        self._settings = _settings(sites)
        self._layers = {site.layer for site in sites}
        self._merged = _merged(sites)

    def refresh(self) -> bool:
        """Follow what has been done to the pipeline since, such as `set_adapters`. True if anything has."""
        sites = layers.sites_in(self._roots())
        if _settings(sites) == self._settings:
            return False
        # An adapter that is fused and then unloaded leaves no trace but in the weights.
        unloaded = not self._layers <= {site.layer for site in sites}
        base_changed = not self._has_its_base() if unloaded else _merged(sites) != self._merged
        if base_changed:
            raise AdapterError(
                "a PEFT adapter has been fused or unfused since the engine was made, which changes the base weights; "
                "make a new engine"
            )
        self.read()
        return True

    def check_restated(self, asked: Scales) -> None:
        """Refuse a request that names a loaded adapter with another scale or order than it has."""
        have = {adapter.name: adapter.scale for adapter in self.active if adapter.scale}
        for name, scale in asked.items():
            if scale != have.get(name, 0):
                raise AdapterError(
                    f"{name!r} is loaded into the pipeline at scale {have.get(name, 0)}, and a request cannot make "
                    f"that {scale} (lora_scale multiplies it too). Call set_adapters on the pipeline; or to choose for "
                    "each request, push the adapter with update_lora instead of loading it"
                )
        order = [name for name in have if name in asked]
        if order != [name for name in asked if name in have]:
            raise AdapterError(
                f"the pipeline adds its loaded adapters in the order {order}; name them so, or call set_adapters on it"
            )

    def refuse_own(self, digest: str) -> None:
        """Refuse a snapshot of this very pipeline, which would be applied both by PEFT's layers and by ours."""
        for name, root in self._roots().items():
            mark = marks.find(root, digest)
            if mark and any(adapter.name == mark.adapter_name for adapter in layers.active_adapters({name: root})):
                raise AdapterError(
                    f"this adapter was taken from the engine's own pipeline, whose {name} applies it already as "
                    f"{mark.adapter_name!r}, so it would count twice. An engine also freezes the pipeline that it is "
                    "given. Give it a copy of its own, such as the model's id or folder, and not the trainer's"
                )

    def outside(self, denoisers: Collection[str]) -> list[str]:
        """Describe each part of a loaded adapter that is on a component other than these."""
        return [
            f"the loaded adapter {digest} at scale {adapter.scale} in {component}"
            for adapter in self.active
            for component, digest in adapter.parts
            if component not in denoisers
        ]

    def identity(self) -> dict[str, str]:
        return {"its PEFT adapters": xxhash.xxh3_128_hexdigest(repr(self.active).encode())} if self.active else {}

    def sketches(self, denoisers: Collection[str]) -> dict[str, Sketch]:
        """Sketch the loaded adapters for a checkpoint, as part of its base. They go by place, and not by name."""
        sketches = {}
        roots = {name: root for name, root in self._roots().items() if name in denoisers}
        for place, adapter in enumerate(layers.active_adapters(roots), 1):
            scalings = xxhash.xxh3_64_hexdigest(repr(adapter.scalings()).encode())
            sketches[f"loaded adapter {place}'s scale"] = Sketch("float64", [], scalings, [])
            for tensor in _tensors(adapter):
                if digest := tensor.digest():
                    sketches[f"loaded adapter {place}'s {tensor.name}"] = Sketch.of(tensor.stored, digest)
        return sketches

    def _roots(self) -> dict[str, nn.Module]:
        """Return the components that PEFT has touched, so that other pipelines cost nothing."""
        components = self._components.items()
        return {name: root for name, root in components if name in self._wrapped or hasattr(root, "peft_config")}


def tensor_hash(adapter: layers.ActiveAdapter, dtype: torch.dtype | None = None) -> str:
    """Hash an adapter of any kind, as it is when cast to `dtype`. Under FSDP2 this gathers."""
    cast = (tensor._replace(dtype=dtype or tensor.dtype) for tensor in _tensors(adapter))
    tensors = sorted((tensor.name, tensor.dtype_name, tensor.digest()) for tensor in cast)
    return xxhash.xxh3_128_hexdigest(repr((tensors, adapter.scalings())).encode())


def _tensors(adapter: layers.ActiveAdapter) -> Iterator[BaseTensor]:
    """Yield the adapter's tensors, wherever they are offloaded to."""
    for site in adapter.sites:
        for role, factor in layers.adapter_factors(site.layer, adapter.name).items():
            name = joined(site.component, unwrapped(site.path), role)
            if isinstance(factor, nn.Module):
                yield from base_tensors({name: factor})
                continue
            table = getattr(site.layer, role)
            stored = base_tensor(table, adapter.name, torch.device("cpu")) if factor.is_meta else factor
            yield BaseTensor(name, factor.dtype, False, stored, table)


def _described(adapter: layers.ActiveAdapter) -> Loaded:
    weight = adapter.weight()
    with adapter.unweighted():
        parts = tuple((component, tensor_hash(adapter.within(component))) for component in adapter.roots)
        return Loaded(adapter.name, _digest(adapter), weight, parts)


def _digest(adapter: layers.ActiveAdapter) -> str:
    """Return the digest that `Adapter.from_peft` would give, or `tensor_hash` for an adapter that it cannot read."""
    holding = [site for site in layers.sites_in(adapter.roots) if layers.adapter_factors(site.layer, adapter.name)]
    if holding != adapter.sites:  # a snapshot would also have the layers in which it is off
        return tensor_hash(adapter)
    return marks.digest_of(marks.try_snapshot(dict(adapter.roots), adapter.name)) or tensor_hash(adapter)


def _settings(sites: list[layers.Site]) -> list[list[object]]:
    return [layers.settings_of(site.layer) for site in sites]


def _merged(sites: list[layers.Site]) -> set[tuple[str, str]]:
    return {(site.component, name) for site in sites for name in site.layer.merged_adapters}
