"""What text-conditioned families share: prompts or embeddings, each with a negative twin."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families.family import Cached, Family, Settings
from rollout.request import Request, check_float
from rollout.sampling.spec import Conditioning

NEGATIVE = "negative_"


class TextFamily(Family):
    """Its `settings` must say whether there is a negative pass, under "guided"."""

    texts: ClassVar[tuple[str, ...]] = ("prompt",)
    embeddings: ClassVar[tuple[str, ...]] = ("prompt_embeds",)
    optional_embeddings: ClassVar[tuple[str, ...]] = ()
    encoding: ClassVar[dict[str, Any]] = {}  # inputs that go to `encode`, with their defaults
    options: ClassVar[tuple[str, ...]] = ()  # its other inputs
    request_settings = ("sigmas", "mu", "clip_skip", "max_sequence_length")

    def __init_subclass__(cls) -> None:
        sided = (*cls.texts, *cls.embeddings, *cls.optional_embeddings)
        cls.inputs = (*sided[1:], *(NEGATIVE + name for name in sided), *cls.encoding, *cls.options)

    @abstractmethod
    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        """The embeddings of one prompt, as a batch of one."""

    def text_settings(self, pipeline: Any, request: Request, guided: bool, needs: str) -> Settings:
        """Check the prompts and embeddings. `needs` says what would turn the negative pass on."""
        inputs = {**(request.inputs or {}), **({"prompt": request.prompts} if request.prompts else {})}
        if not guided and (unused := [name for name in inputs if name.startswith(NEGATIVE)]):
            raise ValueError(f"{unused[0]} would be ignored: it needs {needs}")
        if "prompt" not in inputs and "prompt_embeds" not in inputs:
            raise ValueError(f"{self.name} needs prompts, or prompt_embeds in inputs")
        for side in ("", NEGATIVE) if guided else ("",):
            texts = [side + name for name in self.texts if side + name in inputs]
            given = [side + name for name in (*self.embeddings, *self.optional_embeddings) if side + name in inputs]
            if given and texts:
                raise ValueError(f"{texts[0]} would be ignored, as {given[0]} is given; pass one of them")
            if given and (missing := [side + name for name in self.embeddings if side + name not in inputs]):
                raise ValueError(f"{given[0]} needs {missing[0]} beside it")
            if not given and not self.can_encode(pipeline, side, inputs):
                raise ValueError(f"this pipeline has no text encoder, so it needs {side}prompt_embeds in inputs")
            for name in (*texts, *given):
                _check_per_prompt(name, inputs[name], request.groups, name in given)
        return {"guided": guided, **{name: inputs.get(name, default) for name, default in self.encoding.items()}}

    def with_guidance(self, settings: Settings, guidance: str) -> Settings:
        return settings | ({"guided": False, "guidance_rescale": 0.0} if guidance == "off" else {"detached": True})

    def can_encode(self, pipeline: Any, side: str, inputs: dict[str, Any]) -> bool:
        return any(getattr(pipeline, name, None) is not None for name in ("text_encoder", "text_encoder_2"))

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = self.side("", request, group, settings, cached)
        if settings["guided"]:
            conditioning |= self.side(NEGATIVE, request, group, settings, cached)
        return conditioning

    def side(
        self, side: str, request: Request, group: int, settings: Settings, cached: Cached, **more: Any
    ) -> Conditioning:
        inputs = {**(request.inputs or {}), "prompt": request.prompts}
        if f"{side}prompt_embeds" in inputs:
            names = [side + name for name in (*self.embeddings, *self.optional_embeddings) if side + name in inputs]
            return {name: of_group(inputs[name], group).detach().to("cpu", copy=True) for name in names}
        texts = {name: of_group(inputs.get(side + name), group) for name in self.texts}
        options = {name: settings[name] for name in self.encoding}
        if side and "clip_skip" in options:
            options["clip_skip"] = None  # as in the stock pipelines
        encoded = cached(self.encode, **texts | {"prompt": texts["prompt"] or ""}, **options, **more)
        return {side + name: tensor[0] for name, tensor in encoded.items()}


def of_group(value: Any, group: int) -> Any:
    """One prompt's entry, of a value that is given either for each prompt or once for all."""
    if value is None or isinstance(value, str):
        return value
    return value[group if len(value) > 1 else 0]


