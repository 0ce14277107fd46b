"""Qwen-Image. Latents are packed into tokens of 2 × 2, and prompts differ in length."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout.families import text, vae
from rollout.families.denoisers import Denoisers
from rollout.families.family import Cached, Settings
from rollout.families.packed import PackedFamily
from rollout.request import Request
from rollout.sampling.invariance import padded_text
from rollout.sampling.spec import Conditioning


class QwenImage(PackedFamily):
    name = "qwen-image"
    pipelines: ClassVar[tuple[str, ...]] = ("QwenImagePipeline",)
    optional_embeddings = ("prompt_embeds_mask",)
    encoding: ClassVar[dict[str, Any]] = {"max_sequence_length": 512}
    options: ClassVar[tuple[str, ...]] = ("sigmas", "true_cfg_scale")

    def settings(self, pipeline: Any, request: Request) -> Settings:
        guidance = text.true_guidance(self, pipeline, request, embedded=None, true=4.0)
        return self.grid_settings(pipeline, request) | guidance

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        return {"prompt_embeds": pipeline.encode_prompt(**arguments)[0]}

    def condition(
        self, pipeline: Any, request: Request, group: int, settings: Settings, cached: Cached
    ) -> Conditioning:
        conditioning = super().condition(pipeline, request, group, settings, cached)
        return {name: tensor[: settings["max_sequence_length"]] for name, tensor in conditioning.items()}

    def batch_key(self, conditioning: Conditioning) -> object:
        return super().batch_key({name: tensor for name, tensor in conditioning.items() if "prompt" not in name})

    def collate(self, conditionings: Sequence[Conditioning]) -> Conditioning:
        batch = super().collate([{name: one[name] for name in one if "prompt" not in name} for one in conditionings])
        for name in {"prompt_embeds", "negative_prompt_embeds"} & conditionings[0].keys():
            batch[name] = pad_sequence([one[name] for one in conditionings], batch_first=True)
            masks = [one.get(f"{name}_mask", torch.ones(len(one[name]))).bool() for one in conditionings]
            if not (mask := pad_sequence(masks, batch_first=True)).all():  # without one, attention has faster kernels
                batch[f"host_{name}_mask"] = mask
        return batch

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        dtype = denoisers.dtype("transformer")
        tokens, grids = latents.to(dtype), [settings["grid"]]
        if "image_latents" in conditioning:
            tokens = torch.cat([tokens, conditioning["image_latents"].to(dtype)], dim=1)
            grids += conditioning["host_image_grids"][0].tolist()

        def run(side: str) -> Tensor:
            name = f"{side}prompt_embeds"
            padding = padded_text(conditioning[name].to(dtype), conditioning.get(f"host_{name}_mask"), tokens.shape[1])
            with padding as (embeds, mask):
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
        guided = text.guide(lambda side: run(side) if side else positive, settings, settings["true_cfg_scale"])
        return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))

    def decode(self, pipeline: Any, latents: Tensor, settings: Settings) -> Tensor:
        return vae.decode_per_channel(pipeline.vae, self.unpacked(pipeline, latents, settings))[:, :, 0]
