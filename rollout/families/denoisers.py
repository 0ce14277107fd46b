"""A pipeline's denoisers as a family calls them, on the engine and on the trainer alike."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lora import fsdp
from lora.names import modules_in
from lora.placement import execution_device
from rollout.sampling.invariance import call_model
from weightsync.base import innermost


class Denoisers:
    """A pipeline's denoisers, as a family's `predict` receives them.

    Calls go through whatever wraps a model: DDP, FSDP, PEFT, accelerate or torch.compile. Families use `device`,
    `dtype`, `upload`, `outputs`, `routed`, `needs_call` and the call itself.
    """

    def __init__(
        self, pipeline: Any, names: Sequence[str], device: torch.device | None = None, *, compile: bool = False
    ) -> None:
        """Take the modules `names` from `pipeline`, which may also be a mapping or the first denoiser alone.

        `device` is by default where the first one runs. With `compile`, each goes through `torch.compile`.
        """
        members = pipeline if isinstance(pipeline, Mapping) else {name: getattr(pipeline, name, None) for name in names}
        found: dict[str, Any] = {name: members[name] for name in names if isinstance(members.get(name), nn.Module)}
        if not found and isinstance(pipeline, nn.Module):
            found = {names[0]: pipeline}
        if not found:
            raise ValueError(f"the {type(pipeline).__name__} has no {' or '.join(names)} to predict with")
        self.modules: dict[str, Any] = {
            name: torch.compile(module) if compile else module for name, module in found.items()
        }
        walked = [modules_in(model) for model in self.modules.values()]
        self.layers = list(itertools.chain(*walked))  # as they were when this was made
        self.device = device or execution_device(walked[0][0], walked[0]) or torch.device("cpu")
        hooked = any("_diffusers_hook" in layer.__dict__ for layer in self.layers)
        self._dtypes = {name: _dtype_of(module, hooked) for name, module in found.items()}
        self.wide_outputs = False  # whether one has given float32 from narrower arithmetic
        self.frozen_factors: Sequence[nn.Module] = ()  # of a stack's PEFT adapters; see sampling/predictor.py
        self.trained_layers: Sequence[nn.Module] = ()  # a trainer's, but for LoRA's; likewise
        self._narrow = False
        self._lockstep = False

    def replaying(self, *, wide_outputs: bool | None, lockstep: bool) -> Self:
        """Return a view for a trainer. With `lockstep`, which denoisers are called does not depend on the samples.

        accelerate widens a model's output, and guidance would then be combined in float32. Unless the engine had
        `wide_outputs` too, the view narrows it again, which loses nothing. Files of format 1 do not say.
        """
        view = copy.copy(self)
        view._narrow = self._holds("_original_forward") if wide_outputs is None else not wide_outputs
        view._lockstep = lockstep
        return view

    def dtype(self, name: str) -> torch.dtype:
        """Return the dtype in which the denoiser `name` takes its inputs."""
        return self._dtypes[self._present(name)]

    def __call__(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        """Call the denoiser `name` with the other arguments, and return its first output."""
        return self._as_computed(name, self._run(name, args, kwargs)[0])

    def outputs(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the denoiser `name` likewise, and return all its outputs, for a model with several kinds of latent."""
        return self._as_computed(name, self._run(name, args, kwargs))

    def _run(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call_model(self.modules[self._present(name)], args, {**kwargs, "return_dict": False})

    def _as_computed(self, name: str, output: Any) -> Any:
        """Narrow a float32 output of narrower arithmetic if this view does so, or else record that it was wide."""
        if isinstance(output, list | tuple):
            return type(output)(self._as_computed(name, one) for one in output)
        kind = self.device.type
        computed = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self._dtypes[name]
        if getattr(output, "dtype", None) != torch.float32 or computed.itemsize >= 4:
            return output
        if self._narrow:
            return output.to(computed)
        self.wide_outputs = True
        return output

    def routed(self, routes: Mapping[str, list[int]], run: Callable[[str, list[int]], Tensor]) -> Tensor:
        """Call `run(name, rows)` for each denoiser's rows in `routes`, and return one float32 batch in row order."""
        parts, idle = [], []
        for name, rows in routes.items():
            if rows:
                parts.append(run(name, rows).float())
            elif self._lockstep and name in self.modules:  # another rank may have rows for it
                idle.append(run(name, [0]))
        joined = in_order(parts, [row for rows in routes.values() for row in rows])
        return functools.reduce(with_zero_gradient, idle, joined)

    def needs_call(self, wanted: Tensor) -> bool:
        """Return whether to make a call that only the `wanted` rows need. Among ranks, always: another may need it."""
        return self._lockstep or bool(wanted.any())

    def upload(self, tensor: Tensor) -> Tensor:
        """Return a host `tensor` on the device, without waiting for the device."""
        return tensor.to(self.device, non_blocking=True)

    @functools.cached_property
    def compiled(self) -> bool:
        """Whether torch.compile has any of them, or any of their blocks."""
        return any(map(_is_compiled, self.layers))

    def _holds(self, attribute: str) -> bool:
        return any(attribute in vars(layer) for layer in self.layers)

    def _present(self, name: str) -> str:
        if name not in self.modules:
            raise ValueError(
                f"this step needs the pipeline's {name}, which it does not have. A lone module is taken as the first "
                f"denoiser; name another with SimpleNamespace({name}=model)"
            )
        return name


def in_order(parts: Sequence[Tensor], order: list[int]) -> Tensor:
    """Join `parts` and sort their rows. `order` has the place of each row."""
    joined = torch.cat(list(parts))
    if order == sorted(order):
        return joined
    return joined.index_select(0, torch.tensor(order, device="cpu").argsort().to(joined.device, non_blocking=True))


def with_zero_gradient(result: Tensor, unused: Tensor) -> Tensor:
    """Return `result`, with a backward pass that sends zeros through `unused` too, as DDP and FSDP wait for it to."""
    return result + unused[:0].sum().to(result.dtype)


def _is_compiled(module: nn.Module) -> bool:
    attributes = module.__dict__
    wrapped = "_orig_mod" in attributes["_modules"] or hasattr(attributes.get("forward"), "_torchdynamo_orig_callable")
    return wrapped or attributes.get("_compiled_call_impl") is not None


def _dtype_of(model: nn.Module, hooked: bool) -> torch.dtype:
    """Return the dtype in which a model computes. `hooked` says whether any layer has a diffusers hook."""
    # Under FSDP's mixed precision, the stored dtype is not the one computed in.
    inner = innermost(model)
    dtype = fsdp.param_dtype(model) or fsdp.param_dtype(inner)
    if dtype:
        return dtype
    # diffusers' own answer knows of fp8 storage, which has a hook. It is slow, as it searches every module for one.
    dtype = getattr(inner, "dtype", None) if hooked else None
    if isinstance(dtype, torch.dtype):
        return dtype
    kept_wide = getattr(inner, "_keep_in_fp32_modules", None) or ()
    for name, weight in inner.named_parameters():
        if weight.is_floating_point() and not any(part in name for part in kept_wide):
            return weight.dtype
    return torch.float32
