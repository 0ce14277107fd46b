"""FLUX.2 dev, whose model takes `guidance_scale` as an input, and klein, where it is classifier-free guidance."""

from typing import Any, ClassVar

from rollout.families.call_arguments import note
from rollout.families.family import Settings
from rollout.families.flux2_shared import Flux2Family
from rollout.request import Request, check_int

_GUIDANCE = 4.0


class Flux2(Flux2Family):
    name = "flux2"
    pipelines = ("Flux2Pipeline",)
    encoding: ClassVar = {"max_sequence_length": 512, "text_encoder_out_layers": (10, 20, 30)}
    refused: ClassVar = {
        **dict.fromkeys(("negative_prompt", "negative_prompt_embeds"), "FLUX.2 dev has no classifier-free guidance"),
        "caption_upsample_temperature": "it draws a new prompt. Call upsample_prompt yourself, and pass what it gives",
    }

    def prompt_settings(self, pipeline: Any, request: Request) -> Settings:
        scale = _GUIDANCE if request.guidance_scale is None else request.guidance_scale
        texts = self.text_settings(pipeline, request, False, "classifier-free guidance, which FLUX.2 dev does not have")
        return _checked(pipeline, request, texts) | {"guidance_scale": scale, "true_cfg_scale": 1.0}


class Flux2Klein(Flux2Family):
    """A base model is guided away from the empty prompt, or from `negative_prompt_embeds`. A distilled one is not."""

    name = "flux2-klein"
    pipelines = ("Flux2KleinPipeline",)
    encoding: ClassVar = {"max_sequence_length": 512, "text_encoder_out_layers": (9, 18, 27)}
    refused: ClassVar = {"negative_prompt": "klein takes only negative_prompt_embeds"}

    def prompt_settings(self, pipeline: Any, request: Request) -> Settings:
        scale = _GUIDANCE if request.guidance_scale is None else request.guidance_scale
        if pipeline.config.is_distilled:
            if (request.guidance_scale or 1) > 1:
                note("guidance_scale does nothing: this model is step-distilled, and is not guided")
            scale = 1.0
        texts = self.text_settings(pipeline, request, scale > 1, "guidance_scale above 1, on a base model")
        return _checked(pipeline, request, texts) | {"guidance_scale": None, "true_cfg_scale": scale}


def _checked(pipeline: Any, request: Request, texts: Settings) -> Settings:
    """The settings of the texts, with those for the encoder checked against it and made JSON values."""
    inputs = request.inputs or {}
    given = texts["text_encoder_out_layers"]
    if not isinstance(given, list | tuple):
        raise ValueError(f"text_encoder_out_layers must be a list or tuple, not {given!r:.200}")
    layers = [check_int("text_encoder_out_layers", layer, None) for layer in given]
    if "prompt_embeds" not in inputs or (texts["guided"] and "negative_prompt_embeds" not in inputs):
        _check_layers(pipeline, layers)
    return texts | {"text_encoder_out_layers": layers}


def _check_layers(pipeline: Any, layers: list[int]) -> None:
    encoder = pipeline.text_encoder.config.get_text_config()
    count = pipeline.transformer.config.joint_attention_dim // encoder.hidden_size
    states = encoder.num_hidden_layers + 1
    if len(layers) != count or not all(-states <= layer < states for layer in layers):
        raise ValueError(f"text_encoder_out_layers must be {count} numbers below {states}, not {layers}")
