"""ACE-Step 1.5."""

from lora.models.model import Model, within

_ATTENTION = {
    "q_proj": "to_q",
    "k_proj": "to_k",
    "v_proj": "to_v",
    "o_proj": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}

ACE_STEP = Model(
    "AceStepTransformer1DModel",
    names={
        **within("layers.{}.self_attn", "layers.{}.self_attn", _ATTENTION),
        **within("layers.{}.cross_attn", "layers.{}.cross_attn", _ATTENTION),
        "proj_in.1": "proj_in_conv",
        "proj_out.1": "proj_out_conv",
    },
)
