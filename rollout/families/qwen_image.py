"""Qwen-Image. Latents are packed into tokens of 2 × 2, and prompts differ in length."""

from typing import Any, ClassVar

from torch import Tensor

from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.packed import PackedFamily
from rollout.request import Request
from rollout.sampling.spec import Conditioning


class QwenImage(PackedFamily):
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
