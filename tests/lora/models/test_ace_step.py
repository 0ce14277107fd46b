"""ACE-Step's own names, which its text encoder has too."""

import pytest
import transformers
from torch import nn

from tests.support.foreign import KOHYA, real, written
from tests.support.respelling import check, differences, layers

ORIGINAL = {
    "^transformer.": "", "to_out.0": "o_proj", "to_([qkv])": r"\1_proj", "norm_([qk])": r"\1_norm",
    "(proj_in|proj_out)_conv": r"\1.1",
}  # fmt: skip
SIZES = {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


def ace_step():
    return real("AceStepTransformer1DModel")(16, **SIZES, head_dim=8, in_channels=12, audio_acoustic_hidden_dim=4)


@pytest.mark.filterwarnings("ignore:these PEFT tensors come without their config")
def test_original_names_as_the_loader_takes_them():
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=8, hidden_size=16, head_dim=8, **SIZES))
    parts = nn.ModuleDict({"text_encoder": encoder, "transformer": ace_step()})
    check(parts, *written(parts, layers(parts, ORIGINAL, "base_model.model.", "^transformer.(?!proj_in)")), "AceStep")


def test_layers_that_the_loader_does_not_know():
    model = ace_step()
    check(model, *written(model, layers(model, ORIGINAL, "lycoris_", flattened=True), KOHYA, alpha=3))
    check(model, *differences(model, ORIGINAL, "norm_[qk]|proj_in"))
