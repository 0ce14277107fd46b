"""Adapter files as other code bases spell them, and diffusers' loaders or dense arithmetic as the reference."""

import copy
import inspect

import diffusers
import pytest
import torch
from torch import nn

import lora

KOHYA = ("lora_down.weight", "lora_up.weight")
PEFT = ("lora_A.weight", "lora_B.weight")


def real(name):
    """diffusers' class of that name. Older releases lack some."""
    found = getattr(diffusers, name, None) or getattr(diffusers.loaders, name, None)
    return found or pytest.skip(f"this diffusers has no {name}")


def written(model, names, suffixes=PEFT, alpha=None, rank=4):
    """A file's tensors, and the change that they mean to each parameter.

    `names` gives, for each layer of the file, the path of the model's layer, or the paths that its rows cover.
    """
    generator = torch.Generator().manual_seed(len(names))
    tensors, changes = {}, {}
    for name, covered in names.items():
        outputs, *inputs = fused_shape(model, covered)
        down = torch.randn(rank, *inputs, generator=generator) / 4
        up = torch.randn(outputs, rank, *[1] * (down.dim() - 2), generator=generator) / 4
        tensors |= {f"{name}.{suffixes[0]}": down, f"{name}.{suffixes[1]}": up}
        if alpha is not None:
            tensors[f"{name}.alpha"] = torch.tensor(float(alpha))
        changes |= dealt(model, covered, up.flatten(1) @ down.flatten(1) * (alpha or rank) / rank)
    return tensors, changes


def fused_shape(model, covered):
    """Of one weight that has the rows of a layer, or of several."""
    return torch.cat(list(_weights(model, covered).values())).shape


def dealt(model, covered, change):
    """The rows of a change to that weight, by the parameter that they belong to."""
    weights = _weights(model, covered)
    pieces = change.split([len(weight) for weight in weights.values()])
    return {name: rows.reshape(weights[name].shape) for name, rows in zip(weights, pieces, strict=True)}


def _weights(model, covered):
    paths = [covered] if isinstance(covered, str) else covered
    return {f"{path}.weight": model.get_submodule(path).weight for path in paths}


def merged(model, changes):
    changed = copy.deepcopy(model)
    with torch.no_grad():
        for name, change in changes.items():
            changed.get_parameter(name).add_(change)
    return changed


def by_diffusers(pipeline_name, parts, source, **options):
    """Copies of `parts`, a ModuleDict of components or a lone transformer, once that pipeline has loaded `source`."""
    cls, parts = real(pipeline_name), copy.deepcopy(parts)
    components = dict(parts) if isinstance(parts, nn.ModuleDict) else {"transformer": parts}
    required = [one.name for one in inspect.signature(cls).parameters.values() if one.default is one.empty]
    cls(**dict.fromkeys(required) | components).load_lora_weights(copy.deepcopy(source), **options)
    return parts


def by_loader(loader, parts, source, **options):
    """Copies of `parts`, a ModuleDict of components or a lone transformer, once that loader has loaded `source`."""
    parts = copy.deepcopy(parts)
    components = dict(parts) if isinstance(parts, nn.ModuleDict) else {"transformer": parts}
    attributes = {"hf_device_map": None, "components": components, **components}
    pipeline = type("Pipeline", (real(f"{loader}LoraLoaderMixin"),), attributes)()
    pipeline.load_lora_weights(copy.deepcopy(source), **options)
    return parts


def by_us(parts, source):
    """The same with our Manager. `source` is an Adapter or its tensors."""
    parts = copy.deepcopy(parts)
    manager = lora.Manager(dict(parts) if isinstance(parts, nn.ModuleDict) else parts)
    manager.add("file", source if isinstance(source, lora.Adapter) else lora.Adapter.from_state_dict(source))
    manager.activate("file")
    return parts


@torch.no_grad()
def assert_same_layers(base, got, wanted):
    """Each layer of `base` that has a weight computes alike in the other two, and `wanted` has changed some."""
    changed = False
    for path, layer in base.named_modules():
        if (x := _input_for(layer)) is not None:
            expected = wanted.get_submodule(path)(x)
            changed |= not torch.equal(expected, layer(x))
            gap = (got.get_submodule(path)(x) - expected).abs().max()
            assert gap < 1e-4, f"{path} is off by {gap}"
    assert changed, "the reference has changed nothing"


def _input_for(layer):
    weight = layer._parameters.get("weight")
    if isinstance(layer, nn.Embedding):
        return torch.arange(len(weight))[None]
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return torch.randn(2, weight.shape[1] * getattr(layer, "groups", 1), *[4] * (weight.dim() - 2))
    if weight is not None and weight.dim() == 1 and "Norm" in type(layer).__name__:
        return torch.randn(2, len(weight))
    return None
