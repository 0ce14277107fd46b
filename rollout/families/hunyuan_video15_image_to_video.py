"""HunyuanVideo 1.5, image to video. The image's aspect ratio and the model's `target_size` decide the video's size."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.hunyuan_video15 import HunyuanVideo15
from rollout.request import Request
from rollout.sampling.spec import Conditioning


class HunyuanVideo15ImageToVideo(HunyuanVideo15):
    """`image` is one for all the prompts, or a list with one for each."""

    name = "hunyuan-video-1.5-image-to-video"
    pipelines = ("HunyuanVideo15ImageToVideoPipeline",)
    options = (*HunyuanVideo15.options, "image")

    def settings(self, pipeline: Any, request: Request) -> Settings:
        settings = super().settings(pipeline, request)
        if not pipeline.transformer.config.use_meanflow:
            return settings | {"step_ends": None}
        return settings | {"step_ends": [*self.schedule(pipeline, request.steps, settings).timesteps[1:], 0.0]}

    def takes_tail(self, settings: Settings) -> bool:
        return not settings["step_ends"]

    def default_size(self, pipeline: Any, request: Request) -> tuple[int, int]:
        for name in ("height", "width"):
            if getattr(request, name) is not None:
                raise ValueError(f"{name} would be ignored: the size follows from the image and pipeline.target_size")
        fit = pipeline.video_processor.calculate_default_height_width
        sizes = {fit(image.height, image.width, pipeline.target_size) for (image,) in self.images(request)}
        if len(sizes) > 1:
            raise ValueError(f"the images give videos of the sizes {sorted(sizes)}; make a request for each size")
        return sizes.pop()

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        (image,) = self.prompt_images(request, group)
        encoded = cached(self._encode_image, image=image, height=settings["height"], width=settings["width"])
        return encoded | super().condition(pipeline, request, group, settings, cached)

    def shared_inputs(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> dict[str, Tensor]:
        video = functional.pad(conditioning["first_frame"].float(), (0, 0, 0, 0, 0, latents.shape[2] - 1))
        inputs = {
            "hidden_states": torch.cat([latents, video], dim=1),
            "timestep": denoisers.upload(timesteps),
            "image_embeds": conditioning["image_embeds"],
        }
        if ends := settings["step_ends"]:  # a step-distilled model gives its mean velocity until the next timestep
            following = [next((end for end in ends if end < timestep), 0.0) for timestep in timesteps.tolist()]
            inputs["timestep_r"] = denoisers.upload(torch.tensor(following, device="cpu"))
        return inputs

    def _encode_image(self, pipeline: Any, image: Image, height: int, width: int) -> Conditioning:
        """The "first_frame" is the image's latents, and then their mask."""
        image = pipeline.video_processor.resize(image, height=height, width=width, resize_mode="crop")
        options = {"batch_size": 1, "device": pipeline._execution_device, "dtype": pipeline.transformer.dtype}
        embeds = pipeline.encode_image(image, **options)
        one_frame = torch.empty(1, *self.latent_shape(pipeline, {"num_frames": 1, "height": height, "width": width}))
        parts = pipeline.prepare_cond_latents_and_mask(one_frame, image, height=height, width=width, **options)
        return {"image_embeds": embeds[0], "first_frame": torch.cat(parts, dim=1)[0]}
