import torch

import lora


def factors(shapes, bias=False):
    """An adapter with a rank of its own for each layer, and each layer's whole change and scale."""
    tensors, dense = {}, {}
    for rank, (name, (outputs, inputs)) in enumerate(shapes.items(), 2):
        down, up = torch.randn(rank, inputs) / 4, torch.randn(outputs, rank) / 4
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up, f"{name}.alpha": torch.tensor(3.0)}
        tensors |= {f"{name}.lora_B.bias": torch.ones(outputs)} if bias else {}
        dense[name] = 3 / rank * up @ down, 3 / rank
    return lora.Adapter.from_state_dict(tensors), dense
