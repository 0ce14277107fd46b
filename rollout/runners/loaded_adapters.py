"""The PEFT adapters that a pipeline came with. PEFT's layers go on applying them, under any that are pushed."""

from collections.abc import Callable, Collection
from typing import Any

import xxhash
from torch import nn

from lora import AdapterError, marks
from lora.errors import briefly
from lora.names import components_of
from rollout import peft_layers
from rollout.policy import Loaded
from rollout.scales import Scales
from weightsync.base_record import Sketch


class LoadedAdapters:
    def __init__(self, pipeline: Any, has_its_base: Callable[[], bool]) -> None:
        self._has_its_base = has_its_base
        self._components = components_of(pipeline)
        self._wrapped = {site.component for site in peft_layers.sites_in(self._components)}
        self.read()

    def read(self) -> None:
        """Hash and describe them as they are now."""
        sites = peft_layers.sites_in(self._roots())
        for site in sites:  # `set_adapters` thaws them, and kernels are picked by that
            site.layer.requires_grad_(False)
        self.active = tuple(map(_described, peft_layers.active_in(self._roots())))
        self.names = list(dict.fromkeys(name for site in sites for name in peft_layers.names_in(site.layer)))
        self._settings = _settings(sites)
        self._layers = {site.layer for site in sites}
        self._merged = _merged(sites)

    def refresh(self) -> bool:
        """Follow what has been done to the pipeline since, such as `set_adapters`. True if anything has."""
        sites = peft_layers.sites_in(self._roots())
        if _settings(sites) == self._settings:
            return False
        # An adapter that is fused and then unloaded leaves no trace but in the weights.
        unloaded = not self._layers <= {site.layer for site in sites}
        if not self._has_its_base() if unloaded else _merged(sites) != self._merged:
            raise AdapterError(
                "a PEFT adapter has been fused or unfused since the engine was made, which changes the base weights; "
                "make a new engine"
            )
        self.read()
        return True

    @briefly()
    def check_restated(self, asked: Scales) -> None:
        """A request may name them, but only as they are."""
        have = {one.name: one.scale for one in self.active if one.scale}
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
        """An update that is a snapshot of this very pipeline would be applied by PEFT's layers and by ours."""
        for name, root in self._roots().items():
            mark = marks.find(root, digest)
            if mark and any(adapter.name == mark.adapter_name for adapter in peft_layers.active_in({name: root})):
                raise AdapterError(
                    f"this adapter was taken from the engine's own pipeline, whose {name} applies it already as "
                    f"{mark.adapter_name!r}, so it would count twice. An engine also freezes the pipeline that it is "
                    "given. Give it a copy of its own, such as the model's id or folder, and not the trainer's"
                )

    def outside(self, denoisers: Collection[str]) -> list[str]:
        """A line for each part of one that is on another component."""
        return [
            f"the loaded adapter {digest} at scale {one.scale} in {component}"
            for one in self.active
            for component, digest in one.parts
            if component not in denoisers
        ]

    def identity(self) -> dict[str, str]:
        return {"its PEFT adapters": xxhash.xxh3_128_hexdigest(repr(self.active).encode())} if self.active else {}

    def sketches(self, denoisers: Collection[str]) -> dict[str, Sketch]:
        """For a checkpoint, to which they are part of the base. Their places count, and their names do not."""
        found = {}
        roots = {name: root for name, root in self._roots().items() if name in denoisers}
        for place, adapter in enumerate(peft_layers.active_in(roots), 1):
            scalings = xxhash.xxh3_64_hexdigest(repr(adapter.scalings()).encode())
            found[f"loaded adapter {place}'s scale"] = Sketch("float64", [], scalings, [])
            for tensor in adapter.tensors():
                if digest := tensor.digest():
                    found[f"loaded adapter {place}'s {tensor.name}"] = Sketch.of(tensor.stored, digest)
        return found

    def _roots(self) -> dict[str, nn.Module]:
        """Only those that PEFT has touched, so that other pipelines cost nothing."""
        components = self._components.items()
        return {name: root for name, root in components if name in self._wrapped or hasattr(root, "peft_config")}


def _described(adapter: peft_layers.PeftAdapter) -> Loaded:
    weight = adapter.weight()
    with adapter.unweighted():
        parts = tuple((component, adapter.within(component).tensor_hash()) for component in adapter.roots)
        return Loaded(adapter.name, adapter.digest(), weight, parts)


def _settings(sites: list[peft_layers.Site]) -> list[object]:
    """All that PEFT's and diffusers' methods change, short of writing over values."""
    found: list[object] = []
    for _, _, layer in sites:
        found += [layer, layer.merged, peft_layers.switched_on(layer), dict(getattr(layer, "scaling", {}))]
        for name in peft_layers.names_in(layer):
            factors = peft_layers.factors_in(layer, name).values()
            found += [name, *(factor for factor in factors if isinstance(factor, nn.Module))]
    return found


def _merged(sites: list[peft_layers.Site]) -> set[tuple[str, str]]:
    return {(site.component, name) for site in sites for name in site.layer.merged_adapters}
