"""Wan 2.1 and 2.2, text to video. In 2.2 a second transformer takes over below a boundary timestep."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.family import Settings
from rollout.families.text import TextFamily
from rollout.request import Request, check_float
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class Wan(TextFamily):
    name = "wan"
    pipelines: ClassVar[tuple[str, ...]] = ("WanPipeline",)
    denoisers = ("transformer", "transformer_2")
    encoding: ClassVar = {"max_sequence_length": 512}
    options: ClassVar[tuple[str, ...]] = ("num_frames", "guidance_scale_2", "sigmas")
    decodes_batches = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        inputs = request.inputs or {}
        _, *patch = _config(pipeline).patch_size
        multiples = pipeline.vae_scale_factor_spatial * patch[0], pipeline.vae_scale_factor_spatial * patch[1]
        settings = self.image_size(request, (480, 832), multiples) | self.scale_guidance(pipeline, request, 5.0)
        frames = self.frame_count(request, 81, pipeline.vae_scale_factor_temporal)
        ratio = pipeline.config.boundary_ratio
        if "guidance_scale_2" in inputs and (ratio is None or not settings["guided"]):
            raise ValueError("guidance_scale_2 would be ignored: it needs a transformer_2, and guidance_scale above 1")
        return settings | {
            "num_frames": frames,
            "sigmas": self.explicit_sigmas(request),
            "boundary": None if ratio is None else ratio * pipeline.scheduler.config.num_train_timesteps,
            "guidance_scale_2": check_float(
                "guidance_scale_2", inputs.get("guidance_scale_2", settings["guidance_scale"])
            ),
            "timestep_patch": patch if pipeline.config.expand_timesteps else None,
        }

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        frames = (settings["num_frames"] - 1) // pipeline.vae_scale_factor_temporal + 1
        factor = pipeline.vae_scale_factor_spatial
        return _config(pipeline).in_channels, frames, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        return Schedule.flow(pipeline.scheduler, steps, sigmas=settings["sigmas"])

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        return {"prompt_embeds": pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)[0]}

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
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
                shared["timestep"] = self.token_timesteps(shared["timestep"], latents, settings)
            if "image_embeds" in conditioning:
                shared["encoder_hidden_states_image"] = own(conditioning["image_embeds"]).flatten(0, 1)

            def run(side: str) -> Tensor:
                return denoisers(name, encoder_hidden_states=own(conditioning[f"{side}prompt_embeds"]), **shared)

            return self.guide(
                run, settings, settings["guidance_scale" if name == "transformer" else "guidance_scale_2"]
            )

        return denoisers.routed(routes, guided)

    def token_timesteps(self, timesteps: Tensor, latents: Tensor, settings: Settings) -> Tensor:
        """The 5B model takes a timestep for each token, frame after frame."""
        tokens = latents[0, 0].numel() // math.prod(settings["timestep_patch"])
        return timesteps.float()[:, None].expand(-1, tokens)

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_per_channel(pipeline.vae, latents)


def _config(pipeline: Any) -> Any:
    return (pipeline.transformer_2 if pipeline.transformer is None else pipeline.transformer).config
