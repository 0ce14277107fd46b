"""PEFT models to compare with. B is random and alpha is not the rank, or an inert adapter would pass."""

import copy

import peft
import torch
from torch import nn

import lora

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


def randomise(model, seed=0, spread=0.1):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            noise = (torch.randn(weight.shape, generator=generator) * spread).to(weight.device, weight.dtype)
            weight.data = weight.data * (1 + noise) if "magnitude" in name else noise
    return model


def with_peft(model, targets=ATTENTION, *, seed=0, upcast=True, **config):
    """A PEFT copy of `model`. With `upcast` its factors are float32, whatever the base is."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets, **config})
    return randomise(peft.get_peft_model(copy.deepcopy(model), config, autocast_adapter_dtype=upcast), seed).eval()


def trainer_for(pipeline, targets=ATTENTION, **options):
    """Put PEFT on the pipeline's denoisers, and return the adapter."""
    for at, name in enumerate(("unet", "transformer", "transformer_2")):
        if (model := getattr(pipeline, name, None)) is not None:
            vars(pipeline)[name] = with_peft(model, targets, **options | {"seed": options.get("seed", 0) + at})
    return lora.Adapter.from_peft(pipeline)


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3, padding=1)
        self.first = nn.Linear(width, 2 * width)
        self.second = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.second(torch.tanh(self.first(self.conv(x).flatten(2).transpose(1, 2))))


LAYERS = ["conv", "first", "second"]


def net(width=8):
    torch.default_generator.manual_seed(0)
    return Net(width).eval()


def pixels(device="cpu", dtype=torch.float32):
    return torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def adapter_for(model, targets=LAYERS, **options):
    return lora.Adapter.from_peft(with_peft(model, targets, **options))


def serving(model, adapter, scale=1.0, **options):
    manager = lora.Manager(model, **options)
    manager.add("policy", adapter)
    manager.activate("policy", scale)
    return manager


def call(model, *args, **kwargs):
    with torch.no_grad():
        output = model(*args, **kwargs)
    return output if isinstance(output, torch.Tensor) else output[0]


def denoiser_and_inputs(name, dtype=torch.float32):
    from tests.support import tiny

    pipeline = tiny.make(name)
    generator = torch.Generator().manual_seed(2)

    def noise(*shape):
        return torch.randn(*shape, generator=generator).to(dtype)

    time = torch.tensor([0.3, 0.7])
    inputs = {
        "flux": {
            "hidden_states": noise(2, 4, 16), "encoder_hidden_states": noise(2, 3, 32), "timestep": time,
            "pooled_projections": noise(2, 16), "img_ids": noise(4, 3), "txt_ids": noise(3, 3), "guidance": time,
        },
        "sd3": {
            "hidden_states": noise(2, 4, 8, 8), "encoder_hidden_states": noise(2, 3, 32), "timestep": time,
            "pooled_projections": noise(2, 32),
        },
        "qwen": {
            "hidden_states": noise(2, 4, 16), "encoder_hidden_states": noise(2, 3, 16), "timestep": time,
            "img_shapes": [[(1, 2, 2)]] * 2,
        },
        "wan": {"hidden_states": noise(2, 4, 2, 4, 4), "encoder_hidden_states": noise(2, 3, 32), "timestep": time},
        "sd": {"sample": noise(2, 4, 8, 8), "encoder_hidden_states": noise(2, 3, 16), "timestep": time},
    }[name]  # fmt: skip
    return nn.Module.to(pipeline.unet if name == "sd" else pipeline.transformer, dtype), inputs


def moved(inputs, device):
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
