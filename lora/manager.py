"""Which adapters a model holds, and which one it computes with."""

import math
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lora import fusion
from lora.adapter import Adapter
from lora.binding.plan import Plan, Planner
from lora.errors import AdapterError
from lora.layout import Layout
from lora.names import components_of, joined
from lora.packing import Packing
from lora.placement import concrete, execution_device
from lora.resident import HOST, Resident, SiteKey, site_key
from lora.sites import Controls, LayerSite, Site


class Manager:
    """Named adapters on a module, or on a pipeline of them, with their buffers on the execution device.

    `fused=True` trades PEFT's exact arithmetic for fewer kernels. `packing` describes fused layers that the model does
    not declare itself. `target_modules`, a list of name endings or a regex, limits the layers that adapters may touch.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: torch.device | str | None = None,
        max_cached_adapters: int = 4,
        fused: bool = False,
        packing: Sequence[Packing] = (),
        target_modules: str | Sequence[str] | None = None,
    ) -> None:
        if max_cached_adapters < 1:
            raise ValueError(f"max_cached_adapters must be at least 1, not {max_cached_adapters}")
        self._model = model
        self._capacity = max_cached_adapters
        self._packing = tuple(packing)
        self._target_modules = target_modules
        self._device = None if device is None else concrete(device)
        self._devices: dict[str, torch.device] = {}
        self._find_devices()
        self._residents: OrderedDict[str, Resident] = OrderedDict()  # least recently used first
        self._pinned: set[str] = set()
        self._active: str | None = None
        self._sites: dict[SiteKey, Site] = {}
        self._wiring: dict[str, list[tuple[Site, Any]]] = {}
        self._trainable: list[tuple[nn.Module, str]] = []
        self._controls = Controls(fused, self._follow)
        self._listener = fusion.Listener(self._rebind)

    @property
    def active(self) -> str | None:
        return self._active

    def names(self) -> list[str]:
        """The resident adapters, least recently used first."""
        return list(self._residents)

    def plan(self, adapter: Adapter) -> dict[str, list[str]]:
        """The modules that each of the adapter's layers would bind to. Raises as `add` would, and changes nothing."""
        plan = self._plan(adapter)
        found: dict[str, list[str]] = {}
        for step in plan.steps:
            found.setdefault(plan.layout.layers[step.layer].path, []).append(joined(step.component, step.path))
        return found

    def add(self, name: str, adapter: Adapter, *, on_host: bool = False) -> None:
        """Copy an adapter in, replacing any of that name. On any error, nothing has changed.

        With `on_host` it waits there, inactive, until `restore` or its activation.
        """
        plan = self._plan(adapter)
        old = self._residents.get(name)
        evicted = None if old else self._next_to_evict()
        if old and old.plan is plan and old.can_overwrite() and not on_host:
            old.overwrite(adapter._buffer, adapter.digest)
            self._residents.move_to_end(name)
            return
        resident = Resident(plan, adapter.digest)
        self._find_devices()
        resident.fill(adapter._buffer, None if on_host else self._devices)
        if on_host and name == self._active:
            self.deactivate()
        if evicted is not None:
            del self._residents[evicted]
        self._residents[name] = resident
        self._residents.move_to_end(name)
        self._rewire()

    def remove(self, name: str) -> None:
        self._resident(name)
        if name == self._active:
            self.deactivate()
        del self._residents[name]
        self._pinned.discard(name)
        self._rewire()

    def pin(self, name: str) -> None:
        """Never evict this adapter."""
        self._resident(name)
        self._pinned.add(name)

    def unpin(self, name: str) -> None:
        self._resident(name)
        self._pinned.discard(name)

    def activate(self, name: str, scale: float = 1.0) -> None:
        resident = self._resident(name)
        if not math.isfinite(scale):
            raise AdapterError(f"the scale must be finite, not {scale}")
        if scale == 0:
            self.deactivate()
            return
        self._residents.move_to_end(name)
        if resident.parked:
            resident.place(self._devices)
            self._rewire()
        resident.set_scale(scale)
        self._controls.scale = scale
        if name != self._active:
            self._switch(name)

    def deactivate(self) -> None:
        if self._active is not None:
            self._switch(None)

    def release(self) -> None:
        """Deactivate, and move every adapter's buffers to the host."""
        self.deactivate()
        for resident in self._residents.values():
            resident.park()
        self._rewire()

    def restore(self) -> None:
        """Bring back every adapter that waits on the host."""
        for resident in self._residents.values():
            if resident.parked:
                resident.place(self._devices)
                self._rewire()

    def memory(self) -> dict[str, int]:
        """Adapter bytes on the execution "device", and waiting on the "host"."""
        residents = self._residents.values()
        return {place: sum(r.nbytes(parked=place == "host") for r in residents) for place in ("device", "host")}

    def detach(self) -> Any:
        """Drop every adapter, and return the model as it was given."""
        self.deactivate()
        self._residents.clear()
        self._pinned.clear()
        self._rewire()
        return self._model

    def _resident(self, name: str) -> Resident:
        if name not in self._residents:
            raise AdapterError(f"there is no adapter named {name!r}; the model has {self.names()}")
        return self._residents[name]

    def _plan(self, adapter: Adapter) -> Plan:
        if not isinstance(adapter, Adapter):
            raise TypeError(f"expected a lora.Adapter, got {type(adapter).__name__}; see Adapter.from_peft and .load")
        for resident in list(self._residents.values()):  # a copy, for `plan_for` on another thread
            if resident.plan.layout.encoded == adapter._layout.encoded:
                return resident.plan
        return self._fresh_plan(adapter._layout)

    def _fresh_plan(self, layout: Layout) -> Plan:
        return Planner(components_of(self._model), self._packing, self._target_modules).plan(layout)

    def _next_to_evict(self) -> str | None:
        if len(self._residents) < self._capacity:
            return None
        for name in self._residents:
            if name != self._active and name not in self._pinned:
                return name
        raise AdapterError(
            f"the cache is full, and all of {self.names()} are pinned or active; "
            f"remove one, or raise max_cached_adapters from {self._capacity}"
        )

    def _find_devices(self) -> None:
        """Weights on the host say nothing: the model may be asleep, so the last known device stands."""
        found = {name: self._device or execution_device(root) for name, root in components_of(self._model).items()}
        self._devices = {name: device or self._devices.get(name, HOST) for name, device in found.items()}

    def _switch(self, name: str | None) -> None:
        for site, _ in self._wiring.get(self._active, ()) if self._active is not None else ():
            site.terms = ()
        for site, terms in self._wiring[name] if name is not None else ():
            site.terms = terms
        if (name is None) != (self._active is None):
            self._freeze(name is not None)
        self._active = name

    def _freeze(self, frozen: bool) -> None:
        """PEFT freezes the base, and `linear` picks its kernel by that. Idle, the model is as it was given."""
        for module, name in self._trainable:
            if (parameter := module._parameters.get(name)) is not None:
                parameter.requires_grad = not frozen

    def _rewire(self) -> None:
        """Give every module that a resident adapter reaches a site, and no other."""
        active = self._active
        self.deactivate()
        steps = {site_key(step): step for resident in self._residents.values() for step in resident.plan.steps}
        for key in self._sites.keys() - steps.keys():
            self._sites.pop(key).detach()
        noticed = True
        for key, step in steps.items():
            if key not in self._sites:
                common = step.module, step.component, self._controls
                self._sites[key] = LayerSite(*common, step.kind) if step.kind else step.site(*common)
                noticed &= self._sites[key].attach()
        if not noticed and "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        self._wiring = {
            name: [(self._sites[key], terms) for key, terms in resident.terms.items()]
            for name, resident in self._residents.items()
        }
        roots = components_of(self._model)
        self._trainable = [
            (module, name)
            for component in {step.component for step in steps.values()}
            for module in roots[component].modules()
            for name, parameter in module._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        if active is not None:
            self._residents[active].set_scale(self._controls.scale)
            self._switch(active)

    @torch.compiler.disable
    def _follow(self, site: Site, device: torch.device) -> None:
        """A layer ran on another device than its buffers: the model has moved, or has been given an offload hook."""
        if self._device is not None:
            raise RuntimeError(f"the model ran on {device}, but this Manager was made with device={self._device}")
        self._devices[site.component] = device
        self._replace_terms()

    def _rebind(self, parent: nn.Module) -> None:
        if any((child, kind) in self._sites for child in parent.children() for kind in (False, True)):
            for resident in self._residents.values():
                resident.plan = self._fresh_plan(resident.plan.layout)
            self._replace_terms()

    def _replace_terms(self) -> None:
        for resident in self._residents.values():
            if not resident.parked:
                resident.place(self._devices)
        self._rewire()


def plan_for(manager: Manager, adapter: Adapter) -> Plan:
    """Where `manager.add` would bind the adapter. It changes nothing, and may run beside a forward pass."""
    return manager._plan(adapter)
