"""One adapter's bytes, in an arena on the device or offloaded to the host, and the weights that view them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

import torch

from lora.binding.binding import Binding, HookKey, cut
from lora.binding.plan import BindingPlan
from lora.buffer import flat
from lora.buffer.layout import Layer
from lora.buffer.weights import LoraWeights, Strength

HOST = torch.device("cpu")


class _Gains(NamedTuple):
    """One number for each binding, on one device."""

    own: torch.Tensor  # the bindings' scales
    live: torch.Tensor  # those times the active scale; each `LoraWeights.gain` is a view of it


class LoadedAdapter:
    """A manager's own copy of an adapter: one arena, a copy of the whole buffer, on each device that needs it."""

    def __init__(self, plan: BindingPlan) -> None:
        self.plan = plan
        self.loras: dict[HookKey, tuple[LoraWeights, ...]] = {}
        self.offloaded = True
        self._layout = plan.layout
        self._arenas: dict[torch.device, torch.Tensor] = {}
        self._gains: dict[torch.device, _Gains] = {}
        self._copies: list[torch.Tensor] = []  # tensors that could not be cut from an arena as views
        self._strength = Strength()
        # A rank keeps only its shards, so it cuts the adapter before storing it rather than after.
        self.precut = plan.is_partial

    @property
    def nbytes(self) -> int:
        held = chain(self._arenas.values(), self._copies)
        return sum(tensor.nbytes for tensor in held)

    @property
    def addresses(self) -> set[int]:
        """The addresses of its arenas on accelerators."""
        return {arena.data_ptr() for arena in self._arenas.values() if not arena.is_cpu}

    @torch.inference_mode(False)
    def fill(self, buffer: torch.Tensor, devices: Mapping[str, torch.device] | None) -> None:
        """Take a copy of an adapter's buffer, on the devices or, given None, on the host."""
        if self.precut:
            buffer = self._cut_to_shards(buffer)
        if devices is None:
            self._arenas = {HOST: _copy(buffer, HOST)}
        else:
            self._place(buffer, devices, {})

    def can_overwrite(self) -> bool:
        """Return whether `overwrite` will do, as it does when every weight is a view of a placed arena."""
        return not self.offloaded and not self._copies

    def overwrite(self, buffer: torch.Tensor) -> None:
        """Write new values in the same layout, with one copy and no allocation. Every tensor keeps its address."""
        if self.precut:
            buffer = self._cut_to_shards(buffer)
        for arena in self._arenas.values():
            arena.copy_(buffer)

    @torch.inference_mode(False)
    def place(self, devices: Mapping[str, torch.device]) -> None:
        """Put the bytes where the layers compute, given each component's device. Arenas already there are kept."""
        self._place(self._any_arena(), devices, self._arenas)

    def replan(self, plan: BindingPlan, devices: Mapping[str, torch.device]) -> None:
        """Take another plan for the same layout. If that fails, the old one stands."""
        old, self.plan = self.plan, plan
        try:
            if not self.offloaded:
                self.place(devices)
        except BaseException:
            self.plan = old
            raise

    @torch.inference_mode(False)
    def offload(self) -> None:
        """Keep only a copy on the host."""
        arena = self._arenas.get(HOST)
        if arena is None:
            arena = _copy(self._any_arena(), HOST)
        self._arenas = {HOST: arena}
        self.loras = {}
        self._gains = {}
        self._copies = []
        self.offloaded = True

    def set_scale(self, scale: float) -> None:
        """Set the scale at which the adapter is active, for both eager and compiled code."""
        if scale != self._strength.value:
            self._strength.value = math.nan  # equal to none, should this be cut short
            for gains in self._gains.values():
                torch.mul(gains.own, scale, out=gains.live)
            self._strength.value = scale

    def _any_arena(self) -> torch.Tensor:
        return next(iter(self._arenas.values())) if self.plan.bindings else flat.allocate(0)

    def _place(
        self, source: torch.Tensor, devices: Mapping[str, torch.device], held: Mapping[torch.device, torch.Tensor]
    ) -> None:
        """Build the arenas and their views. It assigns them last, so that running out of memory changes nothing."""
        bindings = self.plan.bindings
        homes = [_home(binding, devices) for binding in bindings]
        arenas = {device: held[device] if device in held else _copy(source, device) for device in set(homes)}
        views = {device: self._layout.views(arena) for device, arena in arenas.items()}
        gains = {device: self._gains_on(device) for device in arenas}

        loras: dict[HookKey, list[LoraWeights]] = defaultdict(list)
        copies: list[torch.Tensor] = []
        for number, (binding, device) in enumerate(zip(bindings, homes, strict=True)):
            layers = views[device]
            parts = layers[number] if self.precut else cut(binding, layers[binding.layer])
            copies += _outside(arenas[device], parts.values())
            lora = LoraWeights(
                device=device,
                dtype=parts.get("down", next(iter(parts.values()))).dtype,
                scale=binding.scale,
                strength=self._strength,
                gain=gains[device].live[number].detach(),
                selection=binding.selection,
                follows=self.plan.layout.layers[binding.layer].follows,
                span=binding.span,
                parameter=binding.parameter,
                expert=binding.expert,
                **parts,
            )
            loras[binding.hook_key].append(lora)

        self.loras = {key: tuple(weights) for key, weights in loras.items()}
        self._arenas = arenas
        self._gains = gains
        self._copies = copies
        self.offloaded = False

    def _gains_on(self, device: torch.device) -> _Gains:
        scales = [binding.scale for binding in self.plan.bindings]
        own = torch.tensor(scales, dtype=torch.float32, device=HOST).to(device)
        return _Gains(own, own * self._strength.value)

    def _cut_to_shards(self, buffer: torch.Tensor) -> torch.Tensor:
        """Return a buffer of this rank's parts, with one layer for each binding, and set the layout to match."""
        if not self.plan.bindings:  # it adapts only other ranks' experts
            return flat.allocate(0)
        views = self.plan.layout.views(buffer)
        layers = []
        for number, binding in enumerate(self.plan.bindings):
            parts = cut(binding, views[binding.layer])
            targets = self.plan.layout.layers[binding.layer].targets
            name = f"{number:09}"  # a layout sorts its layers by name
            layer = Layer("", name, 1.0, flat.describe(parts), targets=targets)
            layers.append((layer, parts))
        self._layout, shards = flat.gather(layers)
        return shards


def _copy(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device == HOST:
        return flat.allocate(len(buffer)).copy_(buffer)
    return buffer.to(device, copy=True)


def _outside(arena: torch.Tensor, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that are not views of the arena."""
    address = arena.untyped_storage().data_ptr()
    return [tensor for tensor in tensors if tensor.untyped_storage().data_ptr() != address]


def _home(binding: Binding, devices: Mapping[str, torch.device]) -> torch.device:
    """Return the device for a binding's tensors."""
    if binding.kind is not None and not binding.kind.manages_placement:
        weight = next(chain(binding.module.parameters(), binding.module.buffers()), None)
        if weight is not None and not weight.is_meta:
            return weight.device
    return devices[binding.component]
