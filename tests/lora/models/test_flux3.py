"""FLUX.3's files."""

import pytest

from tests.support import image_models as kit

BLOCK = {
    "q_proj": "attn.to_q",
    "k_proj": "attn.to_k",
    "v_proj": "attn.to_v",
    "attn_out": "attn.to_out.0",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
STACKS = {
    "content_mode_blocks.image": "mode_blocks.image",
    "content_mode_blocks.image_cond": "mode_blocks.image_cond",
    "txt_mode_blocks": "txt_mode_blocks",
    "single_blocks": "single_transformer_blocks",
}
# diffusers' loader drops these.
OUTSIDE_BLOCKS = {
    "emb_in.image": "x_embedders.image",
    "emb_in.image_cond": "x_embedders.image_cond",
    "txt_in": "context_embedder",
    "time_in.in_layer": "timestep_embedder.linear_1",
    "time_in.out_layer": "timestep_embedder.linear_2",
    "ref_time_in.in_layer": "target_timestep_embedder.linear_1",
    "ref_time_in.out_layer": "target_timestep_embedder.linear_2",
    "final_layer.image.linear": "proj_out",
    **{
        f"{stream}_stream_modulations.{mode}.lin": f"{stream}_stream_modulations.{mode}.linear"
        for stream in ("early", "single")
        for mode in ("image", "image_cond", "txt")
    },
}


def in_blocks(layers, stacks=STACKS):
    return {name: paths for theirs, ours in stacks.items() for name, paths in kit.blocks(theirs, ours, layers).items()}


@pytest.fixture(scope="module")
def model():
    return kit.tiny("Flux3Transformer2DModel")


@pytest.mark.parametrize(
    "names",
    [
        in_blocks(BLOCK),
        in_blocks({ours: ours for ours in BLOCK.values()}),
        in_blocks(BLOCK, {ours: ours for ours in STACKS.values()}),
    ],
    ids=["original", "diffusers' layers", "diffusers' blocks"],
)
def test_blocks(model, names):
    kit.assert_as_loader("Flux3", model, kit.file_of(model, names, kit.AI_TOOLKIT)[0])


def test_flattened_names_and_layers_outside_the_blocks(model):
    kit.assert_as_dense(model, *kit.file_of(model, in_blocks(BLOCK) | OUTSIDE_BLOCKS, kit.MUSUBI))


def test_every_parameter_is_where_a_checkpoint_has_it(model):
    layers = in_blocks(BLOCK) | OUTSIDE_BLOCKS | {"final_layer.image.adaLN_modulation.1": "norm_out.linear"}
    norms = in_blocks({"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"})
    shapes = kit.shapes_of(model, layers) | kit.shapes_of(model, norms, "scale")
    kit.assert_as_checkpoint("convert_flux3_transformer_checkpoint_to_diffusers", model, shapes)
