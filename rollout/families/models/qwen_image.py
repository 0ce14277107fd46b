"""Qwen-Image, Edit and Edit-Plus. Latents are packed into tokens of 2 × 2, and prompts differ in length.

An editing model's input images reach the text encoder, and join the latents as extra tokens.
"""

import importlib
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.packed import PackedFamily
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_AREA = 1024 * 1024


class QwenImage(PackedFamily):
    """Qwen-Image, whose guided prediction is scaled to the norm of the positive one."""

    name = "qwen-image"
    pipelines: ClassVar[tuple[str, ...]] = ("QwenImagePipeline",)
    optional_embeddings = ("prompt_embeds_mask",)
    encoding: ClassVar[dict[str, Any]] = {"max_sequence_length": 512}
    options: ClassVar[tuple[str, ...]] = ("sigmas", "true_cfg_scale")
    unequal_prompts = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        guidance = self.true_guidance(pipeline, request, embedded=None, true=4.0)
        return self.grid_settings(pipeline, request) | guidance

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        return {"prompt_embeds": pipeline.encode_prompt(**arguments)[0]}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        return {name: tensor[: settings["max_sequence_length"]] for name, tensor in conditioning.items()}

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        tokens, grids = self.with_images(latents.to(dtype), conditioning, settings)

        def run(side: str) -> Tensor:
            with self.padded_text(conditioning, side, dtype, tokens.shape[1]) as (embeds, mask):
                return denoisers(
                    "transformer",
                    hidden_states=tokens,
                    timestep=denoisers.upload(timesteps.to(dtype) / 1000),
                    guidance=self.embedded_guidance(latents, settings),
                    encoder_hidden_states=embeds,
                    encoder_hidden_states_mask=mask,
                    img_shapes=[[(1, *grid) for grid in grids]] * len(latents),
                )[:, : latents.shape[1]]

        positive = run("")
        if not settings["guided"]:
            return positive
        guided = self.guide(lambda side: run(side) if side else positive, settings, settings["true_cfg_scale"])
        return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_per_channel(pipeline.vae, self.unpacked(pipeline, latents, settings))[:, :, 0]


class QwenImageEdit(QwenImage):
    """Qwen-Image-Edit. `image` is one for all the prompts, or a list with one for each."""

    name = "qwen-image-edit"
    pipelines = ("QwenImageEditPipeline",)
    encoding: ClassVar[dict[str, Any]] = {}
    options = (*QwenImage.options, "image")
    unused = ("max_sequence_length",)
    _stock_module = "pipeline_qwenimage_edit"

    def default_size(self, pipeline: Any, request: Request) -> tuple[int, int]:
        sizes = {self._fit(images[-1], _AREA) for images in self.images(request)}
        if len(sizes) > 1 and not (request.height and request.width):
            raise ValueError("the input images differ in aspect ratio, so the request needs a height and a width")
        return sizes.pop()

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        images = [image.convert("RGB") for image in self.prompt_images(request, group)]
        conditioning = dict(cached(self._encode_images, images=images))
        for side in ("", NEGATIVE) if settings["guided"] else ("",):
            conditioning |= self.side(side, request, group, settings, cached, images=images)
        return conditioning

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        resized = [
            pipeline.image_processor.resize(one, *self._fit(one, self._areas()[0])) for one in arguments.pop("images")
        ]
        return super().encode(pipeline, image=resized, **arguments)

    def _encode_images(self, pipeline: Any, images: list[Image]) -> Conditioning:
        tokens, grids = [], []
        for image in images:
            pixels = pipeline.image_processor.preprocess(image, *self._fit(image, self._areas()[1])).unsqueeze(2)
            latents = pipeline._encode_vae_image(pixels.to(pipeline._execution_device, pipeline.vae.dtype), None)
            _, channels, _, height, width = latents.shape
            tokens.append(pipeline._pack_latents(latents, 1, channels, height, width)[0])
            grids.append((height // 2, width // 2))
        return {"image_latents": torch.cat(tokens), "host_image_grids": torch.tensor(grids)}

    def _stock(self) -> Any:
        return importlib.import_module(f"diffusers.pipelines.qwenimage.{self._stock_module}")

    def _areas(self) -> tuple[int, int]:
        """Return the areas to which the stock pipeline resizes an input, for the text encoder and for the VAE."""
        return _AREA, _AREA

    def _fit(self, image: Image, area: int) -> tuple[int, int]:
        width, height, *_ = self._stock().calculate_dimensions(area, image.width / image.height)
        return height, width


class QwenImageEditPlus(QwenImageEdit):
    """Qwen-Image-Edit-Plus. `image` is an image or a list, for all the prompts; or a list of lists, one for each."""

    name = "qwen-image-edit-plus"
    pipelines = ("QwenImageEditPlusPipeline",)
    _stock_module = "pipeline_qwenimage_edit_plus"
    several_images = True

    def _areas(self) -> tuple[int, int]:
        return self._stock().CONDITION_IMAGE_SIZE, self._stock().VAE_IMAGE_SIZE
