"""`Request`, which says what to sample. All that can be checked without a model is checked when one is made."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from lora.errors import brief_errors, quoted
from lora.validation import check_flags, check_float, check_int
from rollout.result.policy import POLICY, Scales
from rollout.runtime import limits
from rollout.sampling import noise
from rollout.sampling.samplers import sampler_named
from rollout.sampling.spec import BranchPoint

# An input of None is as if it were left out, but for those where the stock pipelines read None as they do these.
_NONE_MEANS: dict[str, Any] = {
    "complex_human_instruction": (),
    **dict.fromkeys(("audio_guidance_scale", "audio_stg_scale", "audio_modality_scale", "audio_guidance_rescale"), 0.0),
}


@brief_errors
@dataclass(frozen=True)
class Request:
    """A description of what to sample: `group_size` samples for each prompt.

    - `prompts`: one or more strings. Leave it out for an unconditional model, or with `prompt_embeds` in `inputs`.
    - `steps`: the number of denoising steps.
    - `seed`: one number, or one for each prompt. A `generator` in `inputs` can stand in for it.
    - `sampler`, `eta`: the sampler's name, and its noise level as one number or one for each step.
    - `window`: `(start, stop)`, the steps that are stochastic and kept. The default is all of them.
    - `shared_noise`: whether a prompt's samples start from the same latent.
    - `guidance_scale`, `height`, `width`: as in the stock pipeline.
    - `adapter`: a name, None for the base model, or a stack: names with their scales, which are added in that order.
    - `lora_scale`: a factor on each of those scales.
    - `min_version`: the oldest version that may serve it. An older one raises `StaleVersion`.
    - `inputs`: further arguments, by the stock pipeline's names for them.
    - `decode`: with `False` the VAE does not run, and the rollout has no media.
    - `tail_steps`: finish in this many steps after the window.
    """

    prompts: Sequence[str] | str | None = None
    _: KW_ONLY
    group_size: int = 1
    steps: int
    seed: int | Sequence[int] = None  # type: ignore[assignment]  # only a `generator` in inputs can stand in for it
    sampler: str | None = None
    eta: float | Sequence[float] | None = None
    window: tuple[int, int] | None = None
    shared_noise: bool = False
    guidance_scale: float | None = None
    height: int | None = None
    width: int | None = None
    adapter: str | Mapping[str, float] | None = POLICY
    lora_scale: float = 1.0
    min_version: int | None = None
    inputs: Mapping[str, Any] | None = field(default=None, repr=False)
    decode: bool = True
    tail_steps: int | None = None
    # Internal: one for each group, from `Rollout.branch`.
    starts: tuple[BranchPoint, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        self._check_numbers()
        self._set("inputs", _check_inputs(self.inputs))
        if self.prompts is not None:
            self._set("prompts", _check_prompts(self.prompts))
        if self.sampler is not None:
            sampler_named(self.sampler)
        callers_generator = self._save_generator()
        seeded = "parents" if self.starts else "prompts"
        self._set("seed", _one_or_each("seed", self.seed, _check_seed, self.groups, seeded))
        if self.eta is not None:
            self._set("eta", _one_or_each("eta", self.eta, _check_eta, self.steps, "steps"))
        if self.window is not None:
            self._set("window", _check_window(self.window, self.steps))
        if isinstance(self.adapter, Mapping):
            self._set("adapter", check_scales(self.adapter))
        check_scales(self.adapter, self.lora_scale * attention_scale(self.inputs))
        check_flags(shared_noise=self.shared_noise, decode=self.decode)
        self._check_tail()
        if self.starts:
            self._check_branch()
        noise.advance(callers_generator)  # last, so that a refused request leaves it as it was

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(self) -> None:
        for name in ("group_size", "steps"):
            self._set(name, check_int(name, getattr(self, name), 1))
        for name, least in (("height", 1), ("width", 1), ("min_version", 0), ("tail_steps", 1)):
            if getattr(self, name) is not None:
                self._set(name, check_int(name, getattr(self, name), least))
        if self.guidance_scale is not None:
            self._set("guidance_scale", check_float("guidance_scale", self.guidance_scale))
        self._set("lora_scale", check_float("lora_scale", self.lora_scale))
        limits.check_steps(self.steps)

    def _check_tail(self) -> None:
        left = self.steps - self.window[1] if self.window else 0
        if self.tail_steps is not None and self.tail_steps > left:
            raise ValueError(
                f"tail_steps={quoted(self.tail_steps)} stands in for the steps after the window, and there are only "
                f"{left}; end the window sooner, or ask for fewer"
            )

    def _save_generator(self) -> Any:
        """Replace a `generator` in inputs by its state, which also gives a missing seed. Return what was there."""
        given = (self.inputs or {}).get("generator")
        if given is None:
            if self.seed is None:
                raise ValueError("a request needs a seed, or a generator in inputs")
            return None
        saved = noise.SavedGenerators.of(given, self.groups if self.shared_noise else self.size)
        self._set("inputs", {**(self.inputs or {}), "generator": saved})
        if self.seed is None:
            self._set("seed", saved.seed(self.groups))
        return given

    def _check_branch(self) -> None:
        """Refuse the fields that a branch cannot follow, which may have been changed since `Rollout.branch` made it."""
        first = self.starts[0]
        changed = {
            "prompts": self.prompts not in (None, tuple(start.prompt for start in self.starts)),
            "steps": self.steps != len(first.schedule.timesteps),
            "shared_noise": not self.shared_noise,
            "inputs": bool(self.inputs),
            **{name: getattr(self, name) is not None for name in ("guidance_scale", "height", "width")},
        }
        names = [name for name, differs in changed.items() if differs]
        if names:
            raise ValueError(f"{names[0]} would be ignored: a branch has its parent's schedule and conditioning")
        if self.window is None or self.window[0] < first.step:
            raise ValueError(
                f"the branch begins at step {first.step} of the schedule, so its window cannot be {self.window}; "
                "a window counts the schedule's steps, not the parent's columns"
            )

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled, with tensors that are compact, detached and on the host."""
        return vars(self) | {"inputs": picklable_inputs(self.inputs or {})}

    @property
    def scales(self) -> Scales:
        """The adapters that it names, each with its scale times `lora_scale` and any `scale` in attention kwargs."""
        return check_scales(self.adapter, self.lora_scale * attention_scale(self.inputs))

    @property
    def groups(self) -> int:
        """The number of prompts, or 1 for a model that takes none."""
        if self.starts:
            return len(self.starts)
        if self.prompts is not None:
            return len(self.prompts)
        return len((self.inputs or {}).get("prompt_embeds", [None]))

    @property
    def size(self) -> int:
        """The number of samples that it asks for."""
        return self.groups * self.group_size


