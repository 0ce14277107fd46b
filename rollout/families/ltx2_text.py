"""LTX-2's prompts. Connectors turn all the text encoder's layers into embeddings for the video and for the sound."""

from typing import Any, ClassVar

from torch import Tensor

from rollout.families.family import Cached, Settings
from rollout.families.guidance import NEGATIVE
from rollout.families.text import TextFamily
from rollout.request import Request
from rollout.sampling.spec import Conditioning


class ConnectedText(TextFamily):
    """Only the connectors' output is kept, as `video_text`, `audio_text` and `text_mask`: the rest is far larger."""

    embeddings = ("prompt_embeds", "prompt_attention_mask")
    encoding: ClassVar = {"max_sequence_length": 1024}

    def text_settings(self, pipeline: Any, request: Request, guided: bool, needs: str) -> Settings:
        settings = super().text_settings(pipeline, request, guided, needs)
        inputs = request.inputs or {}
        lengths = {}
        for side in ("", NEGATIVE) if guided else ("",):
            embeds = f"{side}prompt_embeds"
            if embeds not in inputs:
                lengths["max_sequence_length"] = settings["max_sequence_length"]
            else:
                lengths[f"the length of {embeds}"] = inputs[embeds].shape[1]
        for stream in ("video", "audio"):
            registers = pipeline.connectors.config[f"{stream}_connector_num_learnable_registers"] or 1
            for name, length in lengths.items():
                if length % registers:
                    raise ValueError(f"{name} must be a multiple of {registers} for this model, not {length}")
        return settings

    def embedding_widths(self, pipeline: Any) -> dict[str, int | None]:
        config = pipeline.connectors.config
        return {"prompt_embeds": config.caption_channels * config.text_proj_in_factor}

    def encode(self, pipeline: Any, **arguments: Any) -> Conditioning:
        embeds, mask, *_ = pipeline.encode_prompt(**arguments, do_classifier_free_guidance=False)
        return _connect(pipeline, embeds, mask)

    def side(
        self, side: str, request: Request, group: int, settings: Settings, cached: Cached, **more: Any
    ) -> Conditioning:
        found = super().side(side, request, group, settings, cached, **more)
        if f"{side}prompt_embeds" not in found:
            return found
        embeds, mask = (found[side + name][None] for name in self.embeddings)
        return {side + name: tensor[0] for name, tensor in cached(_connect, embeds=embeds, mask=mask).items()}


def _connect(pipeline: Any, embeds: Tensor, mask: Tensor) -> Conditioning:
    """Padding is on the left, where `encode_prompt` puts it."""
    device = pipeline._execution_device
    connected = pipeline.connectors(embeds.to(device, pipeline.connectors.dtype), mask.to(device), padding_side="left")
    return dict(zip(("video_text", "audio_text", "text_mask"), connected, strict=True))
