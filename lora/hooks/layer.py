"""Adding adapters to a layer's output, with PEFT's operations in PEFT's order."""

from collections.abc import Callable
from types import FrameType
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from lora import casts, quantised
from lora.buffer.layout import DTYPE_NAMES
from lora.buffer.weights import LoraWeights
from lora.hooks.hook import ForwardContext, HookSite, LoraHook
from lora.kinds.kind import LayerKind, traits_of
from lora.packing import Span
from lora.placement import base_tensor

WIDENING = 2  # how many times the layer's input channels a `WideInputHook`'s adapter takes


class LayerHook(LoraHook):
    """A hook that adds the active adapters to the output of one layer."""

    def __init__(self, site: HookSite, context: ForwardContext) -> None:
        super().__init__(site, context)
        assert site.kind is not None
        self.kind = site.kind
        self._traits = traits_of(self.kind)
        self._has_default_delta = type(self.kind).delta is LayerKind.delta
        self._features_from_end = 1 if self._traits.features_last else len(self.kind.shape(self.module)) - 1
        self._rounds_each = quantised.rounds_each_adapter(self.module)
        self._factor_dtype = casts.installed_on(self.called).parameters
        self._weight_names = self._traits.weight_names(self.module)
        self._sums: tuple[tuple[LoraWeights, ...], ...] = ()  # one for each member of a fused layer
        self.is_never_called = isinstance(self.module, NonDynamicallyQuantizableLinear)  # nn.MultiheadAttention's
        self._plain_forward: Any = None  # if the layer has `_forward` in its place
        self.was_read = self.was_called = False  # in this forward pass

    def intercept(self) -> list[Callable[[], None]]:
        return [self._traits.intercept(self.called, self)]

    def use(self, loras: tuple[LoraWeights, ...]) -> None:
        self._sums = _by_span(loras) if len(loras) > 1 else (loras,)
        super().use(loras)

    def wrap_forward(self) -> Callable[[], None]:
        """Put our own `forward` around the layer's, and return the call that undoes that."""
        self._plain_forward = self.called.forward
        return self.pin(self._forward)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self.after(self.called, args, kwargs, self._plain_forward(*args, **kwargs))

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """Return the layer's output with the active adapters added. It has a forward hook's signature."""
        if not self.loras:
            return output
        x = args[0] if args else next(iter(kwargs.values()))
        if isinstance(output, tuple):
            return (self.adapt(x, output[0]), *output[1:])
        return self.adapt(x, output)

    def adapt(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """Add the adapters' result for `x` to `output`, in place unless it requires grad, and return the sum."""
        self.was_called = True
        if self.loras[0].device != output.device and self.kind.manages_placement:
            self.context.misplaced(self, output.device)
        if output.requires_grad:
            output = output.clone()  # the layer's backward pass may need it as it was
        for loras in self._sums:
            self._add(loras, x, output)
        return output

    def changes(self, name: str) -> bool:
        return name in self._weight_names

    def is_bypassed(self, reader: FrameType) -> bool:
        if self.was_called:  # the adapter has had its effect, whoever reads now
            return False
        if super().is_bypassed(reader):
            return True
        if self._plain_forward and self.called.__dict__.get("forward") != self._forward:
            self.was_read = True  # by a later `forward`, which need not lead to ours
        return False

    def as_read(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Give the base weight, as under PEFT. `PassCheck` refuses the pass unless it calls the layer too.

        torch's attention never calls its `out_proj`, so there the adapters are added to a copy of the weight.
        """
        if self.is_never_called and not self.was_called and not self.cannot_merge():
            return self.merged(name, value)
        self.was_read = True
        return value

    def has_effect(self) -> bool:
        """Read the weights and return whether some B is not zero. Training leaves B at zero in an uncalled layer."""
        return any(
            lora.up is None or lora.up.any() or (lora.bias is not None and lora.bias.any()) for lora in self.loras
        )

    def cannot_merge(self) -> str | None:
        """Return the reason why the adapters cannot be added to the weight, or None if they can."""
        if not self._traits.takes_dense(self.module):
            return f"a {type(self.module).__name__} is not simply a product with its weight"
        if quantised.is_quantised(self.module, "weight"):
            return "the weight is quantised"
        for lora in self.loras:
            if lora.bias is not None or lora.parameter == "bias":
                return "the adapter has a bias"
        return None

    def merged(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Return a copy of the weight's `value` with the adapters in it."""
        weight = value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
        for lora in self.loras:
            lora = lora.to(weight.device)
            target = lora.span.of(weight, 0) if lora.span else weight
            with torch.autocast(weight.device.type, enabled=False):
                change = lora.following(weight.dtype).change().reshape(target.shape) * lora.multiplier
            target += change
            if lora.magnitude is not None:  # as in a call, the norm leaves out the adapters before this one
                alone = (lora.span.of(value, 0) if lora.span else value) + change
                ratio = lora.magnitude.flatten() / alone.reshape(lora.magnitude.numel(), -1).norm(dim=1)
                target.copy_((target.reshape(len(ratio), -1) * ratio[:, None]).view(target.shape))
        return weight.to(value.dtype)

    def _add(self, loras: tuple[LoraWeights, ...], x: torch.Tensor, output: torch.Tensor) -> None:
        """Add these adapters to `output` in place.

        As in PEFT, each adapter sees `x` as the last one cast it, and the sum is rounded once, at the end.
        """
        span, dim = loras[0].span, output.dim() - self._features_from_end
        total = target = span.of(output, dim) if span else output
        for number, lora in enumerate(loras, 1):
            if not self.kind.manages_placement:  # for this call, if the weights have moved without the buffers
                lora = lora.to(output.device)
            if self._factor_dtype:
                lora = lora.cast(self._factor_dtype)
            elif lora.follows:
                lora = lora.cast(quantised.factor_dtype(self.module, lora.dtype) or self._dtype(output))
            if self.context.fused and self._can_fuse(lora, output):
                self._add_fused(lora, x, output)
                continue
            x = x.to(lora.device, lora.dtype)
            delta = self._delta(lora, x, total, dim)
            if span:
                delta = delta.reshape(target.shape)
            if self._rounds_each:
                is_plain = lora.down is not None and lora.magnitude is None
                target.add_(delta.to(target.dtype) if is_plain else delta)
            elif total is target and (number == len(loras) or delta.dtype == target.dtype or self.context.fused):
                target.add_(delta)  # which adds in the wider dtype
            else:
                total = total + delta
        if total is not target:
            target.copy_(total)

    def _dtype(self, output: torch.Tensor) -> torch.dtype:
        """Return the dtype that the layer computes in. A weight that is stored in fewer bits does not show it."""
        weight = self.module._parameters.get("weight")
        return weight.dtype if weight is not None and weight.dtype in DTYPE_NAMES else output.dtype

    def _delta(self, lora: LoraWeights, x: torch.Tensor, total: torch.Tensor, dim: int) -> torch.Tensor:
        scale = lora.multiplier
        if lora.parameter == "bias":
            positions = (1,) * (self._features_from_end - 1)
            features = total.shape[dim : total.dim() - len(positions)]
            return (lora.diff * scale).view(*features, *positions).expand_as(total)
        if lora.down is None:
            return self._traits.product(self.module, x, lora.change() * scale)
        delta = self.kind.delta(self.module, x, lora.down, lora.up, lora.bias)
        if lora.magnitude is not None:
            return self._dora(lora, x, total.reshape(delta.shape), delta, scale, dim)
        return delta.mul_(scale) if isinstance(scale, torch.Tensor) or scale != 1 else delta

    def _dora(
        self, lora: LoraWeights, x: torch.Tensor, base: torch.Tensor, delta: torch.Tensor, scale: Any, dim: int
    ) -> torch.Tensor:
        weight = base_tensor(self.module, "weight", lora.device)
        assert weight is not None
        along_features = (-1,) + (1,) * (delta.dim() - dim - 1)
        norms = self._traits.dora_norms(self.module, x, weight, lora, scale)
        ratio = (lora.magnitude.flatten() / norms).view(along_features)
        bias = base_tensor(self.module, "bias", lora.device)
        if bias is not None:
            base = base - (lora.span.rows(bias) if lora.span else bias).view(along_features)
        return (ratio - 1) * base + ratio * delta * scale

    def _can_fuse(self, lora: LoraWeights, output: torch.Tensor) -> bool:
        simple = self._has_default_delta and lora.down is not None and lora.bias is None and lora.magnitude is None
        return simple and lora.span is None and output.is_contiguous() and not torch.compiler.is_compiling()

    def _add_fused(self, lora: LoraWeights, x: torch.Tensor, output: torch.Tensor) -> None:
        """Add one adapter with two kernels in the output's dtype, and no second tensor of the output's size."""
        dtype = output.dtype
        hidden = torch.mm(x.reshape(-1, x.shape[-1]).to(lora.device, dtype), lora.down.to(dtype).T)
        output.view(-1, output.shape[-1]).addmm_(hidden.to(dtype), lora.up.to(dtype).T, alpha=lora.multiplier)


def _by_span(loras: tuple[LoraWeights, ...]) -> tuple[tuple[LoraWeights, ...], ...]:
    members: dict[Span | None, tuple[LoraWeights, ...]] = {}
    for lora in loras:
        members[lora.span] = (*members.get(lora.span, ()), lora)
    return tuple(members.values())


class WideInputHook(LayerHook):
    """A hook for an input layer whose adapter takes more channels than its weight does.

    The layer sees its own channels, and the adapter all. Pipelines read how many to send from the config.
    """

    def __init__(self, site: HookSite, context: ForwardContext) -> None:
        super().__init__(site, context)
        self._root = cast(Any, site.root)
        self._channels: int = self._root.config.in_channels
        self._inputs = self.kind.shape(self.module)[1]
        self._wide: list[torch.Tensor] = []

    def intercept(self) -> list[Callable[[], None]]:
        return [*super().intercept(), self.called.register_forward_pre_hook(self._narrow).remove]

    def use(self, loras: tuple[LoraWeights, ...]) -> None:
        self._root.register_to_config(in_channels=self._channels * (WIDENING if loras else 1))
        super().use(loras)

    def adapt(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return super().adapt(self._wide.pop(), output)

    def cannot_merge(self) -> str:
        return "the adapter has more inputs than the weight"

    def _narrow(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[torch.Tensor] | None:
        if not self.loras:
            return None
        self._wide = [args[0]]
        return (args[0][..., : self._inputs],)
