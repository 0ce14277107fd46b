"""Which of a file's names PEFT or diffusers would not find in the model. Only binding translates them."""

import re
from collections.abc import Sequence

from lora import models
from lora.layout import Layer
from lora.models.model import matches
from lora.models.shared import BARE_OUTPUTS, SHARED

# diffusers has `to_out.0` in most models, and PEFT has other keys for an embedding.
_RESPELT = re.compile(r".*\.to_out|(?:.*\.)?(?:(?:position|token)_embedding|embed_tokens)")
_BESIDE_FLAT_CLIP = ("down_blocks.", "mid_block.", "up_blocks.", "single_transformer_blocks.")


def marked(layers: Sequence[Layer], dialect: str, configured: bool) -> list[Layer]:
    """A PEFT config shows that PEFT trained the adapter under these very names, though perhaps on another class."""
    trained = configured and dialect in ("peft", "diffusers", "plain")
    translated = [models.is_translated(layer.name) for layer in layers]
    # A name that two models share is no sign, unless every name may be another code base's.
    every = all(translated) and not trained and dialect != "diffusers"
    # transformers took `text_model` out of the first CLIP of Stable Diffusion and Flux, but not out of SD3's.
    flat_clip = any(layer.component == "unet" or layer.name.startswith(_BESIDE_FLAT_CLIP) for layer in layers)
    found = []
    for layer, suspect in zip(layers, translated, strict=True):
        original = layer.live or (suspect and (every or not any(matches(SHARED, layer.name))))
        respelt = not trained and bool(_RESPELT.fullmatch(layer.name)) and not any(matches(BARE_OUTPUTS, layer.name))
        nested = flat_clip and layer.component == "text_encoder" and layer.name.startswith("text_model.")
        for_peft = layer.live or respelt or (not trained and (original or nested))
        found.append(layer._replace(foreign_to_peft=for_peft, foreign_to_diffusers=original or respelt))
    return found
