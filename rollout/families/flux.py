"""FLUX.1, dev and schnell. Latents are packed into tokens of 2 × 2."""

from typing import Any, ClassVar

from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.family import Settings
from rollout.families.packed import PackedFamily
from rollout.request import Request
from rollout.sampling.spec import Conditioning


class Flux(PackedFamily):
    name = "flux"
    pipelines: ClassVar[tuple[str, ...]] = ("FluxPipeline",)
    texts = ("prompt", "prompt_2")
    embeddings = ("prompt_embeds", "pooled_prompt_embeds")
    encoding: ClassVar = {"max_sequence_length": 512}
    options: ClassVar[tuple[str, ...]] = ("sigmas", "true_cfg_scale")
    solvers_choose_sigmas = True

    def settings(self, pipeline: Any, request: Request) -> Settings:
        guidance = self.true_guidance(pipeline, request, embedded=3.5, true=1.0)
        return self.grid_settings(pipeline, request) | guidance

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        embeds, pooled, _ = pipeline.encode_prompt(**arguments)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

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
            return denoisers(
                "transformer",
                encoder_hidden_states=embeds,
                pooled_projections=conditioning[f"{side}pooled_prompt_embeds"].to(dtype),
                txt_ids=embeds.new_zeros(embeds.shape[1], 3),
                **shared,
            )[:, : latents.shape[1]]

        return self.guide(run, settings, settings["true_cfg_scale"])

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return self.decode_scaled(pipeline.vae, self.unpacked(pipeline, latents, settings))
