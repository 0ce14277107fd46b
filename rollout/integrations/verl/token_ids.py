"""Qwen-Image and SD3 as VeRL-Omni trains them: prompts are token ids, and timesteps are rounded as its trainer's are.

A request's prompts are strings, so the ids travel as their decimal numbers. No tokenizer sees them again.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lora.errors import quoted
from rollout.families.denoisers import Denoisers
from rollout.families.family import Family, Settings
from rollout.families.models.qwen_image import QwenImage
from rollout.families.models.sd3 import Sd3
from rollout.sampling.spec import Conditioning

Ids = Sequence[int] | Tensor
SD3_TOKENIZERS = ("clip", "t5")


class Prompt(NamedTuple):
    """One side of a call: the main tokenizer's ids, and those of `model.extra_tokenizers` by name."""

    ids: Ids | None
    extra: Mapping[str, Ids] | None


class TokenFamily(Family):
    """A family whose prompts are token ids."""

    @abstractmethod
    def arguments(self, pipeline: Any, prompt: Prompt, negative: Prompt, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return a request's `prompts`, `guidance_scale` and `inputs`, from VeRL-Omni's sampling parameters."""


class QwenImageIds(QwenImage, TokenFamily):
    """Qwen-Image, from ids that already include its system message."""

    name = "qwen-image-ids"

    def arguments(self, pipeline: Any, prompt: Prompt, negative: Prompt, params: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {"max_sequence_length": params.get("max_sequence_length"), "true_cfg_scale": 1.0}
        scale = params.get("true_cfg_scale") or 1.0
        if scale > 1:
            if negative.ids is None:
                raise ValueError(f"true_cfg_scale={scale} needs a negative prompt: give the data set that column")
            inputs |= {"true_cfg_scale": scale, "negative_prompt": _ids_as_text("negative_prompt_ids", negative.ids)}
        distilled = pipeline.transformer.config.guidance_embeds
        return {
            "prompts": _ids_as_text("prompt_ids", prompt.ids),
            "guidance_scale": params.get("guidance_scale") if distilled else None,
            "inputs": inputs,
        }

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        ids = _ids_from_text(arguments["prompt"])
        skipped = pipeline.prompt_template_encode_start_idx
        if len(ids) <= skipped:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, and Qwen-Image drops the first {skipped}, which should be its "
                "system message; give each prompt and negative prompt that message"
            )
        tokens = _uploaded(ids, pipeline.text_encoder, pipeline)
        encoded = pipeline.text_encoder(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), output_hidden_states=True
        )
        return {"prompt_embeds": encoded.hidden_states[-1][:, skipped:]}

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        # The stock pipeline narrows the timestep and then divides it. The trainer divides first.
        divided = (timesteps / 1000).to(denoisers.dtype("transformer"))
        fixed = cast(Denoisers, _AtTimestep(denoisers, denoisers.upload(divided)))
        return super().predict(fixed, latents, timesteps, conditioning, settings)


class Sd3Ids(Sd3, TokenFamily):
    """SD3, from the ids of its CLIP and T5 tokenizers."""

    name = "sd3-ids"

    def arguments(self, pipeline: Any, prompt: Prompt, negative: Prompt, params: Mapping[str, Any]) -> dict[str, Any]:
        clip, t5 = _by_encoder("extra_prompt_ids", prompt)
        inputs = {"prompt_3": t5, "max_sequence_length": params.get("max_sequence_length")}
        scale = params.get("guidance_scale") or 0.0
        if scale > 1 and negative.extra:
            inputs["negative_prompt"], inputs["negative_prompt_3"] = _by_encoder("negative_extra_prompt_ids", negative)
        return {"prompts": clip, "guidance_scale": scale, "inputs": inputs}

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        if not arguments["prompt"]:  # guidance with no negative prompt is against the empty text
            return super().encode(pipeline, **arguments)
        states, pooled = [], []
        for suffix in ("", "_2"):
            encoder, tokenizer = getattr(pipeline, f"text_encoder{suffix}"), getattr(pipeline, f"tokenizer{suffix}")
            ids = _ids_from_text(arguments["prompt"])
            ids = _pad_or_cut(ids, pipeline.tokenizer_max_length, tokenizer.pad_token_id)
            encoded = encoder(_uploaded(ids, encoder, pipeline), output_hidden_states=True)
            states.append(encoded.hidden_states[-2])
            pooled.append(encoded.text_embeds)
        clip = torch.cat(states, dim=-1)
        length = arguments["max_sequence_length"]
        width = pipeline.transformer.config.joint_attention_dim
        embeds = clip.new_zeros(1, clip.shape[1] + length, width)
        embeds[:, : clip.shape[1], : clip.shape[2]] = clip
        t5 = pipeline.text_encoder_3
        if t5 is not None:
            ids = _pad_or_cut(_ids_from_text(arguments["prompt_3"]), length, pipeline.tokenizer_3.pad_token_id)
            embeds[:, clip.shape[1] :] = t5(_uploaded(ids, t5, pipeline)).last_hidden_state
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": torch.cat(pooled, dim=-1)}

    def predict(
        self, denoisers: Denoisers, latents: Tensor, timesteps: Tensor, conditioning: Conditioning, settings: Settings
    ) -> Tensor:
        # The trainer's FSDP narrows every input, the timestep among them.
        narrowed = timesteps.to(denoisers.dtype("transformer"))
        return super().predict(denoisers, latents, narrowed, conditioning, settings)


FAMILIES: dict[str, TokenFamily] = {"QwenImagePipeline": QwenImageIds(), "StableDiffusion3Pipeline": Sd3Ids()}


class _AtTimestep:
    """Denoisers that are told this timestep, whichever the family gives."""

    def __init__(self, denoisers: Denoisers, timestep: Tensor) -> None:
        self._inner, self._timestep = denoisers, timestep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __call__(self, name: str, /, **inputs: Any) -> Tensor:
        return self._inner(name, **inputs | {"timestep": self._timestep})


def _by_encoder(name: str, prompt: Prompt) -> list[str]:
    extra = prompt.extra or {}
    missing = [tokenizer for tokenizer in SD3_TOKENIZERS if tokenizer not in extra]
    if missing:
        raise ValueError(f"{name} has no ids for {missing}; name those in actor_rollout_ref.model.extra_tokenizers")
    return [_ids_as_text(f"{name}[{tokenizer!r}]", extra[tokenizer]) for tokenizer in SD3_TOKENIZERS]


def _ids_as_text(name: str, ids: Any) -> str:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(listed, list | tuple) or not listed or not all(type(token) is int for token in listed):
        raise ValueError(f"{name} must be a flat list of one or more token ids, not {quoted(ids)}")
    return " ".join(map(str, listed))


def _ids_from_text(text: str) -> list[int]:
    return [int(token) for token in text.split()]


def _pad_or_cut(ids: list[int], length: int, padding: int) -> list[int]:
    return (ids + [padding] * length)[:length]


def _uploaded(ids: list[int], encoder: Any, pipeline: Any) -> Tensor:
    """Upload the ids as a batch of one. Check them first, as a bad index on a GPU ends the process's use of it."""
    size = encoder.get_input_embeddings().num_embeddings
    outside = [token for token in ids if not 0 <= token < size]
    if outside:
        raise ValueError(
            f"the token id {outside[0]} is not among the {size:,} of {type(encoder).__name__}; "
            "is the tokenizer this encoder's own?"
        )
    return torch.tensor([ids], device=pipeline._execution_device)
