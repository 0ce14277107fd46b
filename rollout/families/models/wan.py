"""Wan 2.1 and 2.2, from text or from an image. In 2.2 a second transformer takes over below a boundary timestep.

Every model sees an image through the VAE, and 2.1 through CLIP too. Its latents join the video's as further channels.
In the 5B model, which is published as a text-to-video pipeline, they stand in for the first latent frame instead.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lora.validation import check_float
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.inputs import Picture, as_rgb, entry_for_prompt, prompt_pictures, warn_once
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

_TEXT_TOKENS = 512  # beside CLIP's tokens, the model takes the last so many as the text


class Wan(TextFamily):
    """Wan from text, and the 5B model from an optional `image` too."""

    name = "wan"
    pipelines: ClassVar[tuple[str, ...]] = ("WanPipeline",)
    denoisers = ("transformer", "transformer_2")
    encoding: ClassVar = {"max_sequence_length": 512}
    widths: ClassVar = {"prompt_embeds": "text_dim"}
    options: ClassVar[tuple[str, ...]] = ("num_frames", "guidance_scale_2", "sigmas")
    unused = ("attention_kwargs",)  # but for their scale, the stock model drops them
    decodes_batches = True
    noise_dtype = torch.float32

    def inputs_of(self, pipeline: Any) -> tuple[str, ...]:
        return (*self.inputs, "image") if pipeline.config.expand_timesteps else self.inputs

    def settings(self, pipeline: Any, request: Request) -> Settings:
        inputs = request.inputs or {}
        _, *patch = self.denoiser_config(pipeline).patch_size
        multiples = pipeline.vae_scale_factor_spatial * patch[0], pipeline.vae_scale_factor_spatial * patch[1]
        settings = self.image_size(request, (480, 832), multiples, rounded=True)
        settings |= self.scale_guidance(pipeline, request, 5.0)
        ratio = pipeline.config.boundary_ratio
        if "guidance_scale_2" in inputs and ratio is None:
            raise ValueError("guidance_scale_2 would be ignored: it needs a transformer_2")
        second = check_float("guidance_scale_2", inputs.get("guidance_scale_2", settings["guidance_scale"]))
        if second > 1 and not settings["guided"]:
            warn_once("guidance_scale_2 does nothing: it needs guidance_scale above 1")
        settings |= {
            "num_frames": self.frame_count(request, 81, pipeline.vae_scale_factor_temporal, lead=0),
            "sigmas": self.explicit_sigmas(request),
            "boundary": None if ratio is None else ratio * pipeline.scheduler.config.num_train_timesteps,
            "guidance_scale_2": second if settings["guided"] else settings["guidance_scale"],
            "timestep_patch": patch if pipeline.config.expand_timesteps else None,
        }
        if self.has_image(request):
            _check_images(pipeline, request, settings)
        return settings

    def has_image(self, request: Request) -> bool:
        """Return whether the request's videos begin with an image."""
        return "image" in (request.inputs or {})

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        """Return the shape of one sample's latents. Refuse a size that is past the model's rotary table."""
        config = self.denoiser_config(pipeline)
        time, space = pipeline.vae_scale_factor_temporal, pipeline.vae_scale_factor_spatial
        positions = getattr(config, "rope_max_seq_len", math.inf)
        limits = {
            "num_frames": (positions - 1) * time + 1,
            "height": positions * space * config.patch_size[1],
            "width": positions * space * config.patch_size[2],
        }
        for name, most in limits.items():
            if settings[name] > most:
                raise ValueError(f"{name} can be at most {most} for this model, not {settings[name]}")
        frames = (settings["num_frames"] - 1) // time + 1
        return config.in_channels, frames, settings["height"] // space, settings["width"] // space

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        return Schedule.flow(pipeline.scheduler, steps, sigmas=settings["sigmas"])

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        return {"prompt_embeds": pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)[0]}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        if self.has_image(request):
            conditioning |= _image_conditioning(pipeline, request, group, settings, cached)
        return conditioning

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        image = conditioning.get("image_latents")
        if image is None:
            return self._velocity(denoisers, latents, timesteps, conditioning, settings)
        if not settings["timestep_patch"]:
            return self._velocity(denoisers, torch.cat([latents, image], dim=1), timesteps, conditioning, settings)
        velocity = self._velocity(denoisers, _with_first_frame(image, latents), timesteps, conditioning, settings)
        # Nothing reads the latents' own first frame, so its steps must give the policy no ratio and no gradient.
        return _with_first_frame(torch.zeros_like(image), velocity)

    def final_latents(self, latents: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        if settings["timestep_patch"] and "image_latents" in conditioning:
            return _with_first_frame(conditioning["image_latents"], latents)
        return latents

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_per_channel(pipeline.vae, latents)

    def _velocity(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        """Return the guided velocity, from the transformer that each row's timestep belongs to."""
        routes: dict[str, list[int]] = {"transformer": [], "transformer_2": []}
        for row, timestep in enumerate(timesteps):
            late = settings["boundary"] is not None and timestep < settings["boundary"]
            routes["transformer_2" if late else "transformer"].append(row)

        def guided(name: str, rows: list[int]) -> Tensor:
            def own(batch: Tensor) -> Tensor:
                picked = batch if len(rows) == len(batch) else torch.stack([batch[row] for row in rows])
                return picked.to(denoisers.dtype(name))

            shared = {"hidden_states": own(latents), "timestep": denoisers.upload(timesteps[rows])}
            if settings["timestep_patch"]:
                shared["timestep"] = _token_timesteps(shared["timestep"], latents, conditioning, settings)
            if "image_embeds" in conditioning:
                shared["encoder_hidden_states_image"] = own(conditioning["image_embeds"]).flatten(0, 1)

            def run(side: str) -> Tensor:
                return denoisers(name, encoder_hidden_states=own(conditioning[f"{side}prompt_embeds"]), **shared)

            scale = settings["guidance_scale" if name == "transformer" else "guidance_scale_2"]
            return self.guide(run, settings, scale)

        return denoisers.routed(routes, guided)


class WanImageToVideo(Wan):
    """Wan from images. `image` and `last_image` are each one for all the prompts, or a list with one for each."""

    name = "wan-image-to-video"
    pipelines = ("WanImageToVideoPipeline",)
    options = ("num_frames", "guidance_scale_2", "image", "last_image", "image_embeds")

    def inputs_of(self, pipeline: Any) -> tuple[str, ...]:
        return self.inputs

    def has_image(self, request: Request) -> bool:
        return True

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        return pipeline.vae.config.z_dim, *super().latent_shape(pipeline, settings)[1:]

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        try:
            return super().encode(pipeline, **arguments)
        except NameError as error:  # diffusers imports it only if it is there, and then uses it regardless
            if error.name != "ftfy":
                raise
            raise ImportError("Wan image to video cleans its prompts with ftfy; run `pip install ftfy`") from None

    def stock_image(self, request: Request, group: int, name: str) -> Any:
        return prompt_pictures(request, group, name)[0]


def _token_timesteps(timesteps: Tensor, latents: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
    """Return a timestep for each token, frame after frame, as the 5B model takes them."""
    tokens = latents[0, 0].numel() // math.prod(settings["timestep_patch"])
    per_token = timesteps.float()[:, None].expand(-1, tokens)
    if "image_latents" in conditioning:
        per_token = per_token.clone()
        per_token[:, : tokens // latents.shape[2]] = 0  # the image has no noise
    return per_token


def _with_first_frame(frame: Tensor, video: Tensor) -> Tensor:
    return torch.cat([frame, video[..., 1:, :, :]], dim=-3)


def _check_images(pipeline: Any, request: Request, settings: Settings) -> None:
    inputs = request.inputs or {}
    for group in range(request.groups):
        images = _images_of_prompt(pipeline, request, group)
    if "last_image" in inputs and len(images) == 1:
        warn_once("last_image does nothing: a model with expand_timesteps takes only a first frame")
    if settings["num_frames"] == 1 and (len(images) == 2 or pipeline.config.expand_timesteps):
        raise ValueError("num_frames must be above 1, or there is no frame to make but those that are given")
    if _has_clip(pipeline):
        _check_for_clip(pipeline, request, settings, len(images))
    elif "image_embeds" in inputs:
        raise ValueError("image_embeds would be ignored: only Wan 2.1 takes CLIP's embeddings")


def _image_conditioning(
    pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
) -> Conditioning:
    images = _images_of_prompt(pipeline, request, group)
    size = {name: settings[name] for name in ("height", "width", "num_frames")}
    conditioning = cached(_encode_with_vae, images=images, **size)
    given = (request.inputs or {}).get("image_embeds")
    if given is not None:
        own = entry_for_prompt(given.unflatten(0, (-1, len(images))), group)
        return conditioning | {"image_embeds": own.detach().to("cpu", copy=True)}
    return conditioning | cached(_encode_with_clip, images=images) if _has_clip(pipeline) else conditioning


def _images_of_prompt(pipeline: Any, request: Request, group: int) -> list[Picture]:
    """Return a prompt's `image`, and any `last_image` that the model takes."""
    has_last = "last_image" in (request.inputs or {}) and not pipeline.config.expand_timesteps
    names = ("image", "last_image") if has_last else ("image",)
    return [as_rgb(prompt_pictures(request, group, name)[0]) for name in names]


def _has_clip(pipeline: Any) -> bool:
    return pipeline.transformer is not None and pipeline.transformer.config.image_dim is not None


def _check_for_clip(pipeline: Any, request: Request, settings: Settings, images: int) -> None:
    inputs = request.inputs or {}
    config = pipeline.transformer.config
    if images == 1 and config.pos_embed_seq_len is not None:
        raise ValueError("this is a first-and-last-frame model, so it needs last_image in inputs")
    if images == 2 and config.pos_embed_seq_len is None:
        raise ValueError("last_image needs Wan 2.1's first-and-last-frame model (FLF2V), or Wan 2.2 A14B")
    for given in ("prompt_embeds", "negative_prompt_embeds")[: 1 + settings["guided"]]:
        name = given if given in inputs else "max_sequence_length"
        length = inputs[name].shape[1] if given in inputs else settings[name]
        if length != _TEXT_TOKENS:
            raise ValueError(f"{name} must give {_TEXT_TOKENS} tokens, not {length}: so Wan 2.1 tells text from image")
    if "image_embeds" not in inputs:
        if pipeline.image_encoder is None or pipeline.image_processor is None:
            raise ValueError("this pipeline has no image encoder, so it needs image_embeds in inputs, beside image")
        return
    embeds = inputs["image_embeds"]
    if not isinstance(embeds, Tensor) or embeds.dim() != 3 or len(embeds) not in (images, images * request.groups):
        raise ValueError(
            f"image_embeds must be a tensor of 3 dimensions, with {images} entries for all the prompts or for each"
        )
    if embeds.shape[2] != config.image_dim:
        raise ValueError(f"image_embeds must be {config.image_dim} wide for this model, not {embeds.shape[2]}")


def _encode_with_vae(pipeline: Any, images: list[Picture], height: int, width: int, num_frames: int) -> Conditioning:
    from diffusers import WanImageToVideoPipeline

    device = pipeline._execution_device
    first, *last = (pipeline.video_processor.preprocess(image, height, width).to(device) for image in images)
    try:
        prepared = WanImageToVideoPipeline.prepare_latents(  # the 5B model's WanPipeline has all that this reads
            pipeline,
            first,
            batch_size=1,
            height=height,
            width=width,
            num_frames=num_frames,
            dtype=torch.float32,
            device=device,
            latents=torch.empty(0),  # or it would draw some
            last_image=last[0] if last else None,
        )
    finally:
        pipeline.vae.clear_cache()  # if it fails halfway, it keeps its frames on the device
    return {"image_latents": prepared[1][0]}


def _encode_with_clip(pipeline: Any, images: list[Picture]) -> Conditioning:
    return {"image_embeds": pipeline.encode_image([one[0] if isinstance(one, Tensor) else one for one in images])}
