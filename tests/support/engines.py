"""Small requests for each tiny pipeline, and engines that serve a trainer's adapter."""

import contextlib
import functools
from unittest import mock

import rollout
import weightsync
from rollout.backends.diffusers.shortcuts import MemoryBudget
from rollout.sampling.invariance import narrowing, trials
from tests.support import recent, tiny
from tests.support.adapters import trainer_for
from tests.support.tiny import image

PROMPTS = ["a cat", "two dogs on a beach"]
FAMILIES = ["ddpm", "sd", "sdxl", "sd35", "flux", "qwen", "qwen_edit", "qwen_edit_plus", "wan", "wan22", "wan22_5b"]
FAMILIES += recent.models()
FEW = ("ddpm", "qwen", "wan22")  # a UNet, unequal prompts, and two denoisers


def arguments(name, guided=True):
    """By the stock pipeline's names."""
    if name == "ddpm":
        return {}
    if name in recent.models():
        return recent.models()[name].arguments(guided)
    found = {"height": 32, "width": 48} if name.startswith(("qwen", "wan")) else {"height": 16, "width": 8}
    if name.startswith(("flux", "qwen")):
        found |= {"true_cfg_scale": 2.5, "negative_prompt": "blurry"} if guided else {}
    else:
        found |= {"guidance_scale": 3.0, "negative_prompt": "blurry"} if guided else {"guidance_scale": 1.0}
    if name in ("sd3", "sd35", "flux") or name.startswith("wan"):
        found["max_sequence_length"] = 12
    if name.startswith("wan"):
        found |= {"num_frames": 5} | ({"guidance_scale_2": 2.0} if name == "wan22" and guided else {})
    return found | {"qwen_edit": {"image": image(0)}, "qwen_edit_plus": {"image": [image(0), image(1, 64)]}}.get(
        name, {}
    )


def request(name, guided=True, inputs=None, **options):
    given = arguments(name, guided) | (inputs or {})
    fields = {field: given.pop(field, None) for field in ("height", "width", "guidance_scale")}
    defaults = {"prompts": None if name == "ddpm" else PROMPTS, "group_size": 2, "steps": 4, "seed": 0}
    return rollout.Request(**defaults | fields | options, inputs=given)


def without_spare_memory():
    return mock.patch.object(MemoryBudget, "allowed", property(lambda _: False), create=True)


@contextlib.contextmanager
def fresh_verdicts():
    """Those reached in here, perhaps on a planted kernel, are not seen outside; nor the other way round."""
    with mock.patch.object(trials, "_by_settings", {}), mock.patch.object(narrowing, "_trainers", {}):
        yield


@contextlib.contextmanager
def always_by_row():
    """As on a device where no quicker route gives a row's own bits."""
    with fresh_verdicts(), mock.patch.object(trials, "_quickest", lambda rule, *_: rule.by_row):
        yield


def factory(name):
    return functools.partial(tiny.make, name)


@functools.cache
def adapter(name, seed=0, r=4):
    return trainer_for(tiny.make(name), seed=seed, r=r)


def engine(name, version=None, **options):
    made = rollout.Engine(factory(name), **{"device": "cpu"} | options)
    if version is not None:
        made.update_lora(weightsync.pack(adapter(name), version=version))
    return made


def same(one, other):
    fields = ("media", "latents", "log_probs", "final_latents")
    return all(getattr(one, field).equal(getattr(other, field)) for field in fields)
