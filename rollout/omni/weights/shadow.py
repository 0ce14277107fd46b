"""A copy of a model's tree with meta tensors, so that whatever a loader does to it, the model does not change."""

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lora.binding.vllm_experts import experts_in
from lora.names import joined
from lora.quantised import is_quantised
from rollout.omni.weights.tracing import TargetTensor, UnsupportedWrite
from weightsync.weights.binding import QUANTISED


class Shadow:
    """A model's copy on the meta device, as `model`, and the real tensors behind its own, as `targets`."""

    def __init__(self, model: nn.Module) -> None:
        self.targets: list[tuple[Tensor, TargetTensor]] = []  # each meta tensor, and what it stands for
        self._modules: dict[nn.Module, nn.Module] = {}
        self._tensors: dict[object, Tensor] = {}
        self.model: Any = self._copy_module(model, "", None)

    def first_names(self) -> dict[str, str]:
        """Map each parameter's name to its first. A tied one has several, of which a loader may know only the first."""
        first: dict[int, str] = {}
        named = self.model.named_parameters(remove_duplicate=False)
        return {name: first.setdefault(id(parameter), name) for name, parameter in named}

    def _copy_module(self, module: nn.Module, path: str, refusal: str | None) -> nn.Module:
        if module in self._modules:
            return self._modules[module]
        twin = self._modules[module] = object.__new__(type(module))
        fields = vars(twin)
        for name, value in vars(module).items():
            fields[name] = copy.copy(value) if type(value) in (dict, list, set) else value
        fields["_apply"] = lambda *_, **__: twin  # the first load has moved and cast the model already
        if is_quantised(module, "weight"):
            refusal = QUANTISED
        for table in ("_parameters", "_buffers"):
            fields[table] = dict.fromkeys(getattr(module, table))
            for name, tensor in getattr(module, table).items():
                if tensor is not None:
                    why = refusal or _why_not_replaceable(module, name)
                    fields[table][name] = self._meta_tensor(tensor, joined(path, name), why)
        if refusal == QUANTISED and not hasattr(module, "weight"):  # its codes have another name
            fields["_parameters"]["weight"] = _refusing(torch.empty(0, device="meta"), QUANTISED)
        fields["_modules"] = dict(module._modules)  # its own, even if the model's table is a subclass of dict
        experts = experts_in(module)
        for name, child in module._modules.items():
            if child is not None:
                why = experts.refusal(stacked=False) if experts and child is experts.module else None
                fields["_modules"][name] = self._copy_module(child, joined(path, name), why)
        return twin

    def _meta_tensor(self, tensor: Tensor, name: str, refusal: str | None) -> Tensor:
        identity: object = id(tensor)
        if not refusal:  # two objects over the same memory are tied too
            identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if identity not in self._tensors:
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            if refusal:
                meta = _refusing(meta, refusal)
            else:
                meta = Tensor._make_subclass(type(tensor), meta)
                vars(meta).update(vars(tensor))  # its loader, and how it is cut
            self._tensors[identity] = meta
            self.targets.append((meta, TargetTensor(name, tensor, refusal)))
        return self._tensors[identity]


def _why_not_replaceable(module: nn.Module, name: str) -> str | None:
    """Return why this tensor cannot be replaced, or None if it can."""
    tensor = getattr(module, name)
    if hasattr(tensor, "_local_tensor"):
        return "HSDP shards it on the engine, which is not supported; use tensor parallelism"
    if tensor.is_floating_point() and is_quantised(module, name):
        return QUANTISED
    if tensor.is_meta or not tensor.numel():
        return "the engine no longer holds it as it was loaded, as when a kernel has repacked it"
    return None


def _refusing(meta: Tensor, why: str) -> nn.Parameter:
    """Return a parameter whose loader refuses. A quantised layer's own would fail on shapes, or keep the tensor."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedWrite(why)

    parameter = nn.Parameter(meta, requires_grad=False)
    vars(parameter)["weight_loader"] = refuse
    return parameter