def attention_scale(inputs: Mapping[str, Any] | None) -> float:
    """Return the `scale` in a stock call's attention kwargs, by which diffusers multiplies every LoRA."""
    for name, value in (inputs or {}).items():
        if name.endswith("attention_kwargs") and isinstance(value, Mapping) and value.get("scale") is not None:
            return check_float(f"the scale in {name}", value["scale"])
    return 1.0


def check_scales(adapter: Any, factor: float = 1.0) -> Scales:
    """Return the scales, times `factor`, of an adapter's name, a stack or None."""
    if adapter is None:
        return Scales([])
    stack = {adapter: 1.0} if isinstance(adapter, str) else adapter
    if not isinstance(stack, Mapping):
        raise ValueError(f"adapter must be a name, a dict of names and their scales, or None, not {quoted(adapter)}")
    entries = []
    for name, scale in stack.items():
        if not isinstance(name, str):
            raise ValueError(f"an adapter's name must be a string, not {quoted(name)}")
        what = f"the scale of the adapter {name!r}"
        entries.append((name, check_float(what, check_float(what, scale) * factor)))
    return Scales(entries)


def picklable_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return inputs that are fit to pickle: each tensor is detached, on the host and alone in its storage.

    A pickled tensor names its device, which the receiver may not have, and takes along all the storage that it views.
    """
    converted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # with the original, so that its id stays its own

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            raise ValueError(
                f"a request cannot take a torch.Generator on {value.device} to another process; "
                "remove it from inputs, as noise comes from the request's seed, or pass `latents`"
            )
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in converted:
            converted[id(value)] = value, _compact(value)
        return converted[id(value)][1]

    return {name: map_nested(convert, value) for name, value in inputs.items()}


def map_nested(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply `convert` through lists, tuples and mappings, which keep their types where they can.

    Lists and dicts are always new ones.
    """
    if not isinstance(value, Mapping | list | tuple):
        return convert(value)
    before = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    after = {key: map_nested(convert, item) for key, item in before.items()}
    if not isinstance(value, dict | list) and all(after[key] is item for key, item in before.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(after.values())
    if not isinstance(value, MutableMapping | list):
        return after
    rebuilt = copy.copy(value)
    for key, item in after.items():
        rebuilt[key] = item
    return rebuilt


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Detach a tensor and put it alone on the host. It keeps its memory order, on which rounding can depend."""
    is_view = tensor.layout is torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.detach().to("cpu", copy=is_view)


def _check_prompts(given: Any) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    if not isinstance(given, Iterable) or isinstance(given, Mapping | set | frozenset):
        raise ValueError(f"prompts must be one or more strings, in a list, not {quoted(given)}")
    prompts = tuple(itertools.islice(given, limits.PROMPTS + 1))  # it may have no end
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError(f"prompts must be one or more strings, not {quoted(prompts)}")
    limits.check_prompts(len(prompts))
    return prompts


def _check_window(window: Any, steps: int) -> tuple[int, int]:
    if not isinstance(window, Sequence) or limits.length(window) != 2:
        raise ValueError(f"window must be (start, stop), not {quoted(window)}")
    start, stop = (check_int("window", edge) for edge in window)
    if not 0 <= start <= stop <= steps:
        raise ValueError(f"the window {quoted((start, stop))} is not within the {steps} steps")
    return start, stop


def _check_inputs(given: Any) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"inputs must be a dict of the pipeline's argument names and values, not {quoted(given)}")
    for name, value in given.items():
        if isinstance(value, Iterator):
            raise ValueError(f"{name} in inputs is an iterator, which can be read only once; give a list")
        if isinstance(value, range) and limits.length(value) > limits.STEPS + 1:
            raise ValueError(f"{name} in inputs is {quoted(value)}, which is longer than any schedule")
    embeds = given.get("prompt_embeds")
    if embeds is not None and not (isinstance(embeds, Sized) and getattr(embeds, "ndim", None) != 0 and len(embeds)):
        raise ValueError(f"prompt_embeds must have an entry for each prompt, not be {quoted(embeds)}")
    inputs = {name: _NONE_MEANS.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in inputs.items() if value is not None}


def _one_or_each(name: str, value: Any, check: Callable[[Any], Any], count: int, of: str) -> Any:
    """Check one value, or a tuple of `count`. A list, a range or an array is measured before it is spelt out."""
    dimensions = getattr(value, "ndim", int(isinstance(value, list | tuple | range)))
    if dimensions > 1:
        raise ValueError(f"{name} must be a number or a list of numbers, not an array of {list(value.shape)}")
    if dimensions:
        length = limits.length(value)
        if length != count:
            raise ValueError(f"{name} has {quoted(length)} entries for {count} {of}; give a number, or one for each")
    listed = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(check, listed)) if dimensions else check(listed)


def _check_seed(value: Any) -> int:
    seed = check_int("seed", value)
    limits.check_seed(seed)
    return seed


def _check_eta(value: Any) -> float:
    eta = check_float("eta", value)
    if eta < 0:
        raise ValueError(f"eta must not be negative, but is {eta}")
    return eta
