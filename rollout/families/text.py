"""What text-conditioned families share: prompts or embeddings, each with a negative twin, and decoding."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lora.validation import check_float, check_int
from rollout.families import guidance, sizes
from rollout.families.family import Cached, Family, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.inputs import as_pil, check_embeddings, check_texts, entry_for_prompt, prompt_pictures, warn_once
from rollout.request import Request
from rollout.sampling import invariance
from rollout.sampling.spec import Conditioning

_RAGGED = ("prompt_embeds", "negative_prompt_embeds")  # padded in a batch, with `unequal_prompts`


def decode_scaled(vae: Any, latents: Tensor) -> Tensor:
    """Decode `latents` with a `vae` that has one scale, and perhaps one shift."""
    latents = latents / vae.config.scaling_factor + (vae.config.get("shift_factor") or 0.0)
    return vae.decode(latents.to(vae.dtype), return_dict=False)[0]


def decode_per_channel(vae: Any, latents: Tensor, scaling: float = 1.0) -> Tensor:
    """Decode `latents`, divided by `scaling`, with a `vae` that has a mean and deviation for each channel."""
    mean, deviation = (
        torch.tensor(values).view(-1, *[1] * (latents.dim() - 2)).to(latents.device)
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )
    try:
        return vae.decode((latents * deviation / scaling + mean).to(vae.dtype), return_dict=False)[0]
    finally:
        if hasattr(vae, "clear_cache"):
            vae.clear_cache()  # a causal VAE that fails halfway keeps its frames on the device


class TextFamily(Family):
    """A family whose model takes prompts. docs/new-family.md is its guide.

    A subclass writes `settings`, `latent_shape`, `schedule`, `encode`, `predict` and `decode`. Its settings include
    those of `scale_guidance`, `true_guidance` or `text_settings`. A "side" is "" or "negative_".
    """

    texts: ClassVar[tuple[str, ...]] = ("prompt",)
    embeddings: ClassVar[tuple[str, ...]] = ("prompt_embeds",)  # what `encode` gives, and a request may give instead
    optional_embeddings: ClassVar[tuple[str, ...]] = ()
    widths: ClassVar[dict[str, str]] = {}  # for each embedding, the entry of the denoiser's config that has its width
    encoding: ClassVar[dict[str, Any]] = {}  # inputs that go to `encode`, with their defaults
    options: ClassVar[tuple[str, ...]] = ()  # its other inputs
    unequal_prompts: ClassVar[bool] = False  # `prompt_embeds` differ in length, and are padded in a batch
    several_images: ClassVar[bool] = False  # a prompt may have more than one
    request_settings: ClassVar[tuple[str, ...]] = ("sigmas", "mu", "clip_skip", "max_sequence_length")

    image_size = staticmethod(sizes.image_size)
    frame_count = staticmethod(sizes.frame_count)
    explicit_sigmas = staticmethod(sizes.explicit_sigmas)
    resolution_shift = staticmethod(sizes.resolution_shift)
    guide = staticmethod(guidance.guide)
    both_sides = staticmethod(guidance.both_sides)
    decode_scaled = staticmethod(decode_scaled)
    decode_per_channel = staticmethod(decode_per_channel)

    def __init_subclass__(cls) -> None:
        for name in ("texts", "embeddings", "optional_embeddings", "options"):
            if isinstance(getattr(cls, name), str):
                raise TypeError(f"{cls.__name__}.{name} must be a tuple of names, not a string; is a comma missing?")
        sided = (*cls.texts, *cls.embeddings, *cls.optional_embeddings)
        cls.inputs = (*sided[1:], *(NEGATIVE + name for name in sided), *cls.encoding, *cls.options)

    @abstractmethod
    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        """Return one prompt's embeddings, as a batch of one. `arguments` are its `texts` and the `encoding` inputs."""

    def text_settings(self, pipeline: Any, request: Request, guided: bool, needs: str) -> Settings:
        """Check the prompts and embeddings, and return "guided" and the `encoding` inputs as settings.

        `guided` says if there is a negative pass. `needs` names what turns that on, for the warning about a negative
        prompt that does nothing.
        """
        inputs = dict(request.inputs or {})
        if request.prompts:
            inputs["prompt"] = request.prompts
        if not guided and any(name.startswith("negative_prompt") for name in inputs):
            warn_once(f"the negative prompt does nothing: it needs {needs}")
        if "prompt" not in inputs and "prompt_embeds" not in inputs:
            raise ValueError(f"{self.name} needs prompts, or prompt_embeds in inputs")
        for side in ("", NEGATIVE) if guided else ("",):
            texts = [side + name for name in self.texts if side + name in inputs]
            if self._given(side, request):
                self._check_embeddings(pipeline, request, side)
                unread = [name for name in texts if name != "prompt"]  # prompts still label the samples
                if unread:
                    warn_once(f"{unread[0]} does nothing beside {side}prompt_embeds")
            elif not self.can_encode(pipeline, side, inputs):
                raise ValueError(f"this pipeline has no text encoder, so it needs {side}prompt_embeds in inputs")
            for name in texts:
                check_texts(name, inputs[name], request.groups)
        settings = {name: inputs.get(name, default) for name, default in self.encoding.items()}
        for name, least in (("max_sequence_length", 1), ("clip_skip", None)):
            if settings.get(name) is not None:
                settings[name] = check_int(name, settings[name], least)
        if settings.get("clip_skip") and pipeline.text_encoder is not None:
            layers = pipeline.text_encoder.config.num_hidden_layers
            if abs(settings["clip_skip"]) >= layers:
                raise ValueError(f"clip_skip must be below the encoder's {layers} layers, not {settings['clip_skip']}")
        return {"guided": guided, **settings}

    def embedding_widths(self, pipeline: Any) -> dict[str, int | None]:
        """Return the last dimension that each embedding must have, where it is known."""
        if not self.widths:
            return {}
        config = self.denoiser_config(pipeline)
        return {name: getattr(config, entry, None) for name, entry in self.widths.items()}

    def denoiser_config(self, pipeline: Any) -> Any:
        """Return the config of the first denoiser that the pipeline has."""
        models = (getattr(pipeline, name, None) for name in self.denoisers)
        return next(model.config for model in models if model is not None)

    def scale_guidance(self, pipeline: Any, request: Request, default: float) -> Settings:
        """Return `text_settings` where a `guidance_scale` above 1 is classifier-free. `default` is the stock scale."""
        scale = default if request.guidance_scale is None else request.guidance_scale
        return {"guidance_scale": scale, **self.text_settings(pipeline, request, scale > 1, "guidance_scale above 1")}

    def true_guidance(self, pipeline: Any, request: Request, embedded: float | None, true: float) -> Settings:
        """Return `text_settings` where the model takes `guidance_scale` as an input.

        `true_cfg_scale` is then classifier-free guidance. `embedded` and `true` are the defaults of the two scales.
        """
        inputs = request.inputs or {}
        scale = request.guidance_scale
        if pipeline.transformer.config.guidance_embeds:
            scale = embedded if scale is None else scale
            if scale is None:
                raise ValueError("this model is guidance-distilled, and needs a guidance_scale")
        else:
            if scale is not None and scale > 1:
                warn_once("guidance_scale does nothing in this model; put true_cfg_scale and negative_prompt in inputs")
            scale = None
        true = check_float("true_cfg_scale", inputs.get("true_cfg_scale", true))
        negative = "negative_prompt" in inputs or "negative_prompt_embeds" in inputs
        if true > 1 and not negative and "true_cfg_scale" in inputs:
            warn_once('true_cfg_scale does nothing: it needs a negative_prompt, even if only " "')
        guided = true > 1 and negative
        texts = self.text_settings(pipeline, request, guided, "true_cfg_scale above 1 and a negative_prompt")
        return {"guidance_scale": scale, "true_cfg_scale": true, **texts}

    def images(self, request: Request, name: str = "image") -> list[list[Image]]:
        """Return each prompt's PIL images from the input `name`: one image for all, or a list with one for each.

        With `several_images`, a list is for all the prompts, and a list of lists has one list for each.
        """
        return [self.prompt_images(request, group, name) for group in range(request.groups)]

    def prompt_images(self, request: Request, group: int, name: str = "image") -> list[Image]:
        """Return one prompt's entry of `images`. Arrays and tensors become PIL images."""
        pictures = prompt_pictures(request, group, name, several=self.several_images)
        return [as_pil(picture) for picture in pictures]

    def with_guidance(self, settings: Settings, guidance: str) -> Settings:
        """Return settings with which `guide` has the negative side "detached" or "off", as `guidance` says."""
        return settings | ({"guided": False, "guidance_rescale": 0.0} if guidance == "off" else {"detached": True})

    def can_encode(self, pipeline: Any, side: str, inputs: dict[str, Any]) -> bool:
        """Return whether a request with these `inputs` may leave out the embeddings of `side`."""
        return any(getattr(pipeline, name, None) is not None for name in ("text_encoder", "text_encoder_2"))

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        """Return the embeddings of both sides. Extend it to add a prompt's images."""
        conditioning = self.side("", request, group, settings, cached)
        if settings["guided"]:
            conditioning |= self.side(NEGATIVE, request, group, settings, cached)
        return conditioning

    def side(
        self, side: str, request: Request, group: int, settings: Settings, cached: Cached, **more: Any
    ) -> Conditioning:
        """Return the embeddings of one `side`, as given or as encoded. `more` goes to `encode`."""
        inputs = {**(request.inputs or {}), "prompt": request.prompts}
        given = self._given(side, request)
        if given:
            return {name: entry_for_prompt(inputs[name], group).detach().to("cpu", copy=True) for name in given}
        texts = {name: entry_for_prompt(inputs.get(side + name), group) for name in self.texts}
        options = {name: settings[name] for name in self.encoding}
        if side and "clip_skip" in options:
            options["clip_skip"] = None  # as in the stock pipelines
        encoded = cached(self.encode, **texts | {"prompt": texts["prompt"] or ""}, **options, **more)
        return {side + name: tensor[0] for name, tensor in encoded.items()}

    def batch_key(self, conditioning: Conditioning) -> object:
        """Return the key of `Family`, in which prompts' lengths do not count if `unequal_prompts` is set."""
        return super().batch_key(self._unpadded(conditioning))

    def collate(self, conditionings: Sequence[Conditioning]) -> Conditioning:
        """Join `conditionings` into a batch. `unequal_prompts` are padded to the longest, for `padded_text`."""
        batch = super().collate([self._unpadded(sample) for sample in conditionings])
        for name in (conditionings[0].keys() - batch.keys()).intersection(_RAGGED):
            batch[name] = pad_sequence([sample[name] for sample in conditionings], batch_first=True)
            masks = [sample.get(f"{name}_mask", torch.ones(len(sample[name]))).bool() for sample in conditionings]
            mask = pad_sequence(masks, batch_first=True)
            if not mask.all():  # without a mask, attention has faster kernels
                batch[f"host_{name}_mask"] = mask
        return batch

    @staticmethod
    def padded_text(
        conditioning: Conditioning, side: str, dtype: torch.dtype, others: int
    ) -> contextlib.AbstractContextManager[tuple[Tensor, Tensor | None]]:
        """Return a context that gives the embeddings of `side`, in `dtype`, and their mask. Call the denoiser in it.

        Padding then changes no bit of a batch-invariant sample. The mask is None if there is no padding. The text is
        attended to by itself, or followed by `others` tokens in joint attention.
        """
        name = f"{side}prompt_embeds"
        return invariance.padded_text(conditioning[name].to(dtype), conditioning.get(f"host_{name}_mask"), others)

    def stock_arguments(self, pipeline: Any, request: Request, group: int, latents: Tensor) -> dict[str, Any]:
        """Return the stock call's arguments, with that prompt's own texts, embeddings and images."""
        arguments = super().stock_arguments(pipeline, request, group, latents)
        for side in ("", NEGATIVE):
            texts = [side + name for name in self.texts if side + name in arguments]
            given = self._given(side, request)
            for name in texts:
                arguments[name] = None if given else entry_for_prompt(arguments[name], group)
            arguments |= {name: entry_for_prompt(arguments[name], group)[None] for name in given}
        for name in arguments:
            if name.endswith("image") and "ip_adapter" not in name:
                arguments[name] = self.stock_image(request, group, name)
        return arguments

    def stock_image(self, request: Request, group: int, name: str) -> Any:
        """Return one prompt's images from the input `name` as the stock pipeline takes them, for `check_family`."""
        own = self.prompt_images(request, group, name)
        return own if self.several_images else own[0]

    def _check_embeddings(self, pipeline: Any, request: Request, side: str) -> None:
        inputs = request.inputs or {}
        given = self._given(side, request)
        missing = [side + name for name in self.embeddings if side + name not in inputs]
        if missing:
            raise ValueError(f"{given[0]} needs {missing[0]} beside it")
        widths = self.embedding_widths(pipeline)
        for name in given:
            check_embeddings(name, inputs[name], request.groups, widths.get(name.removeprefix(side)))
        for mask in given:
            embeds = mask.replace("attention_mask", "embeds").replace("_mask", "")
            if embeds in given and inputs[mask].shape[1] != inputs[embeds].shape[1]:
                raise ValueError(f"{mask} must be as long as {embeds}, which has {inputs[embeds].shape[1]} tokens")

    def _given(self, side: str, request: Request) -> list[str]:
        """Return the names of that side's embeddings that the request has in its inputs."""
        names = [side + name for name in (*self.embeddings, *self.optional_embeddings)]
        return [name for name in names if name in (request.inputs or {})]

    def _unpadded(self, conditioning: Conditioning) -> Conditioning:
        padded = _RAGGED if self.unequal_prompts else ()
        return {name: one for name, one in conditioning.items() if name.removesuffix("_mask") not in padded}
