"""One adapter's bytes, in an arena on the device or offloaded to the host, and the weights that view them."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

import torch
from torch import nn

from lora import flat
from lora.binding.bindings import Binding
from lora.binding.plan import Plan
from lora.hooks import LoraWeights
from lora.layout import Layer

HOST = torch.device("cpu")
HookKey = tuple[nn.Module, bool]  # the module, and whether it is its parameters that change


def hook_key(binding: Binding) -> HookKey:
    return binding.module, binding.kind is None


class LoadedAdapter:
    def __init__(self, plan: Plan, digest: str) -> None:
        self.plan = plan
        self.digest = digest
        self.loras: dict[HookKey, tuple[LoraWeights, ...]] = {}
        self.offloaded = True
        self._layout = plan.layout
        self._arenas: dict[torch.device, torch.Tensor] = {}
        self._gains: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copies: list[torch.Tensor] = []
        self._scale = 1.0
        # A rank keeps only its shards, so it cuts the adapter before storing it rather than after.
        self.precut = any(binding.sharded for binding in plan.bindings)

    def nbytes(self, *, offloaded: bool) -> int:
        held = chain(self._arenas.values(), self._copies)
        return sum(tensor.nbytes for tensor in held) if offloaded == self.offloaded else 0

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
        return not self.offloaded and not self._copies

    def overwrite(self, buffer: torch.Tensor, digest: str) -> None:
        """New values in the same layout: one copy, no allocation, and every tensor keeps its address."""
        if self.precut:
            buffer = self._cut_to_shards(buffer)
        for arena in self._arenas.values():
            arena.copy_(buffer)
        self.digest = digest

    @torch.inference_mode(False)
    def place(self, devices: Mapping[str, torch.device]) -> None:
        self._place(next(iter(self._arenas.values())), devices, self._arenas)

    @torch.inference_mode(False)
    def offload(self) -> None:
        source = next(iter(self._arenas.values()))
        self._arenas = {HOST: self._arenas[HOST] if HOST in self._arenas else _copy(source, HOST)}
        self.loras, self._gains, self._copies, self.offloaded = {}, [], [], True

    def set_scale(self, scale: float) -> None:
        if scale != self._scale:
            for own, gains in self._gains:
                torch.mul(own, scale, out=gains)
            self._scale = scale

    def _place(
        self, source: torch.Tensor, devices: Mapping[str, torch.device], held: Mapping[torch.device, torch.Tensor]
    ) -> None:
        bindings = self.plan.bindings
        homes = [_home(binding, devices) for binding in bindings]
        arenas = {device: held[device] if device in held else _copy(source, device) for device in set(homes)}
        views = {device: self._layout.views(arena) for device, arena in arenas.items()}
        scales = torch.tensor([binding.scale for binding in bindings], dtype=torch.float32, device=HOST)
        own = {device: scales.to(device) for device in arenas}
        live = {device: own[device] * self._scale for device in arenas}
        loras: dict[HookKey, list[LoraWeights]] = defaultdict(list)
        copies: list[torch.Tensor] = []
        for number, (binding, device) in enumerate(zip(bindings, homes, strict=True)):
            parts = views[device][number] if self.precut else _cut(binding, views[device][binding.layer])
            storage = arenas[device].untyped_storage().data_ptr()
            copies += [part for part in parts.values() if part.untyped_storage().data_ptr() != storage]
            gain = live[device][number].detach()
            loras[hook_key(binding)].append(
                LoraWeights(
                    device,
                    binding.scale,
                    gain,
                    span=binding.span,
                    parameter=binding.parameter,
                    expert=binding.expert,
                    **parts,
                )
            )
        self.loras = {key: tuple(found) for key, found in loras.items()}
        self._arenas, self._copies, self.offloaded = arenas, copies, False
        self._gains = [(own[device], live[device]) for device in arenas]

    def _cut_to_shards(self, buffer: torch.Tensor) -> torch.Tensor:
        views = self.plan.layout.views(buffer)
        layers = []
        for number, binding in enumerate(self.plan.bindings):
            parts, targets = _cut(binding, views[binding.layer]), self.plan.layout.layers[binding.layer].targets
            layers.append((Layer("", f"{number:09}", 1.0, flat.describe(parts), targets=targets), parts))
        self._layout, shards = flat.gather(layers)
        return shards


def _copy(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    return flat.allocate(len(buffer)).copy_(buffer) if device == HOST else buffer.to(device, copy=True)


def _home(binding: Binding, devices: Mapping[str, torch.device]) -> torch.device:
    if binding.kind is not None and not binding.kind.manages_placement:
        weight = next(chain(binding.module.parameters(), binding.module.buffers()), None)
        if weight is not None and not weight.is_meta:
            return weight.device
    return devices[binding.component]


def _cut(binding: Binding, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The binding's own part of a layer's tensors, by the name that `LoraWeights` gives each."""
    if binding.role:
        parts = {"diff": tensors[binding.role]}
    else:
        parts = {role: tensor for role, tensor in tensors.items() if role not in ("diff", "diff_b")}
    if "magnitude" in parts:
        parts["magnitude"] = parts["magnitude"].flatten()
    for role in parts.keys() - {"down"}:
        if binding.halves_swapped:
            parts[role] = parts[role].roll(len(parts[role]) // 2, 0)
        for span in binding.rows:
            parts[role] = span.rows(parts[role])
    if binding.columns:
        parts["down"] = binding.columns.of(parts["down"], 1)
        if binding.columns.start:
            parts.pop("bias", None)  # the ranks' outputs are summed, so the first alone adds it
    if binding.kind is not None and (dims := len(binding.kind.shape(binding.module))) != parts["down"].dim():
        for role in ("down", "up"):
            parts[role] = parts[role].reshape(*parts[role].shape[:2], *(1,) * (dims - 2))
    return parts
