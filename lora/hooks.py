"""The code that runs inside a forward pass: one hook for each adapted module.

A hook adds nothing to the module tree, so names, `state_dict()` and `.to()` never see an adapter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lora.kinds.kind import LayerKind
from lora.kinds.traits import traits_of
from lora.placement import base_tensor
from lora.weights import LoraWeights


@dataclass
class ForwardContext:
    """What all the hooks of one manager share."""

    fused: bool
    misplaced: Callable[["LoraHook", torch.device], None]
    scale: float = 1.0


class LoraHook:
    """One module's link to the active adapter. While `loras` is empty, the module computes as it would without."""

    def __init__(self, module: nn.Module, component: str, context: ForwardContext) -> None:
        self.module = module
        self.component = component
        self.context = context
        self.loras: tuple[LoraWeights, ...] = ()
        self._undo: list[Callable[[], None]] = []

    def attach(self) -> bool:
        """Join the module's forward pass. False if code that is already compiled might not notice."""
        self._undo = self.intercept()
        # torch.compile does not check whether a module has gained hooks, but does check for its own `forward`.
        if "forward" in self.module.__dict__:
            return False
        forward = self.module.__dict__["forward"] = self.module.forward
        self._undo.append(lambda: self._unpin(forward))
        return True

    def detach(self) -> None:
        self.loras = ()
        while self._undo:
            self._undo.pop()()

    def intercept(self) -> list[Callable[[], None]]:
        """For subclasses: have the module call this hook, and return the calls that undo that."""
        raise NotImplementedError

    def _unpin(self, forward: Any) -> None:
        if self.module.__dict__.get("forward") is forward:
            del self.module.__dict__["forward"]

    def _scale(self, lora: LoraWeights) -> Any:
        return lora.gain if torch.compiler.is_compiling() else lora.scale * self.context.scale


class LayerHook(LoraHook):
    """Adds each LoRA's contribution to the layer's output."""

    def __init__(self, module: nn.Module, component: str, context: ForwardContext, kind: LayerKind) -> None:
        super().__init__(module, component, context)
        self.kind = kind
        self._traits = traits_of(kind)
        self._plain = type(kind).delta is LayerKind.delta

    def intercept(self) -> list[Callable[[], None]]:
        return [self._traits.intercept(self.module, self)]

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if not self.loras:
            return None
        x = args[0] if args else next(iter(kwargs.values()))
        if isinstance(output, tuple):
            return (self.adapt(x, output[0]), *output[1:])
        return self.adapt(x, output)

    def adapt(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        loras = self.loras
        if loras[0].device != output.device:
            loras = self._follow(output.device)
        if output.requires_grad:
            output = output.clone()  # the layer's backward pass may need it as it was
        for lora in loras:
            if self.context.fused and self._can_fuse(lora, output):
                self._add_fused(lora, x, output)
            else:
                self._add(lora, x.to(lora.device, lora.down.dtype), output)
        return output

    def _follow(self, device: torch.device) -> tuple[LoraWeights, ...]:
        if self.kind.manages_placement:
            self.context.misplaced(self, device)
            return self.loras
        # The weights have moved without the buffers: bring them for this call, as an offload hook does the weights.
        return tuple(lora.to(device) for lora in self.loras)

    def _add(self, lora: LoraWeights, x: torch.Tensor, output: torch.Tensor) -> None:
        """PEFT's operations in PEFT's order. In place, a sum is made in the wider dtype and rounded once, as there."""
        delta = self.kind.delta(self.module, x, lora.down, lora.up, lora.bias)
        scale = self._scale(lora)
        dim = output.dim() - (1 if self._traits.features_last else lora.down.dim() - 1)
        target = lora.span.of(output, dim) if lora.span else output
        if lora.magnitude is not None:
            delta = self._dora(lora, x, target.reshape(delta.shape), delta, scale, dim)
        elif isinstance(scale, torch.Tensor) or scale != 1:
            delta.mul_(scale)
        target.add_(delta.reshape(target.shape) if lora.span else delta)

    def _dora(
        self, lora: LoraWeights, x: torch.Tensor, base: torch.Tensor, delta: torch.Tensor, scale: Any, dim: int
    ) -> torch.Tensor:
        weight = base_tensor(self.module, "weight", lora.device)
        assert weight is not None
        along_features = (-1,) + (1,) * (delta.dim() - dim - 1)
        norms = self._traits.dora_norms(self.module, x, weight, lora, scale)
        ratio = (lora.magnitude.flatten() / norms).view(along_features)
        if (bias := base_tensor(self.module, "bias", lora.device)) is not None:
            base = base - (lora.span.rows(bias) if lora.span else bias).view(along_features)
        return (ratio - 1) * base + ratio * delta * scale

    def _can_fuse(self, lora: LoraWeights, output: torch.Tensor) -> bool:
        simple = self._plain and lora.bias is None and lora.magnitude is None and lora.span is None
        return simple and output.is_contiguous() and not torch.compiler.is_compiling()

    def _add_fused(self, lora: LoraWeights, x: torch.Tensor, output: torch.Tensor) -> None:
        """Two kernels in the output's dtype, and no second tensor of the output's size."""
        dtype = output.dtype
        hidden = torch.mm(x.reshape(-1, x.shape[-1]).to(lora.device, dtype), lora.down.to(dtype).T)
        output.view(-1, output.shape[-1]).addmm_(hidden.to(dtype), lora.up.to(dtype).T, alpha=self._scale(lora))


class ParameterHook(LoraHook):
    """Shows the module adapted copies of its parameters for the length of a call, as PEFT does for stacked experts."""

    def intercept(self) -> list[Callable[[], None]]:
        return [
            self.module.register_forward_pre_hook(self.before).remove,
            self.module.register_forward_hook(self.after, always_call=True, prepend=True).remove,
        ]

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self.loras:
            return
        device = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), None)
        if device is not None and device.type != "cpu" and device != self.loras[0].device:
            self.context.misplaced(self, device)
        for lora in self.loras:
            weight = module.__dict__.get(lora.parameter)
            if weight is None:
                weight = base_tensor(module, lora.parameter, lora.device)
                assert weight is not None
                if lora.diff is not None or lora.expert is not None:  # these add in place
                    weight = weight.clone()
            # An instance attribute hides the parameter from the module's code, but not from `state_dict()`.
            module.__dict__[lora.parameter] = self._adapted(lora, weight)

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Take the adapted copies away. It must follow `before`, even if the call fails."""
        for lora in self.loras:
            module.__dict__.pop(lora.parameter, None)

    def _adapted(self, lora: LoraWeights, weight: torch.Tensor) -> torch.Tensor:
        scale = self._scale(lora)
        if lora.diff is not None or lora.expert is not None:
            if lora.expert is None:
                target, change = weight, lora.diff
            else:
                target, change = weight[lora.expert], lora.up @ lora.down
            target = lora.span.of(target, 0) if lora.span else target
            target.add_((change * scale).reshape(target.shape))
            return weight
        if weight.dim() == 2:
            return weight + (lora.up @ lora.down * scale).to(weight.dtype)
        # A is (experts · rank, inputs), expert-major; B is (outputs, rank · experts), rank-major.
        down = lora.down.reshape(len(weight), -1, lora.down.shape[-1])
        up = lora.up.reshape(len(lora.up), -1, len(weight)).permute(2, 0, 1)
        left, right = (down.mT, up.mT) if getattr(self.module, "is_transposed", False) else (up, down)
        left, right = left.to(weight.dtype), right.to(weight.dtype)
        if isinstance(scale, torch.Tensor):
            left, scale = left * scale, 1
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left, right, alpha=scale)
