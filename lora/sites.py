"""The code that runs inside a forward pass: one site for each adapted module.

A site adds nothing to the module tree, so names, `state_dict()` and `.to()` never see an adapter.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from lora.kinds.kind import LayerKind
from lora.packing import Span
from lora.placement import base_tensor


@dataclass
class Controls:
    """What all the sites of one manager share."""

    fused: bool
    misplaced: Callable[["Site", torch.device], None]
    scale: float = 1.0


@dataclass
class Term:
    """One adapter layer's contribution to one module."""

    device: torch.device
    scale: float
    gain: torch.Tensor  # scale times the active scale, for compiled code, which would recompile on a new Python number
    down: Any = None
    up: Any = None
    bias: Any = None
    magnitude: Any = None
    diff: Any = None
    span: Span | None = None
    parameter: str = ""
    expert: int | None = None

    def to(self, device: torch.device) -> "Term":
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, device=device, **moved)


class Site:
    def __init__(self, module: nn.Module, component: str, controls: Controls) -> None:
        self.module = module
        self.component = component
        self.controls = controls
        self.terms: tuple[Term, ...] = ()
        self._undo: list[Callable[[], None]] = []

    def attach(self) -> bool:
        """Join the module's forward pass. False if code that is already compiled might not notice."""
        self._undo = self._intercept()
        # torch.compile does not check whether a module has gained hooks, but does check for its own `forward`.
        if "forward" in self.module.__dict__:
            return False
        forward = self.module.__dict__["forward"] = self.module.forward
        self._undo.append(lambda: self._unpin(forward))
        return True

    def detach(self) -> None:
        self.terms = ()
        while self._undo:
            self._undo.pop()()

    def _unpin(self, forward: Any) -> None:
        if self.module.__dict__.get("forward") is forward:
            del self.module.__dict__["forward"]

    def _intercept(self) -> list[Callable[[], None]]:
        raise NotImplementedError

    def _scale(self, term: Term) -> Any:
        return term.gain if torch.compiler.is_compiling() else term.scale * self.controls.scale


class LayerSite(Site):
    """Adds each term to the layer's output."""

    def __init__(self, module: nn.Module, component: str, controls: Controls, kind: LayerKind) -> None:
        super().__init__(module, component, controls)
        self.kind = kind
        self._plain = type(kind).delta is LayerKind.delta

    def _intercept(self) -> list[Callable[[], None]]:
        return [self.kind._intercept(self.module, self)]

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if not self.terms:
            return None
        x = args[0] if args else next(iter(kwargs.values()))
        if isinstance(output, tuple):
            return (self.adapt(x, output[0]), *output[1:])
        return self.adapt(x, output)

    def adapt(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        terms = self.terms
        if terms[0].device != output.device:
            terms = self._follow(output.device)
        if output.requires_grad:
            output = output.clone()  # the layer's backward pass may need it as it was
        for term in terms:
            if self.controls.fused and self._can_fuse(term, output):
                self._add_fused(term, x, output)
            else:
                self._add(term, x.to(term.device, term.down.dtype), output)
        return output

    def _follow(self, device: torch.device) -> tuple[Term, ...]:
        if self.kind.manages_placement:
            self.controls.misplaced(self, device)
            return self.terms
        # The weights have moved without the buffers: bring them for this call, as an offload hook does the weights.
        return tuple(term.to(device) for term in self.terms)

    def _add(self, term: Term, x: torch.Tensor, output: torch.Tensor) -> None:
        """PEFT's operations in PEFT's order. In place, a sum is made in the wider dtype and rounded once, as there."""
        delta = self.kind.delta(self.module, x, term.down, term.up, term.bias)
        scale = self._scale(term)
        dim = output.dim() - (1 if self.kind._features_last else term.down.dim() - 1)
        target = term.span.of(output, dim) if term.span else output
        if term.magnitude is not None:
            delta = self._dora(term, x, target.reshape(delta.shape), delta, scale, dim)
        elif isinstance(scale, torch.Tensor) or scale != 1:
            delta.mul_(scale)
        target.add_(delta.reshape(target.shape) if term.span else delta)

    def _dora(
        self, term: Term, x: torch.Tensor, base: torch.Tensor, delta: torch.Tensor, scale: Any, dim: int
    ) -> torch.Tensor:
        weight = base_tensor(self.module, "weight", term.device)
        assert weight is not None
        along_features = (-1,) + (1,) * (delta.dim() - dim - 1)
        ratio = (term.magnitude.flatten() / self.kind._dora(self.module, x, weight, term, scale)).view(along_features)
        if (bias := base_tensor(self.module, "bias", term.device)) is not None:
            base = base - (term.span.rows(bias) if term.span else bias).view(along_features)
        return (ratio - 1) * base + ratio * delta * scale

    def _can_fuse(self, term: Term, output: torch.Tensor) -> bool:
        simple = self._plain and term.bias is None and term.magnitude is None and term.span is None
        return simple and output.is_contiguous() and not torch.compiler.is_compiling()

    def _add_fused(self, term: Term, x: torch.Tensor, output: torch.Tensor) -> None:
        """Two kernels in the output's dtype, and no second tensor of the output's size."""
        dtype = output.dtype
        hidden = torch.mm(x.reshape(-1, x.shape[-1]).to(term.device, dtype), term.down.to(dtype).T)
        output.view(-1, output.shape[-1]).addmm_(hidden.to(dtype), term.up.to(dtype).T, alpha=self._scale(term))


class ParameterSite(Site):
    """Shows the module adapted copies of its parameters for the length of a call, as PEFT does for stacked experts."""

    def _intercept(self) -> list[Callable[[], None]]:
        return [
            self.module.register_forward_pre_hook(self._before).remove,
            self.module.register_forward_hook(self._after, always_call=True, prepend=True).remove,
        ]

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self.terms:
            return
        device = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), None)
        if device is not None and device.type != "cpu" and device != self.terms[0].device:
            self.controls.misplaced(self, device)
        for term in self.terms:
            weight = module.__dict__.get(term.parameter)
            if weight is None:
                weight = base_tensor(module, term.parameter, term.device)
                assert weight is not None
                if term.diff is not None or term.expert is not None:  # these add in place
                    weight = weight.clone()
            # An instance attribute hides the parameter from the module's code, but not from `state_dict()`.
            module.__dict__[term.parameter] = self._adapted(term, weight)

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        for term in self.terms:
            module.__dict__.pop(term.parameter, None)

    def _adapted(self, term: Term, weight: torch.Tensor) -> torch.Tensor:
        scale = self._scale(term)
        if term.diff is not None or term.expert is not None:
            target, change = (weight, term.diff) if term.expert is None else (weight[term.expert], term.up @ term.down)
            target = term.span.of(target, 0) if term.span else target
            target.add_((change * scale).reshape(target.shape))
            return weight
        if weight.dim() == 2:
            return weight + (term.up @ term.down * scale).to(weight.dtype)
        # A is (experts · rank, inputs), expert-major; B is (outputs, rank · experts), rank-major.
        down = term.down.reshape(len(weight), -1, term.down.shape[-1])
        up = term.up.reshape(len(term.up), -1, len(weight)).permute(2, 0, 1)
        left, right = (down.mT, up.mT) if getattr(self.module, "is_transposed", False) else (up, down)
        left, right = left.to(weight.dtype), right.to(weight.dtype)
        if isinstance(scale, torch.Tensor):
            left, scale = left * scale, 1
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left, right, alpha=scale)
