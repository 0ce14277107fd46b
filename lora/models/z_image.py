"""Z-Image, as its single-file checkpoint and ComfyUI name its layers."""

from lora.models.model import Entry, Model, qkv, within

_ATTENTION: dict[str, Entry] = {"qkv": qkv("to_?"), "out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}

Z_IMAGE = Model(
    "ZImageTransformer2DModel",
    names={
        **within("layers.{}.attention", "layers.{}.attention", _ATTENTION),
        **within("noise_refiner.{}.attention", "noise_refiner.{}.attention", _ATTENTION),
        **within("context_refiner.{}.attention", "context_refiner.{}.attention", _ATTENTION),
        # diffusers keeps these by patch size.
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
        "final_layer.linear": "all_final_layer.2-1.linear",
    },
)
