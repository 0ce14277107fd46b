"""Which of a file's names PEFT or diffusers might not find in the model. Only binding translates them."""

import functools
import re
from collections.abc import Sequence

from lora import models
from lora.layout import Layer
from lora.models.model import matches
from lora.models.shared import BARE_OUTPUTS, OUTPUTS, SHARED
from lora.packing import DIFFUSERS

# PEFT has other keys for an embedding.
_EMBEDDING = re.compile(
    r"(?:.*\.)?(?:(?:position|token|prior_token)_embedding|embed_tokens|embed|shared|cond_type_embed|mask_embeddings"
    r"|relative_attention_bias|(?:embed_image|reference_latent)_indicator)"
)
_FUSED = tuple(f".{packing.fused}" for packing in DIFFUSERS)
_BORN_FUSED = "time_embed.pooler.to_kv"  # Mochi's
_BESIDE_FLAT_CLIP = ("down_blocks.", "mid_block.", "up_blocks.", "single_transformer_blocks.")
_SIGNS = SHARED | OUTPUTS


def marked(layers: Sequence[Layer], dialect: str, configured: bool) -> list[Layer]:
    """A whole PEFT config shows that PEFT trained the adapter under these names, though perhaps on another class."""
    trained = configured and dialect in ("peft", "diffusers", "plain")
    # transformers took `text_model` out of the first CLIP of Stable Diffusion and Flux, but not out of SD3's.
    flat_clip = any(layer.component == "unet" or layer.name.startswith(_BESIDE_FLAT_CLIP) for layer in layers)

    @functools.cache
    def has_any(signs: tuple[str, ...]) -> bool:
        return any(any(matches(dict.fromkeys(signs, ""), layer.name)) for layer in layers)

    found = []
    for layer in layers:
        name = layer.name
        if shared := [key for key, _ in matches(_SIGNS, name)]:
            is_doubtful = not has_any(_SIGNS[shared[0]])
        else:
            is_doubtful = is_never_own(layer) or (not trained and _is_respelt(name))
        nested = flat_clip and layer.component == "text_encoder" and name.startswith("text_model.")
        for_peft = layer.live or (not trained and (is_doubtful or nested))
        found.append(layer._replace(foreign_to_peft=for_peft, foreign_to_diffusers=layer.live or is_doubtful))
    return found


def is_never_own(layer: Layer) -> bool:
    """Whether its name is an original's or a fused layer's, which no denoiser has as diffusers loads it."""
    if layer.component == "text_conditioner":  # Anima's keeps the names of the original's denoiser
        return layer.name.startswith("llm_adapter.")
    if layer.name.endswith(_FUSED):
        return layer.name != _BORN_FUSED
    return models.is_translated(layer.name) and not any(matches(SHARED, layer.name))


def _is_respelt(name: str) -> bool:
    """Whether binding finds the layer by another spelling, or as a kind that PEFT spells differently."""
    stem = name.removesuffix(".0")
    if stem.endswith(".to_out"):
        return any(matches(BARE_OUTPUTS, stem)) == (stem != name)
    return bool(_EMBEDDING.fullmatch(name))
