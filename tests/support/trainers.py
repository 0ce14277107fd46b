"""Trainers that hold what an engine holds."""

import types

import torch

import rollout
import weightsync
from rollout.backends.diffusers.loading import load_pipeline
from tests.support import engines, tiny
from tests.support.adapters import ATTENTION, trainer_for
from tests.support.needs import soak_unless

DENOISERS = ("unet", "transformer", "transformer_2")
MODES = {
    "float32": {},
    "bf16": {"dtype": torch.bfloat16, "upcast": False},
    "float32 on bf16": {"dtype": torch.bfloat16},
    "autocast": {"autocast": "bfloat16"},
}


def families_in_modes(*modes, every_family_in=()):
    """Three families take all the `modes`, and the others those in `every_family_in`. The rest is for `make soak`."""
    cases = [(name, mode) for name in engines.FAMILIES for mode in modes or MODES]
    return soak_unless(cases, lambda name, mode: name in engines.FEW or mode in every_family_in)


def denoisers(name, dtype=torch.float32):
    pipeline = load_pipeline(engines.factory(name), dtype)
    return types.SimpleNamespace(**{key: getattr(pipeline, key) for key in DENOISERS if getattr(pipeline, key, None)})


def pair(name, dtype=torch.float32, upcast=True, device="cpu", targets=ATTENTION, config=None, alter=None, **options):
    """An engine, and a trainer that has nothing but PEFT denoisers. `alter` is given the models of each."""
    pipeline, trainer = tiny.make(name), denoisers(name, dtype)
    if alter:
        alter(pipeline)
        alter(trainer)
    engine = rollout.Engine(pipeline, dtype=dtype, device=device, **options)
    engine.update_lora(weightsync.pack(trainer_for(trainer, targets, upcast=upcast, **config or {}), version=0))
    for model in vars(trainer).values():
        model.to(device)
    return engine, trainer


def trained(trainer):
    return [weight for model in vars(trainer).values() for weight in model.parameters() if weight.requires_grad]


def gradients(trainer, log_probs):
    found = torch.autograd.grad(log_probs.sum(), trained(trainer), materialize_grads=True)
    return torch.cat([one.flatten() for one in found])


def distance(one, other):
    """Relative to the size of `other`."""
    return ((one.float() - other.float()).norm() / other.float().norm()).item()


def calls_of(trainer):
    """A list that gains (denoiser, rows) at each call."""
    calls = []
    for name, model in vars(trainer).items():
        model.register_forward_hook(lambda _, __, output, name=name: calls.append((name, len(output[0]))))
    return calls