def _check_per_prompt(name: str, value: Any, groups: int, tensor: bool) -> None:
    if tensor:
        dims = 2 if "pooled" in name or name.endswith("mask") else 3
        if not isinstance(value, Tensor) or value.dim() != dims:
            raise ValueError(f"{name} must be a tensor of {dims} dimensions, the first for the prompts")
    elif isinstance(value, str):
        return
    elif not isinstance(value, Sequence) or not all(isinstance(text, str) for text in value):
        raise ValueError(f"{name} must be a string or a list of them, not {value!r}")
    if len(value) not in (1, groups):
        raise ValueError(f"{name} has {len(value)} entries for {groups} prompts")


def scale_guidance(family: TextFamily, pipeline: Any, request: Request, default: float) -> Settings:
    """For pipelines in which `guidance_scale` above 1 means classifier-free guidance."""
    scale = default if request.guidance_scale is None else request.guidance_scale
    return {"guidance_scale": scale, **family.text_settings(pipeline, request, scale > 1, "guidance_scale above 1")}


def true_guidance(family: TextFamily, pipeline: Any, request: Request, embedded: float | None, true: float) -> Settings:
    """For those whose model takes `guidance_scale` as an input; `true_cfg_scale` is then classifier-free guidance."""
    inputs = request.inputs or {}
    scale = request.guidance_scale
    if pipeline.transformer.config.guidance_embeds:
        if (scale := embedded if scale is None else scale) is None:
            raise ValueError("this model is guidance-distilled, and needs a guidance_scale")
    elif scale is not None and scale > 1:
        raise ValueError(
            "guidance_scale would be ignored, as this model is not guidance-distilled; "
            "for classifier-free guidance put true_cfg_scale and negative_prompt in inputs"
        )
    else:
        scale = None
    true = check_float("true_cfg_scale", inputs.get("true_cfg_scale", true))
    negative = "negative_prompt" in inputs or "negative_prompt_embeds" in inputs
    if true > 1 and not negative and "true_cfg_scale" in inputs:
        raise ValueError('true_cfg_scale would be ignored: it needs a negative_prompt, even if only " "')
    texts = family.text_settings(
        pipeline, request, true > 1 and negative, "true_cfg_scale above 1 and a negative_prompt"
    )
    return {"guidance_scale": scale, "true_cfg_scale": true, **texts}


def guide(run: Callable[[str], Tensor], settings: Settings, scale: float) -> Tensor:
    """Classifier-free guidance. `run` gives one side's prediction, by the prefix of its conditioning's names."""
    positive = run("")
    if not settings["guided"]:
        return positive
    if settings.get("detached"):
        with torch.no_grad():
            negative = run(NEGATIVE).detach()
    else:
        negative = run(NEGATIVE)
    return negative + scale * (positive - negative)


def both_sides(conditioning: Conditioning, name: str, guided: bool) -> Tensor:
    """Classifier-free guidance in one pass: the negative half, then the positive."""
    return torch.cat([conditioning[NEGATIVE + name], conditioning[name]]) if guided else conditioning[name]


def explicit_sigmas(request: Request) -> list[float] | None:
    given = (request.inputs or {}).get("sigmas")
    if given is None:
        return None
    sigmas = [float(sigma) for sigma in given]
    if len(sigmas) != request.steps or not all(1 >= one > then for one, then in itertools.pairwise([*sigmas, 0])):
        raise ValueError(f"sigmas must be {request.steps} falling numbers in (0, 1], one for each step, not {sigmas}")
    return sigmas


def resolution_shift(scheduler: Any, tokens: int) -> float:
    """The `mu` by which larger images spend longer at high noise: linear in the number of tokens."""
    get = scheduler.config.get
    slope = (get("max_shift", 1.15) - get("base_shift", 0.5)) / (
        get("max_image_seq_len", 4096) - get("base_image_seq_len", 256)
    )
    return tokens * slope + (get("base_shift", 0.5) - slope * get("base_image_seq_len", 256))
