"""Which adapters a model holds, and which one it computes with."""

import math
import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from lora import fusion
from lora.adapter import Adapter, buffer_in, layout_in
from lora.binding.bindings import Binding
from lora.binding.plan import Plan, Planner
from lora.errors import AdapterError, quoted
from lora.hooks import ForwardContext, LayerHook, LoraHook
from lora.layout import Layout
from lora.loaded import HOST, HookKey, LoadedAdapter, hook_key
from lora.names import components_of, joined
from lora.packing import Packing
from lora.placement import concrete, execution_device
from lora.weights import LoraWeights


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
            raise ValueError(f"max_cached_adapters must be at least 1, not {quoted(max_cached_adapters)}")
        self._model = model
        self._capacity = max_cached_adapters
        self._packing = tuple(packing)
        self._target_modules = target_modules
        self._given_device = None if device is None else concrete(device)
        self._devices: dict[str, torch.device] = {}
        self._find_devices()
        self._adapters: OrderedDict[str, LoadedAdapter] = OrderedDict()  # least recently used first
        self._pinned: set[str] = set()
        self._active: str | None = None
        self._hooks: dict[HookKey, LoraHook] = {}
        self._wiring: dict[str, list[tuple[LoraHook, tuple[LoraWeights, ...]]]] = {}
        self._trainable: list[tuple[nn.Module, str]] = []
        self._context = ForwardContext(fused, self._follow)
        self._listener = fusion.Listener(self._rebind)

    @property
    def active(self) -> str | None:
        """The name of the adapter that the model computes with, or None for the base model."""
        return self._active

    def names(self) -> list[str]:
        """The loaded adapters, least recently used first."""
        return list(self._adapters)

    def plan(self, adapter: Adapter) -> dict[str, list[str]]:
        """The modules that each of the adapter's layers would bind to. Raises as `add` would, and changes nothing.

        An expert that another rank holds has none.
        """
        plan = self._plan(adapter)
        found: dict[str, list[str]] = {layer.path: [] for layer in plan.layout.layers}
        for binding in plan.bindings:
            layer = plan.layout.layers[binding.layer]
            found[layer.path].append(joined(binding.component, binding.path))
        return found

    def add(self, name: str, adapter: Adapter, *, on_host: bool = False) -> None:
        """Copy an adapter in, replacing any of that name. On any error nothing has changed, with one exception: if the
        device fails as the new values are written over the old, the name is dropped rather than left half written.

        If the cache is full, the least recently used adapter that is neither pinned nor active makes room.
        With `on_host` the new one waits there, inactive, until `restore` or its activation.
        """
        plan = self._plan(adapter)
        old = self._adapters.get(name)
        evicted = None if old else self._next_to_evict()
        if old and old.plan is plan and old.can_overwrite() and not on_host:
            self._overwrite(name, adapter)
            return
        loaded = LoadedAdapter(plan)
        self._find_devices()
        loaded.fill(buffer_in(adapter), None if on_host else self._devices)
        if on_host and name == self._active:
            self.deactivate()
        if evicted is not None:
            del self._adapters[evicted]
        self._adapters[name] = loaded
        self._adapters.move_to_end(name)
        self._rewire()

    def remove(self, name: str) -> None:
        """Drop an adapter, even a pinned or active one. An unknown name is an `AdapterError`."""
        self._get(name)
        if name == self._active:
            self.deactivate()
        del self._adapters[name]
        self._pinned.discard(name)
        self._rewire()

    def pin(self, name: str) -> None:
        """Never evict this adapter. An unknown name is an `AdapterError`."""
        self._get(name)
        self._pinned.add(name)

    def unpin(self, name: str) -> None:
        """Let this adapter be evicted again. An unknown name is an `AdapterError`."""
        self._get(name)
        self._pinned.discard(name)

    def activate(self, name: str, scale: float = 1.0) -> None:
        """Compute with this adapter alone, its effect multiplied by `scale`; 0 deactivates.

        It comes back from the host if it waits there. While it is active, the base weights of the components that
        hold adapters do not require grad. An unknown name or a non-finite scale is an `AdapterError`.
        """
        loaded = self._get(name)
        if not math.isfinite(scale):
            raise AdapterError(f"the scale must be finite, not {scale}")
        if scale == 0:
            self.deactivate()
            return
        self._adapters.move_to_end(name)
        before = self._active, self._context.scale
        try:
            if loaded.offloaded:
                loaded.place(self._devices)
                self._rewire()
            loaded.set_scale(scale)
            self._context.scale = scale
            if name != self._active:
                self._switch(name)
        except BaseException:
            self._start_over(*before)
            raise

    def deactivate(self) -> None:
        """Compute as the base model, with `requires_grad` as it was. The adapters stay where they are."""
        if (active := self._active) is not None:
            try:
                self._switch(None)
            except BaseException:
                self._start_over(active, self._context.scale)
                raise

    def release(self) -> None:
        """Deactivate, and move every adapter's buffers to the host."""
        self.deactivate()
        try:
            for loaded in self._adapters.values():
                loaded.offload()
        finally:
            self._rewire()

    def restore(self) -> None:
        """Bring back every adapter that waits on the host."""
        for loaded in self._adapters.values():
            if loaded.offloaded:
                loaded.place(self._devices)
                self._rewire()

    def memory(self) -> dict[str, int]:
        """Adapter bytes on the execution "device", and waiting on the "host"."""
        memory = {"device": 0, "host": 0}
        for loaded in self._adapters.values():
            memory["host" if loaded.offloaded else "device"] += loaded.nbytes
        return memory

    def detach(self) -> Any:
        """Drop every adapter, and return the model as it was given."""
        self.deactivate()
        self._adapters.clear()
        self._pinned.clear()
        self._rewire()
        return self._model

    def _get(self, name: str) -> LoadedAdapter:
        if name not in self._adapters:
            raise AdapterError(f"there is no adapter named {name!r}; the model has {self.names()}")
        return self._adapters[name]

    def _overwrite(self, name: str, adapter: Adapter) -> None:
        loaded = self._adapters[name]
        try:
            loaded.overwrite(buffer_in(adapter))
        except Exception:
            self.remove(name)
            raise
        except BaseException:  # Ctrl-C may have come between two devices' copies
            loaded.overwrite(buffer_in(adapter))
            raise
        self._adapters.move_to_end(name)

    def _start_over(self, active: str | None, scale: float) -> None:
        """After a switch that was cut short, when any hook may have either adapter's weights."""
        for hook in self._hooks.values():
            hook.loras = ()
        self._active, self._context.scale = active, scale
        self._freeze(False)
        self._rewire()

    def _plan(self, adapter: Adapter) -> Plan:
        if not isinstance(adapter, Adapter):
            raise TypeError(f"expected a lora.Adapter, got {type(adapter).__name__}; see Adapter.from_peft and .load")
        layout = layout_in(adapter)
        for loaded in list(self._adapters.values()):  # a copy, for `plan_for` on another thread
            if loaded.plan.layout.encoded == layout.encoded:
                return loaded.plan
        return self._fresh_plan(layout)

    def _fresh_plan(self, layout: Layout) -> Plan:
        return Planner(components_of(self._model), self._packing, self._target_modules).plan(layout)

    def _next_to_evict(self) -> str | None:
        if len(self._adapters) < self._capacity:
            return None
        for name in self._adapters:
            if name != self._active and name not in self._pinned:
                return name
        raise AdapterError(
            f"the cache is full, and all of {self.names()} are pinned or active; "
            f"remove one, or raise max_cached_adapters from {self._capacity}"
        )

    def _find_devices(self) -> None:
        """Weights on the host say nothing: the model may be asleep, so the last known device stands."""
        components = components_of(self._model)
        found = {name: self._given_device or execution_device(root) for name, root in components.items()}
        self._devices = {name: device or self._devices.get(name, HOST) for name, device in found.items()}

    def _switch(self, name: str | None) -> None:
        if self._active is not None:
            for hook, _ in self._wiring.get(self._active, ()):
                hook.loras = ()
        if name is not None:
            for hook, loras in self._wiring[name]:
                hook.loras = loras
        if (name is None) != (self._active is None):
            self._freeze(name is not None)
        self._active = name

    def _freeze(self, frozen: bool) -> None:
        """PEFT freezes the base, and `linear` picks its kernel by that. Idle, the model is as it was given."""
        for module, name in self._trainable:
            if (parameter := module._parameters.get(name)) is not None:
                parameter.requires_grad = not frozen

    def _rewire(self) -> None:
        """Give every module that a loaded adapter reaches a hook, and no other."""
        active = self._active
        self.deactivate()
        bindings: dict[HookKey, Binding] = {}
        for loaded in self._adapters.values():
            for binding in loaded.plan.bindings:
                bindings[hook_key(binding)] = binding
        self._update_hooks(bindings)
        wiring = {}
        for name, loaded in self._adapters.items():
            wiring[name] = [(self._hooks[key], loras) for key, loras in loaded.loras.items()]
        self._wiring = wiring
        components = {binding.component for binding in bindings.values()}
        self._trainable = self._trainable_in(components)
        if active is not None:
            self._adapters[active].set_scale(self._context.scale)
            self._switch(active)

    def _update_hooks(self, bindings: dict[HookKey, Binding]) -> None:
        for key in self._hooks.keys() - bindings.keys():
            self._hooks.pop(key).detach()
        noticed = True
        for key, binding in bindings.items():
            if key not in self._hooks:
                self._hooks[key] = self._new_hook(binding)
                noticed &= self._hooks[key].attach()
        if not noticed and "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    def _new_hook(self, binding: Binding) -> LoraHook:
        if binding.kind:
            return LayerHook(binding.module, binding.component, self._context, binding.kind)
        return binding.hook_class(binding.module, binding.component, self._context)

    def _trainable_in(self, components: Iterable[str]) -> list[tuple[nn.Module, str]]:
        """Each parameter that requires grad, as its module and its name there."""
        roots = components_of(self._model)
        trainable = []
        for component in components:
            for module in roots[component].modules():
                for name, parameter in module._parameters.items():
                    if parameter is not None and parameter.requires_grad:
                        trainable.append((module, name))
        return trainable

    @torch.compiler.disable
    def _follow(self, hook: LoraHook, device: torch.device) -> None:
        """A layer ran on another device than its buffers: the model has moved, or has been given an offload hook."""
        if self._given_device is not None:
            raise RuntimeError(f"the model ran on {device}, but this Manager was made with device={self._given_device}")
        self._devices[hook.component] = device
        self._place_again()

    def _rebind(self, parent: nn.Module) -> None:
        if any(self._has_hook(child) for child in parent.children()):
            for loaded in self._adapters.values():
                loaded.plan = self._fresh_plan(loaded.plan.layout)
            self._place_again()

    def _has_hook(self, module: nn.Module) -> bool:
        return (module, False) in self._hooks or (module, True) in self._hooks

    def _place_again(self) -> None:
        for loaded in self._adapters.values():
            if not loaded.offloaded:
                loaded.place(self._devices)
        self._rewire()


def plan_for(manager: Manager, adapter: Adapter) -> Plan:
    """Where `manager.add` would bind the adapter. It changes nothing, and may run beside a forward pass."""
    return manager._plan(adapter)


def addresses_in(manager: Manager) -> set[int]:
    """Where its adapters lie on accelerators. They change only when one is allocated or freed."""
    return {address for loaded in manager._adapters.values() for address in loaded.addresses}
