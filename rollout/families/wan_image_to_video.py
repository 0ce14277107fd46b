"""Wan image to video. The image joins the latents as further channels, or in 2.2 5B stands in for their first frame."""

from typing import Any

from rollout.families import input_images
from rollout.families.family import Settings
from rollout.families.wan import Wan
from rollout.request import Request
from rollout.sampling.spec import Conditioning


class WanImageToVideo(Wan):
    """`image` and `last_image` are each one for all the prompts, or a list with one for each."""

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
        return input_images.of_prompt(request, group, name)[0]
