"""A view of a pipeline whose VAE decodes with a quicker copy of its decoder."""

import copy
from typing import Any

from lora.scratch import Scratch

# The decoders that gain from channels-last, each with whether it suits the compiler. Wan's counts its way through a
# list of cached frames, which would be compiled again and again.
_COMPILES = {
    "diffusers.models.autoencoders.vae.Decoder": True,
    "diffusers.models.autoencoders.autoencoder_kl_wan.WanDecoder3d": False,
}


def view(pipeline: Any, scratch: Scratch, *, compile: bool) -> Any:
    """The pipeline itself if it has another decoder, or one that its owner has wrapped or compiled."""
    vae: Any = getattr(pipeline, "vae", None)
    decoder: Any = getattr(vae, "_modules", {}).get("decoder")
    kind = f"{type(decoder).__module__}.{type(decoder).__name__}"
    if kind not in _COMPILES or "decode" in vars(vae):
        return pipeline
    quick = scratch.of(decoder)
    if quick is decoder:
        return pipeline
    if compile and _COMPILES[kind]:
        quick.compile()
    viewed = copy.copy(pipeline)
    vars(viewed)["vae"] = scratch.copy(vae, _modules={**vae._modules, "decoder": quick})
    return viewed
