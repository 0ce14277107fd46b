"""Wan 2.1 and 2.2, text to video. In 2.2 a second transformer takes over below a boundary timestep.

The 5B model is published as this pipeline, and also takes an image, which stands in for the first latent frame.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.families import wan_images
from rollout.families.call_arguments import note
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.text import TextFamily
from rollout.request import Request, check_float
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning


class Wan(TextFamily):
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
            note("guidance_scale_2 does nothing: it needs guidance_scale above 1")
        settings |= {
            "num_frames": self.frame_count(request, 81, pipeline.vae_scale_factor_temporal, lead=0),
            "sigmas": self.explicit_sigmas(request),
            "boundary": None if ratio is None else ratio * pipeline.scheduler.config.num_train_timesteps,
            "guidance_scale_2": second if settings["guided"] else settings["guidance_scale"],
            "timestep_patch": patch if pipeline.config.expand_timesteps else None,
        }
        if self.has_image(request):
            wan_images.check(pipeline, request, settings)
        return settings

    def has_image(self, request: Request) -> bool:
        """Whether the request's videos begin with an image."""
        return "image" in (request.inputs or {})

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        """A size that is past the model's rotary table is refused."""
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
            conditioning |= wan_images.condition(pipeline, request, group, settings, cached)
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

            return self.guide(
                run, settings, settings["guidance_scale" if name == "transformer" else "guidance_scale_2"]
            )

        return denoisers.routed(routes, guided)


def _token_timesteps(timesteps: Tensor, latents: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
    """The 5B model takes a timestep for each token, frame after frame."""
    tokens = latents[0, 0].numel() // math.prod(settings["timestep_patch"])
    each = timesteps.float()[:, None].expand(-1, tokens)
    if "image_latents" in conditioning:
        each = each.clone()
        each[:, : tokens // latents.shape[2]] = 0  # the image has no noise
    return each


def _with_first_frame(frame: Tensor, video: Tensor) -> Tensor:
    return torch.cat([frame, video[..., 1:, :, :]], dim=-3)
