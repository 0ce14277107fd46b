"""The demo's trainer as one safetensors file, so that a run that was stopped goes on exactly where it was."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError

from lora.tensor_files import opened, write_whole

FORMAT = 1
_ENTRY = "lorasync.demo"
_ADAM = ("step", "exp_avg", "exp_avg_sq")  # stored for each weight, as "NUMBER.NAME", beside "NUMBER.weight"


def save(path: Path, optimiser: torch.optim.Optimizer, model: str, rewards: list[float]) -> None:
    tensors = {}
    for number, weight in enumerate(optimiser.param_groups[0]["params"]):
        tensors[f"{number}.weight"] = weight.detach().cpu()
        if state := optimiser.state[weight]:
            tensors |= {f"{number}.{name}": state[name].cpu() for name in _ADAM}
    write_whole(path, tensors, {_ENTRY: json.dumps({"format": FORMAT, "model": model, "rewards": rewards})}, flush=True)


def restore(path: Path, optimiser: torch.optim.Optimizer, model: str) -> list[float]:
    """Load the weights and the optimiser, and return the rewards so far: none, if there is no file."""
    if not path.exists():
        return []
    weights = optimiser.param_groups[0]["params"]
    state: dict[int, dict[str, torch.Tensor]] = {}
    try:
        with opened(path) as file:
            header = json.loads((file.metadata() or {})[_ENTRY])
            if header["format"] != FORMAT:
                raise ValueError(f"it has format version {header['format']}")
            if header["model"] != model:
                raise ValueError(f"it is a run on {header['model']}")
            names = file.keys()
            for key in names:
                number, name = key.split(".")
                state.setdefault(int(number), {})[name] = file.get_tensor(key).clone()
        for number, weight in enumerate(weights):
            weight.data.copy_(state[number].pop("weight"))
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"cannot resume from {path}: {error}. Choose another --output") from None
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return list(header["rewards"])
