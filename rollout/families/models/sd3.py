"""Stable Diffusion 3 and 3.5."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lora.validation import check_float, check_int
from rollout.families import ip_adapter, sizes
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning

_SKIPPING = {"skip_layer_guidance_scale": 2.8, "skip_layer_guidance_start": 0.01, "skip_layer_guidance_stop": 0.2}


class Sd3(TextFamily):
    """Stable Diffusion 3, with skip-layer guidance and any IP-Adapter."""

    name = "sd3"
    pipelines = ("StableDiffusion3Pipeline",)
    texts = ("prompt", "prompt_2", "prompt_3")
    embeddings = ("prompt_embeds", "pooled_prompt_embeds")
    encoding: ClassVar = {"max_sequence_length": 256, "clip_skip": None}
    widths: ClassVar = {"prompt_embeds": "joint_attention_dim", "pooled_prompt_embeds": "pooled_projection_dim"}
    options = ("sigmas", "mu", "skip_guidance_layers", *_SKIPPING, *ip_adapter.INPUTS)
    decodes_batches = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        factor = pipeline.vae_scale_factor
        token = factor * pipeline.transformer.config.patch_size
        size = self.image_size(request, pipeline.default_sample_size * factor, token)
        mu = None
        if pipeline.scheduler.config.get("use_dynamic_shifting"):
            tokens = size["height"] * size["width"] // token**2
            shift = self.resolution_shift(pipeline.scheduler, tokens, max_shift=1.16)
            mu = check_float("mu", (request.inputs or {}).get("mu", shift))
        settings = size | self.scale_guidance(pipeline, request, 7.0)
        settings |= {"sigmas": self.explicit_sigmas(request), "mu": mu}
        if _has_image_prompt(pipeline, request):
            adapters = int(getattr(pipeline.transformer, "image_proj", None) is not None)
            ip_adapter.check(pipeline, request, adapters, halves=1 + settings["guided"])
        return settings | self._skip_layer_guidance(pipeline, request, settings)

    def latent_shape(self, pipeline: Any, settings: Settings) -> tuple[int, ...]:
        factor = pipeline.vae_scale_factor
        return pipeline.transformer.config.in_channels, settings["height"] // factor, settings["width"] // factor

    def schedule(self, pipeline: Any, steps: int, settings: Settings) -> Schedule:
        return Schedule.flow(pipeline.scheduler, steps, sigmas=settings["sigmas"], mu=settings["mu"])

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        embeds, _, pooled, _ = pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        if _has_image_prompt(pipeline, request):
            conditioning |= ip_adapter.with_halves(request, group, settings["guided"], cached)
        return conditioning

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        guided = settings["guided"]

        def run(both: bool, rows: slice = slice(None), **options: Any) -> Tensor:
            def own(name: str) -> Tensor:
                return self.both_sides(conditioning, name, both)[rows].to(dtype)

            images = [own(name) for name in ip_adapter.names(conditioning)]
            return denoisers(
                "transformer",
                hidden_states=torch.cat([latents[rows].to(dtype)] * (1 + both)),
                timestep=denoisers.upload(timesteps[rows].repeat(1 + both)),
                encoder_hidden_states=own("prompt_embeds"),
                pooled_projections=own("pooled_prompt_embeds"),
                joint_attention_kwargs={ip_adapter.EMBEDS: images[0]} if images else None,
                **options,
            )

        def combined(sides: tuple[Tensor, ...]) -> Tensor:
            return self.guide(lambda side: sides[0 if side else -1], settings, settings["guidance_scale"])

        skipping = settings.get("skip_layer_guidance") if guided else None
        if not skipping:
            return combined(run(guided).chunk(1 + guided))
        wanted = (timesteps <= skipping["first"]) & (timesteps >= skipping["last"])
        if not denoisers.needs_call(wanted):
            return combined(run(True).chunk(2))
        rows = slice(None) if wanted.any() else slice(1)
        if settings.get("detached"):
            sides = run(True).chunk(2)
            with torch.no_grad():
                skipped = run(False, rows, skip_layers=skipping["layers"])
        else:
            skipped = run(False, rows, skip_layers=skipping["layers"])
            sides = run(True).chunk(2)  # last, as DDP looks for unused layers in the last pass alone
        plain = combined(sides)
        further = plain + (sides[1] - skipped) * skipping["scale"]
        return torch.where(denoisers.upload(wanted).view(-1, 1, 1, 1), further, plain)

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, latents)

    def _skip_layer_guidance(self, pipeline: Any, request: Request, settings: Settings) -> Settings:
        """Return skip-layer guidance's settings, if any step has it. Stock counts steps; `predict` has timesteps."""
        inputs = request.inputs or {}
        layers = sizes.numbers(request, "skip_guidance_layers")
        if not layers or not settings["guided"]:
            return {}
        layers = sorted({check_int("skip_guidance_layers", layer) for layer in layers})
        scale, start, stop = (check_float(name, inputs.get(name, default)) for name, default in _SKIPPING.items())
        steps = request.steps
        timesteps = self.schedule(pipeline, steps, settings).timesteps
        within = [timestep for step, timestep in enumerate(timesteps) if steps * start < step < steps * stop]
        if not within:
            return {}
        return {"skip_layer_guidance": {"layers": layers, "scale": scale, "first": within[0], "last": within[-1]}}


def _has_image_prompt(pipeline: Any, request: Request) -> bool:
    """Return whether an image prompt is used. Stock ignores an image unless an IP-Adapter has a scale above 0."""
    inputs = request.inputs or {}
    return ip_adapter.EMBEDS in inputs or (ip_adapter.IMAGE in inputs and pipeline.is_ip_adapter_active)
