"""FLUX.1, dev and schnell. Latents are packed into tokens of 2 × 2."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from rollout.families import ip_adapter
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.packed import PackedFamily
from rollout.request import Request
from rollout.sampling.spec import Conditioning

_IMAGE_PROMPTS = tuple(side + name for side in ("", NEGATIVE) for name in ip_adapter.INPUTS)


class Flux(PackedFamily):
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
        if adapters := ip_adapter.count(pipeline.transformer):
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


def _encode_image_prompt(pipeline: Any, image: Any) -> Conditioning:
    return ip_adapter.named(pipeline.prepare_ip_adapter_image_embeds(image, None, pipeline._execution_device, 1))
