"""The `Manager`, which decides which adapters a model holds and which it computes with."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lora.adapter import Adapter, Zeros, buffer_in, layout_in
from lora.binding.plan import BindingPlan, Planner
from lora.buffer.loaded import HOST, LoadedAdapter
from lora.errors import AdapterError, brief_errors, listing, quoted, warn_user
from lora.hooks.call_stack import never_compiled
from lora.hooks.hook import ForwardContext, LoraHook
from lora.hooks.hook_set import HookSet
from lora.hooks.tree_changes import TreeWatcher
from lora.names import components_of, joined
from lora.packing import Packing
from lora.placement import execution_device, resolve_device
from lora.validation import check_flags, check_int


@brief_errors
class Manager:
    """A cache of named adapters for one model, which controls which of them the model computes with.

    Call `add` to load an adapter and `activate` to use it. New values, a new alpha or a new scale at the same ranks do
    not make `torch.compile` recompile. Adapting a new layer that has another library's hook does reset
    `torch.compile`'s caches, because it would not notice the change otherwise.

    Adapters that PEFT has put on the model stay there, and you still control them through PEFT. The manager's adapters
    are added after them, and the sum matches PEFT's bit for bit. The exception is a float32 adapter on a 16-bit layer
    that is DoRA or follows a 16-bit adapter: it matches only to within rounding.

    You may wrap, move or drop the model's blocks, and they keep their adapters. If you replace an adapted layer, the
    adapter is bound again before the next forward pass, which raises `AdapterError` if the adapter no longer fits. If
    you replace a whole component of a pipeline, the manager notices at the next `add` or `activate`.

    Args:
        model: A module, a pipeline, or a `dict` of components. Each component should compute on a single device.
        device: The device on which to keep the adapters. The model must then run there. By default adapters go to the
            device of the model's offload hook, or else of its weights, and they follow the model if it later runs on
            another device.
        max_cached_adapters: The number of adapters to hold. Adding another evicts the least recently used adapter that
            is neither pinned nor active.
        fused: Whether to apply plain LoRA with fewer kernels, in the dtype of the layer's output. The results then no
            longer match PEFT's bit for bit.
        packing: Descriptions of the model's fused layers, other than those that diffusers' `fuse_qkv_projections()`
            makes or that the model declares itself.
        target_modules: The layers that adapters may change, as a list of name endings or as a regex that matches the
            whole name. An adapter that changes any other layer is refused. By default all layers are allowed.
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
        check_flags(fused=fused)
        check_int("max_cached_adapters", max_cached_adapters, 1)
        self._model = model
        self._capacity = max_cached_adapters
        self._packing = tuple(packing)
        self._target_modules = target_modules
        self._given_device = None if device is None else resolve_device(device)
        self._devices: dict[str, torch.device] = {}
        self._find_devices()
        self._adapters: OrderedDict[str, LoadedAdapter] = OrderedDict()  # least recently used first
        self._pinned: set[str] = set()
        self._stack: dict[str, float] = {}  # the active ones and their scales, in the order in which they are added
        self._hook_set = HookSet(ForwardContext(fused, self._follow_device))
        self._tree = TreeWatcher(self._after_fusing, lambda: self._rebind_stale(self._stack))

    @property
    def active(self) -> str | None:
        """The name of the active adapter, or `None` if no adapter is active. For a stack, it is the last name."""
        return next(reversed(self._stack), None)

    def names(self) -> list[str]:
        """Return the names of the loaded adapters, least recently used first."""
        return list(self._adapters)

    def plan(self, adapter: Adapter) -> dict[str, list[str]]:
        """Return the modules that each layer of an adapter would bind to, without changing anything.

        Args:
            adapter: The adapter to check against the model.

        Returns:
            A dict from the path of each of the adapter's layers to a list of module paths. The list is empty for an
            expert that another rank holds, and for a layer that is skipped because it would have no effect.

        Raises:
            AdapterError: The adapter does not fit the model, so `add` would refuse it too.
        """
        plan = self._plan(adapter)
        modules: dict[str, list[str]] = {layer.path: [] for layer in plan.layout.layers}
        for binding in plan.bindings:
            layer = plan.layout.layers[binding.layer]
            modules[layer.path].append(joined(binding.component, binding.path))
        return modules

    def add(self, name: str, adapter: Adapter, *, on_host: bool = False) -> None:
        """Load a copy of an adapter under a name. Call `activate` to use it.

        Every layer of the adapter must bind to the model, except for layers whose tensors are all zero. An adapter that
        reaches the same layer twice is refused, for example through both a fused and a separate name, or through two
        names of a shared module. If the adapter fits two components, as with Wan 2.2's experts, pass `component` when
        you make the `Adapter`.

        If this method raises, nothing has changed, with one exception. If the device fails while new values are being
        written over old ones, the name is removed, so that a half-written adapter is never used.

        Args:
            name: The name to load it under. An adapter that already has this name is replaced. If that adapter was
                active, the new one is active in its place, unless you pass `on_host=True`.
            adapter: The adapter to copy.
            on_host: Whether to keep the adapter on the host, inactive, until you call `restore` or activate it.

        Raises:
            AdapterError: The adapter does not fit the model, or the cache is full and every adapter in it is pinned or
                active.
        """
        check_flags(on_host=on_host)
        plan = self._plan(adapter)
        _warn_of_unadapted(plan, adapter)
        old = self._adapters.get(name)
        evicted = None if old else self._next_to_evict()
        if old and old.plan is plan and old.can_overwrite() and not on_host:
            self._overwrite(name, adapter)
            return
        loaded = LoadedAdapter(plan)
        self._find_devices()
        loaded.fill(buffer_in(adapter), None if on_host else self._devices)
        if on_host:
            self._leave_stack(name)
        if evicted is not None:
            del self._adapters[evicted]
        self._adapters[name] = loaded
        self._adapters.move_to_end(name)
        self._reattach_hooks()

    def remove(self, name: str) -> None:
        """Remove an adapter, even if it is pinned or active.

        Args:
            name: The name of a loaded adapter.

        Raises:
            AdapterError: No adapter has this name.
        """
        self._get(name)
        self._leave_stack(name)
        del self._adapters[name]
        self._pinned.discard(name)
        self._reattach_hooks()

    def pin(self, name: str) -> None:
        """Protect an adapter from being evicted when the cache is full.

        Args:
            name: The name of a loaded adapter.

        Raises:
            AdapterError: No adapter has this name.
        """
        self._get(name)
        self._pinned.add(name)

    def unpin(self, name: str) -> None:
        """Allow a pinned adapter to be evicted again.

        Args:
            name: The name of a loaded adapter.

        Raises:
            AdapterError: No adapter has this name.
        """
        self._get(name)
        self._pinned.discard(name)

    def activate(self, name: str | Mapping[str, float], scale: float = 1.0) -> None:
        """Make the model compute with one adapter or a stack of adapters, and deactivate the others.

        An adapter that is waiting on the host moves to the device first. While any adapter is active, the base weights
        of the components that hold adapters have `requires_grad=False`. PEFT does the same, and it matters because
        torch chooses the kernel for `linear` by that flag.

        Args:
            name: The name of a loaded adapter, or a stack of names and scales such as `{"turbo": 1.0, "policy": 0.5}`.
                A stack's adapters are added in the order given, bit for bit as with PEFT's `set_adapters`.
            scale: A factor that multiplies the effect of the adapter, or of every adapter in the stack. An adapter
                whose scale comes to 0 is left inactive.

        Raises:
            AdapterError: A name is unknown, or a scale is not a finite number.
        """
        stack = {}
        requested = name.items() if isinstance(name, Mapping) else [(name, 1.0)]
        for adapter_name, own_scale in requested:
            self._get(adapter_name)
            product = _checked_scale(adapter_name, own_scale, scale)
            if product:
                stack[adapter_name] = product
        self._rebind_stale(stack)
        for adapter_name in stack:
            self._adapters.move_to_end(adapter_name)
            if self._adapters[adapter_name].offloaded:
                self._adapters[adapter_name].place(self._devices)
        self._switch(stack)

    def deactivate(self) -> None:
        """Switch off the manager's adapters and restore the base weights' `requires_grad`. The adapters stay loaded."""
        self._switch({})

    def release(self) -> None:
        """Deactivate all adapters and move them to the host, to free their device memory."""
        self.deactivate()
        for loaded in self._adapters.values():
            loaded.offload()

    def restore(self) -> None:
        """Move every adapter that is waiting on the host to the device. This does not activate any of them."""
        for loaded in self._adapters.values():
            if loaded.offloaded:
                loaded.place(self._devices)

    def memory(self) -> dict[str, int]:
        """Return the memory that the loaded adapters use, in bytes.

        Returns:
            A dict with the keys `"device"`, for adapters on the device where the model computes (even if that is the
            CPU), and `"host"`, for adapters that are waiting on the host.
        """
        memory = {"device": 0, "host": 0}
        for loaded in self._adapters.values():
            memory["host" if loaded.offloaded else "device"] += loaded.nbytes
        return memory

    def detach(self) -> Any:
        """Remove every adapter and the manager's hooks, and return the model that the manager was given."""
        self.deactivate()
        self._adapters.clear()
        self._pinned.clear()
        self._reattach_hooks()
        return self._model

    def _get(self, name: str) -> LoadedAdapter:
        if not isinstance(name, Hashable) or name not in self._adapters:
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

    def _plan(self, adapter: Adapter) -> BindingPlan:
        """Return a plan for the adapter, reusing that of a loaded one with the same layout if it still fits."""
        if not isinstance(adapter, Adapter):
            raise TypeError(f"expected a lora.Adapter, got {type(adapter).__name__}; see Adapter.from_peft and .load")
        layout = layout_in(adapter)
        roots = components_of(self._model)
        planner = self._planner()
        is_zero = Zeros(adapter).is_zero
        for loaded in list(self._adapters.values()):  # a copy, for `plan_for` on another thread
            plan = loaded.plan
            if plan.layout.encoded != layout.encoded or not all(map(is_zero, plan.zeros)):
                continue
            current = plan if plan.fits(roots) else planner.following(plan)
            if current:
                return current
        return planner.plan(layout, is_zero)

    def _planner(self) -> Planner:
        return Planner(components_of(self._model), self._packing, self._target_modules)

    def _next_to_evict(self) -> str | None:
        if len(self._adapters) < self._capacity:
            return None
        for name in self._adapters:
            if name not in self._stack and name not in self._pinned:
                return name
        raise AdapterError(
            f"the cache is full, and all of {self.names()} are pinned or active; "
            f"remove one, or raise max_cached_adapters from {self._capacity}"
        )

    def _find_devices(self) -> None:
        """Find each component's device. One with weights on the host may be asleep, and keeps its last device."""
        components = components_of(self._model)
        found = {name: self._given_device or execution_device(root) for name, root in components.items()}
        self._devices = {name: device or self._devices.get(name, HOST) for name, device in found.items()}

    def _switch(self, stack: dict[str, float]) -> None:
        before = self._stack
        try:
            self._apply(stack, hooks=list(stack) != list(before))
        except BaseException:  # any hook may have either stack's weights
            self._apply(before, hooks=True)
            raise

    def _apply(self, stack: dict[str, float], *, hooks: bool) -> None:
        for name, scale in stack.items():
            self._adapters[name].set_scale(scale)
        if hooks:
            self._hook_set.switch([self._adapters[name] for name in stack])
        self._stack = stack

    def _leave_stack(self, name: str) -> None:
        self._switch({other: scale for other, scale in self._stack.items() if other != name})

    def _reattach_hooks(self) -> None:
        plans = [loaded.plan for loaded in self._adapters.values()]
        stack = self._stack
        self.deactivate()
        self._hook_set.attach(plans)
        self._tree.watch([link for plan in plans for link in plan.links])
        self._switch(stack)

    @never_compiled
    def _follow_device(self, hook: LoraHook, device: torch.device) -> None:
        """Move the buffers to the device where a layer has run, after the model has moved or got an offload hook."""
        if self._given_device is not None:
            raise RuntimeError(f"the model ran on {device}, but this Manager was made with device={self._given_device}")
        self._devices[hook.component] = device
        self._place_again()

    def _after_fusing(self, parent: nn.Module) -> None:
        if self._hook_set.reaches(parent.children()):
            self._replan(self._adapters, afresh=True)

    def _rebind_stale(self, names: Iterable[str]) -> None:
        """Bind these adapters again if one of their modules has been replaced."""
        roots = components_of(self._model)
        stale = [name for name in names if not self._adapters[name].plan.fits(roots)]
        if stale:
            self._replan(stale, afresh=False)

    def _replan(self, names: Iterable[str], *, afresh: bool) -> None:
        planner = self._planner()
        plans = {}
        for name in names:
            old = self._adapters[name].plan
            followed = None if afresh else planner.following(old)
            try:
                plans[name] = followed or planner.plan(old.layout, old.zeros.__contains__)
            except AdapterError as error:
                raise AdapterError(f"the model has changed since {name!r} was added, and {error}") from None
            if not old.is_cut_like(plans[name]):
                raise AdapterError(f"the model has been sharded otherwise since {name!r} was added; add it again")
        self._find_devices()
        for name, plan in plans.items():
            self._adapters[name].replan(plan, self._devices)
        self._reattach_hooks()

    def _place_again(self) -> None:
        for loaded in self._adapters.values():
            if not loaded.offloaded:
                loaded.place(self._devices)
        self._reattach_hooks()


def plan_for(manager: Manager, adapter: Adapter) -> BindingPlan:
    """Return where `manager.add` would bind the adapter. It changes nothing, and may run beside a forward pass."""
    return manager._plan(adapter)


def addresses_in(manager: Manager) -> set[int]:
    """Return the addresses of a manager's adapters on accelerators. They change only when one is allocated or freed."""
    return {address for loaded in manager._adapters.values() for address in loaded.addresses}


def _checked_scale(name: str, own: Any, shared: Any) -> float:
    try:
        if math.isfinite(own) and math.isfinite(shared) and math.isfinite(own * shared):
            return float(own * shared)
    except TypeError:
        pass
    given = shared if own == 1 else own
    raise AdapterError(f"the scale must be finite, not {quoted(given)}, for {name!r}")


def _warn_of_unadapted(plan: BindingPlan, adapter: Adapter) -> None:
    """Warn of a nonzero B in a layer that the model never calls. Training would have left it at zero."""
    zeros = Zeros(adapter)
    paths = [plan.layout.layers[number].path for number in plan.unadapted if not zeros.is_untrained(number)]
    if paths:
        warn_user(f"as under PEFT, these have no effect, for the model never calls them:{listing(paths)}")
