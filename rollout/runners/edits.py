"""Noticing what the owner of a pipeline does to it behind its engine, with no pass over the weights.

A tensor is known by its shape, its dtype, torch's count of writes to it, and a few of its values. The values are needed
because a write through `.data`, as in PEFT's hotswap or diffusers' EMA, is not counted.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora.names import components_of, modules_in
from rollout.base_weights import tokenizers_of
from sleepwake.offload import foreign_offload

_VALUES = 8  # of each tensor


class Edits(NamedTuple):
    components: set[str]  # those that were replaced or written to. It is empty if only a loaded LoRA was


class _Place(NamedTuple):
    component: str
    module: nn.Module
    name: str
    in_lora: bool


_Tensors = Mapping[_Place, Tensor]


class EditWatcher:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        # Other libraries' offloading may leave a tensor with no values between calls.
        self._unreadable = {name for name, root in components_of(pipeline).items() if foreign_offload(root)}
        self._tokenizers = tokenizers_of(pipeline)
        self._signatures = self._read(dict(self._tensors()))
        self._expected: set[_Place] = set()
        self._edits: Edits | None = None

    @property
    def expecting(self) -> bool:
        return bool(self._expected)

    def expect(self, pushed: Mapping[int, Tensor | None]) -> None:
        """The engine itself has changed these tensors. By the id of each, its copy on the host.

        A push takes no device memory, so the copies are read. One that has none is taken as the next look finds it.
        """
        tensors = {place: tensor for place, tensor in self._tensors() if id(tensor) in pushed}
        self._expected.update(place for place, tensor in tensors.items() if pushed[id(tensor)] is None)
        copies = {place: copy for place, tensor in tensors.items() if (copy := pushed[id(tensor)]) is not None}
        self._signatures |= self._read({place: tensors[place] for place in copies}, copies)

    def look(self) -> Edits | None:
        """What has changed, if anything has. It is reported again until it is forgotten."""
        before, now = self._signatures, self._read(dict(self._tensors()))
        tokenizers = tokenizers_of(self._pipeline)
        changed = {place for place, _ in before.items() ^ now.items()} - self._expected
        replaced = {name for name, one in tokenizers.items() if one is not self._tokenizers.get(name)}
        self._signatures, self._tokenizers, self._expected = now, tokenizers, set()
        if changed or replaced:
            self._edits = self._edits or Edits(set())
            self._edits.components.update(replaced, (place.component for place in changed if not place.in_lora))
        return self._edits

    def suspect_all(self) -> None:
        """Someone who reads every byte has found a write, which may be in values that are not looked at here."""
        self._edits = Edits({*components_of(self._pipeline), *(self._edits.components if self._edits else ())})

    def forget(self) -> None:
        self._edits = None

    def _read(self, tensors: _Tensors, copies: _Tensors | None = None) -> dict[_Place, tuple[Any, ...]]:
        """Each one's signature. Its values come from `copies`, if they are given."""
        sources = copies or tensors
        readable = defaultdict(list)
        for place, tensor in tensors.items():
            plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
            if plain and tensor.numel() and not tensor.is_meta and place.component not in self._unreadable:
                readable[sources[place].device, tensor.dtype].append(place)
        values: dict[_Place, bytes] = {}
        for places in readable.values():
            values.update(zip(places, _some_values([sources[place] for place in places]), strict=True))
        return {
            place: (tensor.shape, tensor.dtype, 0 if tensor.is_inference() else tensor._version, values.get(place))
            for place, tensor in tensors.items()
        }

    def _tensors(self) -> Iterator[tuple[_Place, Tensor]]:
        """Those that a checkpoint would hold. A model may write to its other buffers as it runs."""
        for component, root in components_of(self._pipeline).items():
            lora_modules: set[nn.Module] = set()
            for module in modules_in(root):
                for name, child in module._modules.items():
                    if child is not None and name.startswith("lora_"):
                        lora_modules.update(modules_in(child))
                for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                    if tensor is not None and name not in module._non_persistent_buffers_set:
                        yield _Place(component, module, name, module in lora_modules), tensor


@torch.no_grad()
def _some_values(tensors: Sequence[Tensor]) -> Iterator[bytes]:
    """Evenly spaced values of each, fetched from their device in one copy."""
    views = []
    for tensor in tensors:
        span = tensor.numel() - 1 if tensor.is_contiguous() else (len(tensor) - 1) * tensor.stride(0)
        views.append(tensor.as_strided((_VALUES,), (span // (_VALUES - 1),)))
    rows = torch.cat(views).cpu().view(torch.uint8).view(len(views), -1)
    return map(bytes, rows.numpy())
