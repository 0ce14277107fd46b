"""FLUX.1 dev, schnell and Kontext. Latents are packed into tokens of 2 × 2.

In Kontext an input image joins the latents as extra tokens, and `max_area` sets how large the output is.
"""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lora.validation import check_bool, check_int
from rollout.families import ip_adapter
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.inputs import Picture, as_rgb, prompt_pictures
from rollout.families.packed import PackedFamily
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_IMAGE_PROMPTS = tuple(side + name for side in ("", NEGATIVE) for name in ip_adapter.INPUTS)


class Flux(PackedFamily):
    """FLUX.1 dev and schnell, with any IP-Adapters."""

    name = "flux"
    pipelines: ClassVar[tuple[str, ...]] = ("FluxPipeline",)
    texts = ("prompt", "prompt_2")
    embeddings = ("prompt_embeds", "pooled_prompt_embeds")
    encoding: ClassVar = {"max_sequence_length": 512}
    options: ClassVar[tuple[str, ...]] = ("sigmas", "true_cfg_scale", *_IMAGE_PROMPTS)
    solvers_choose_sigmas = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        guidance = self.true_guidance(pipeline, request, embedded=3.5, true=1.0)
        adapters = ip_adapter.count(pipeline.transformer)
        given = [ip_adapter.check(pipeline, request, adapters, side=side) for side in ("", NEGATIVE)]
        ip_adapter.check_needed(adapters, any(given))
        return self.grid_settings(pipeline, request) | guidance

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        embeds, pooled, _ = pipeline.encode_prompt(**arguments)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        adapters = ip_adapter.count(pipeline.transformer)
        if adapters:
            inputs = request.inputs or {}
            black = [np.zeros((settings["width"], settings["height"], 3), np.uint8)] * adapters  # as stock has it
            for side in ("", NEGATIVE) if settings["guided"] else ("",):
                if side + ip_adapter.EMBEDS in inputs:
                    embeddings = ip_adapter.named(inputs[side + ip_adapter.EMBEDS])
                else:
                    embeddings = cached(_encode_image_prompt, image=inputs.get(side + ip_adapter.IMAGE, black))
                conditioning |= ip_adapter.of_prompt(embeddings, group, (side,))
        return conditioning

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        tokens, grids = self.with_images(latents.to(dtype), conditioning, settings)
        shared = {
            "hidden_states": tokens,
            "timestep": denoisers.upload(timesteps.to(dtype) / 1000),
            "guidance": self.embedded_guidance(latents, settings),
            "img_ids": denoisers.upload(self.positions(grids).to(dtype)),
        }

        def run(side: str) -> Tensor:
            embeds = conditioning[f"{side}prompt_embeds"].to(dtype)
            images = [conditioning[side + name].to(dtype) for name in ip_adapter.names(conditioning)]
            return denoisers(
                "transformer",
                encoder_hidden_states=embeds,
                pooled_projections=conditioning[f"{side}pooled_prompt_embeds"].to(dtype),
                txt_ids=embeds.new_zeros(embeds.shape[1], 3),
                joint_attention_kwargs={ip_adapter.EMBEDS: images} if images else None,
                **shared,
            )[:, : latents.shape[1]]

        return self.guide(run, settings, settings["true_cfg_scale"])

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, self.unpacked(pipeline, latents, settings))


class FluxKontext(Flux):
    """FLUX.1 Kontext. `image` is optional: one for all the prompts, or a list with one for each."""

    name = "flux-kontext"
    pipelines = ("FluxKontextPipeline",)
    options = (*Flux.options, "image", "max_area", "_auto_resize")
    request_settings = (*Flux.request_settings, "_auto_resize")
    solvers_choose_sigmas = False

    def settings(self, pipeline: Any, request: Request) -> Settings:
        inputs = request.inputs or {}
        auto_resize = check_bool("_auto_resize", inputs.get("_auto_resize", True))
        if "image" in inputs:
            for group in range(request.groups):
                _image(pipeline, request, group)
        height, width = self._output_size(pipeline, request)
        sized = dataclasses.replace(request, height=height, width=width)
        return super().settings(pipeline, sized) | {"_auto_resize": auto_resize}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        if "image" in (request.inputs or {}):
            image = _image(pipeline, request, group)
            conditioning |= cached(self._encode_image, image=image, auto_resize=settings["_auto_resize"])
        return conditioning

    def stock_image(self, request: Request, group: int, name: str) -> Any:
        return prompt_pictures(request, group, name)[0]

    def _output_size(self, pipeline: Any, request: Request) -> tuple[int, int]:
        """Return the output's size. As in stock, `height` and `width` give only its shape, and the image has no say."""
        area = check_int("max_area", (request.inputs or {}).get("max_area", 1024 * 1024), 1)
        asked = self.image_size(request, self.default_size(pipeline, request), 1)
        ratio = asked["width"] / asked["height"]
        token = 2 * pipeline.vae_scale_factor
        height, width = (round(square**0.5) // token * token for square in (area / ratio, area * ratio))
        if not height or not width:
            raise ValueError(f"max_area={area} leaves a side of under {token} pixels at this aspect ratio; raise it")
        return height, width

    def _encode_image(self, pipeline: Any, image: Picture, auto_resize: bool) -> Conditioning:
        latents = image if _is_latents(pipeline, image) else _through_vae(pipeline, image, auto_resize)
        assert isinstance(latents, Tensor)
        grid = [size // 2 for size in latents.shape[2:]]
        tokens = pipeline._pack_latents(latents.contiguous(), *latents.shape)[0]
        return {"image_latents": tokens, "host_image_grids": torch.tensor([grid])}


def _encode_image_prompt(pipeline: Any, image: Any) -> Conditioning:
    return ip_adapter.named(pipeline.prepare_ip_adapter_image_embeds(image, None, pipeline._execution_device, 1))


def _image(pipeline: Any, request: Request, group: int) -> Picture:
    """Return that prompt's image in RGB, or its latents, which the stock pipeline takes in its place."""
    (image,) = prompt_pictures(request, group)
    height, width = image.shape[2:] if isinstance(image, Tensor) else (image.height, image.width)
    if _is_latents(pipeline, image):
        if height % 2 or width % 2:
            raise ValueError(f"the latents given as image must have even sides, not {width} × {height}")
        return image
    image = as_rgb(image)
    token = 2 * pipeline.vae_scale_factor
    if min(height, width) < token:
        raise ValueError(f"image must be at least {token} pixels on each side, not {width} × {height}")
    return image


def _is_latents(pipeline: Any, image: Picture) -> bool:
    return isinstance(image, Tensor) and image.shape[1] == pipeline.latent_channels


def _through_vae(pipeline: Any, image: Picture, auto_resize: bool) -> Tensor:
    from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

    height, width = pipeline.image_processor.get_default_height_width(image)
    if auto_resize:
        ratio = width / height
        width, height = min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda size: abs(size[0] / size[1] - ratio))
    pixels = pipeline.image_processor.preprocess(image, height, width)
    return pipeline._encode_vae_image(pixels.to(pipeline._execution_device, pipeline.vae.dtype), None)
