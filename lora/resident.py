"""One adapter's bytes, in an arena on the device or parked on the host, and the terms that read them."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

import torch
from torch import nn

from lora import flat
from lora.binding.plan import Plan
from lora.binding.steps import Step
from lora.layout import Layer
from lora.sites import Term

HOST = torch.device("cpu")
SiteKey = tuple[nn.Module, bool]  # the module, and whether it is its parameters that change


def site_key(step: Step) -> SiteKey:
    return step.module, step.kind is None


class Resident:
    def __init__(self, plan: Plan, digest: str) -> None:
        self.plan = plan
        self.digest = digest
        self.terms: dict[SiteKey, tuple[Term, ...]] = {}
        self.parked = True
        self._layout = plan.layout
        self._arenas: dict[torch.device, torch.Tensor] = {}
        self._gains: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copies: list[torch.Tensor] = []
        self._scale = 1.0
        # A rank keeps only its shards, so it cuts the adapter before storing it rather than after.
        self.precut = any(step.sharded for step in plan.steps)

    def nbytes(self, *, parked: bool) -> int:
        held = chain(self._arenas.values(), self._copies)
        return sum(tensor.nbytes for tensor in held) if parked == self.parked else 0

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
        return not self.parked and not self._copies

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
    def park(self) -> None:
        source = next(iter(self._arenas.values()))
        self._arenas = {HOST: self._arenas[HOST] if HOST in self._arenas else _copy(source, HOST)}
        self.terms, self._gains, self._copies, self.parked = {}, [], [], True

    def set_scale(self, scale: float) -> None:
        if scale != self._scale:
            for own, gains in self._gains:
                torch.mul(own, scale, out=gains)
            self._scale = scale

    def _place(
        self, source: torch.Tensor, devices: Mapping[str, torch.device], held: Mapping[torch.device, torch.Tensor]
    ) -> None:
        steps = self.plan.steps
        homes = [_home(step, devices) for step in steps]
        arenas = {device: held[device] if device in held else _copy(source, device) for device in set(homes)}
        views = {device: self._layout.views(arena) for device, arena in arenas.items()}
        scales = torch.tensor([step.scale for step in steps], dtype=torch.float32, device=HOST)
        own = {device: scales.to(device) for device in arenas}
        live = {device: own[device] * self._scale for device in arenas}
        terms: dict[SiteKey, list[Term]] = defaultdict(list)
        copies: list[torch.Tensor] = []
        for number, (step, device) in enumerate(zip(steps, homes, strict=True)):
            parts = views[device][number] if self.precut else _cut(step, views[device][step.layer])
            storage = arenas[device].untyped_storage().data_ptr()
            copies += [part for part in parts.values() if part.untyped_storage().data_ptr() != storage]
            gain = live[device][number].detach()
            terms[site_key(step)].append(
                Term(device, step.scale, gain, span=step.span, parameter=step.parameter, expert=step.expert, **parts)
            )
        self.terms = {key: tuple(found) for key, found in terms.items()}
        self._arenas, self._copies, self.parked = arenas, copies, False
        self._gains = [(own[device], live[device]) for device in arenas]

    def _cut_to_shards(self, buffer: torch.Tensor) -> torch.Tensor:
        views = self.plan.layout.views(buffer)
        layers = []
        for number, step in enumerate(self.plan.steps):
            parts, targets = _cut(step, views[step.layer]), self.plan.layout.layers[step.layer].targets
            layers.append((Layer("", f"{number:09}", 1.0, flat.describe(parts), targets=targets), parts))
        self._layout, shards = flat.gather(layers)
        return shards


def _copy(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    return flat.allocate(len(buffer)).copy_(buffer) if device == HOST else buffer.to(device, copy=True)


def _home(step: Step, devices: Mapping[str, torch.device]) -> torch.device:
    if step.kind is not None and not step.kind.manages_placement:
        weight = next(chain(step.module.parameters(), step.module.buffers()), None)
        if weight is not None and not weight.is_meta:
            return weight.device
    return devices[step.component]


def _cut(step: Step, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The step's own part of a layer's tensors, by the name that a term gives each."""
    if step.role:
        parts = {"diff": tensors[step.role]}
    else:
        parts = {role: tensor for role, tensor in tensors.items() if role not in ("diff", "diff_b")}
    if "magnitude" in parts:
        parts["magnitude"] = parts["magnitude"].flatten()
    for role in parts.keys() - {"down"}:
        if step.halves_swapped:
            parts[role] = parts[role].roll(len(parts[role]) // 2, 0)
        for span in step.rows:
            parts[role] = span.rows(parts[role])
    if step.columns:
        parts["down"] = step.columns.of(parts["down"], 1)
        if step.columns.start:
            parts.pop("bias", None)  # the ranks' outputs are summed, so the first alone adds it
    if step.kind is not None and (dims := len(step.kind.shape(step.module))) != parts["down"].dim():
        for role in ("down", "up"):
            parts[role] = parts[role].reshape(*parts[role].shape[:2], *(1,) * (dims - 2))
    return parts
