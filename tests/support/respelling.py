"""Files that cover a whole model, named by rewriting its own names, and diffusers' loaders without their pipelines."""

import re

import torch
from torch import nn

from tests.support.foreign import assert_same_layers, by_loader, by_us, merged


def respelt(name, rules):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def layers(model, rules, prefix="", only="", flattened=False):
    """The `names` for `written`, of the linear and convolutional layers whose own names match `only`.

    Layers that `rules` give the same name are fused, in the model's order but with q, k and v first.
    """
    names = {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv3d) and re.search(only, path):
            name = respelt(path, rules)
            names.setdefault(prefix + (name.replace(".", "_") if flattened else name), []).append(path)
    return {name: sorted(paths, key=_place) for name, paths in names.items()}


def _place(path):
    part = re.search(r"(?:to|add)_([qkv])", path)
    return "qkv".index(part[1]) if part else 3


def differences(model, rules, only):
    """A file with a `.diff` or `.diff_b` for each parameter that matches `only`, and the changes that it means."""
    generator = torch.Generator().manual_seed(0)
    tensors, changes = {}, {}
    for path, parameter in model.named_parameters():
        if re.search(only, path):
            layer = respelt(re.sub(r"\.(weight|bias)$", "", path), rules)
            key = f"diffusion_model.{layer}.{'diff_b' if path.endswith('.bias') else 'diff'}"
            tensors[key] = changes[path] = torch.randn(parameter.shape, generator=generator) / 4
    return tensors, changes


def with_halves_swapped(changes, pattern):
    return {
        name: change.roll(len(change) // 2, 0) if re.search(pattern, name) else change
        for name, change in changes.items()
    }


def check(model, tensors, changes, loader=None):
    """We make these changes, and so does diffusers' loader if one is named."""
    got = by_us(model, tensors)
    assert_same_layers(model, got, merged(model, changes))
    if loader:
        assert_same_layers(model, got, by_loader(loader, model, tensors))
