"""An error's message is under 2,000 characters whatever the input, and its type is the one that callers catch."""

import dataclasses
import errno
import inspect
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lora
import rollout
import sleepwake
import weightsync
from lora.errors import shortened
from rollout.cli.main import main
from rollout.cluster.group import GroupSubmit
from tests.support import engines, tiny
from tests.support.adapters import LAYERS, adapter_for, net, with_peft
from tests.test_source import public_functions

LONG = "x" * 10**6
MANY = [f"key{number}" for number in range(5000)]
HUGE = 10**4000


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused(kind, cause, function, *arguments, **options):
    with pytest.raises(kind) as refusal:
        function(*arguments, **options)
    size = len(str(refusal.value))
    assert size < 2000
    assert cause in str(refusal.value)


def factors(names):
    return {f"{name}.lora_{part}.weight": torch.ones(1, 1) for name in names for part in "AB"}


@pytest.mark.parametrize(
    "error",
    [
        ValueError(LONG),
        ValueError(MANY),
        ValueError(*MANY),
        KeyError("\0" * 10**6),
        KeyError(tuple(MANY)),
        OSError(LONG),
        OSError(errno.EIO, LONG),
        FileNotFoundError(errno.ENOENT, "gone", "\U000e0001" * 10**4, None, Path(LONG)),
    ],
    ids=lambda error: type(error).__name__,
)
def test_any_librarys_error_is_shortened_and_still_crosses_processes(error):
    for one in (shortened(error), pickle.loads(pickle.dumps(error))):
        size = len(str(one))
        assert type(one) is type(error)
        assert 0 < size < 2000


def test_every_public_function_shortens_its_errors():
    """Python's own refusal of an unknown keyword quotes it whole."""
    # Users subclass the first five, and call them through an engine. A Pending's errors are shortened by its engine.
    others = ("Denoisers", "Family", "LayerKind", "Sampler", "TextFamily", "Pending")
    functions = [pair for package in ("lora", "weightsync", "rollout") for pair in public_functions(package)]
    functions += [(f"submit.{name}", one) for name, one in inspect.getmembers(GroupSubmit, inspect.isfunction)]
    too_long = []
    for name, function in functions:
        if inspect.isfunction(function) and name.partition(".")[0] not in others:
            with pytest.raises(TypeError) as refusal:
                function(**{LONG: None})
            too_long += [name] * (len(str(refusal.value)) >= 2000)
    assert not too_long


def test_a_short_error_is_left_alone():
    error = shortened(FileNotFoundError(errno.ENOENT, "gone", "a" * 500))
    assert (error.args, error.filename) == ((errno.ENOENT, "gone"), "a" * 500)
    frozen = dataclasses.make_dataclass("Frozen", [], bases=(Exception,), frozen=True)()
    assert shortened(frozen) is frozen


@pytest.mark.parametrize(
    "field", ["group_size", "steps", "seed", "sampler", "eta", "window", "height", "lora_scale", "min_version"]
)
def test_a_request_with_text_in_the_wrong_place(field):
    refused(ValueError, field, rollout.Request, **{"steps": 2, "seed": 0, field: LONG})


def test_a_request_with_huge_values():
    refused(ValueError, "prompts", rollout.Request, [*MANY, None], steps=2, seed=0)
    refused(ValueError, "steps must be at least 1", rollout.Request, steps=-HUGE, seed=0)
    refused(ValueError, "steps must be at least 1", rollout.Request, steps=-(HUGE**2), seed=0)
    refused(ValueError, "at most 10,000 steps", rollout.Request, steps=HUGE, seed=0)
    refused(ValueError, "is not within", rollout.Request, steps=2, seed=0, window=(-HUGE, HUGE))


def test_absurd_requests():
    with engines.engine("flux") as engine:
        for cause, fields in (
            ("at most 262,144 samples", {"group_size": 10**9}),
            ("at most 262,144 samples", {"group_size": HUGE}),
            ("one sample's pixels", {"height": HUGE}),
        ):
            refused(ValueError, cause, engine.generate, engines.request("flux", **fields))
        refused(ValueError, "samples must", engine.generate, engines.request("flux", group_size=HUGE), samples=MANY)


def test_a_schedule_of_many_steps_that_does_not_fall():
    scheduler = tiny.make("sd3").scheduler
    refused(ValueError, "do not fall", rollout.Schedule.flow, scheduler, 5000, sigmas=[0.5] * 5000)


def test_adapters():
    read = lora.Adapter.from_state_dict
    refused(lora.AdapterError, "no LoRA tensors", read, dict.fromkeys([LONG, *MANY], torch.ones(1)))
    refused(lora.AdapterError, "4992 more", read, factors("a") | dict.fromkeys(MANY, torch.ones(1)))
    refused(lora.AdapterError, "adapter_name=", read, {f"a.lora_A.{name}.weight": torch.ones(1, 1) for name in MANY})
    refused(lora.AdapterError, "no LoRA adapter named", lora.Adapter.from_peft, net(), LONG)
    refused(RuntimeError, "x" * 50, lora.Adapter.from_peft, with_peft(net(), LAYERS), dtype=LONG)
    refused(lora.AdapterError, "has no file", lora.Adapter.load, ".", weight_name=LONG)
    refused(OSError, "name too long", read(factors("a")).save, LONG)
    refused(OSError, "name too long", read(factors("a")).save_diffusers, LONG, component="unet")
    with pytest.warns(UserWarning, match="unknown here") as caught:
        read(factors("a"), {f"use_{LONG}": True})
    assert [len(str(warning.message)) < 2000 for warning in caught] == [True]


def test_a_manager():
    manager = lora.Manager(net())
    for method in (manager.activate, manager.remove, manager.pin, manager.unpin):
        refused(lora.AdapterError, "no adapter named", method, LONG)
    refused(lora.AdapterError, "do not bind", manager.add, "a", lora.Adapter.from_state_dict(factors([LONG, *MANY])))
    refused(RuntimeError, "device", lora.Manager, net(), device=LONG)
    refused(re.error, "group name", lora.Manager(net(), target_modules=f"(?P<{LONG}!>a)").plan, adapter_for(net()))
    refused(ValueError, "member names", lora.Packing, LONG, [])
    refused(ValueError, "multiples of groups", lora.Packing, "qkv", MANY, [1] * len(MANY), groups=2)
    refused(TypeError, "LayerKind", lora.register_kind, MANY)
    refused(TypeError, "Family", rollout.register_family, MANY)


def test_a_sleep_that_cannot_write():
    directory = Path(*["d" * 200] * 15)
    directory.parent.mkdir(parents=True)
    directory.touch()
    refused(sleepwake.SleepError, "cannot write", sleepwake.Sleeper(net(), directory=directory).sleep, 2)


def test_options():
    refused(ValueError, "offload must", sleepwake.Sleeper, net(), offload=LONG)
    refused(ValueError, "sleep level", sleepwake.Sleeper(net()).sleep, LONG)
    refused(ValueError, "sleep level", engines.engine("ddpm").sleep, LONG)
    refused(ValueError, "max_cached_adapters", lora.Manager, net(), max_cached_adapters=-HUGE)
    refused(ValueError, "keep_checkpoints", engines.engine, "ddpm", checkpoint_dir=".", keep_checkpoints=-HUGE)
    refused(ValueError, "stall_timeout", rollout.launch, "model", stall_timeout=LONG)
    refused(ValueError, "timeout must", engines.engine("ddpm").update_lora, None, timeout=LONG)


def test_updates():
    adapter = adapter_for(net())
    refused(ValueError, "version must", weightsync.pack, adapter, version=LONG)
    refused(ValueError, "version must", weightsync.pack, adapter, version=HUGE)
    refused(ValueError, "name must", weightsync.pack, adapter, version=0, name=MANY)
    with engines.engine("ddpm") as engine:
        engine.update_lora(weightsync.pack(engines.adapter("ddpm"), version=1, name=LONG))
        stale = weightsync.pack(engines.adapter("ddpm"), version=0, name=LONG)
        refused(weightsync.UpdateError, "is stale", engine.update_lora, stale)
        refused(weightsync.UpdateError, "corrupt", engine.update_lora, weightsync.Update(LONG.encode(), stale.buffer))


@pytest.fixture(scope="module")
def batch():
    with engines.engine("ddpm") as engine:
        return engine.generate(engines.request("ddpm", steps=2))


def test_replay(batch):
    pipeline = tiny.make("ddpm")
    refused(ValueError, "guidance must", rollout.replay, pipeline, batch, guidance=LONG)
    refused(ValueError, "sigma must", rollout.predict, pipeline, batch, batch.final_latents, torch.rand(10**5))
    for picks in (LONG, MANY, list(range(10**5)), range(10**12), range(-(10**12), 0)):
        refused(IndexError, "samples must", batch.__getitem__, picks)
        refused(ValueError, "samples must", rollout.replay, pipeline, batch, samples=picks)
        refused(ValueError, "steps must", rollout.replay, pipeline, batch, steps=picks)


def test_rollout_files(batch):
    refused(OSError, "name too long", batch.save, LONG)
    refused(OSError, "x" * 50, rollout.Rollout.load, LONG)
    batch.save("good")
    tensors = load_file("good")
    good = json.loads(tensors["description"].numpy().tobytes())

    def load(description, version=4):
        text = description if isinstance(description, str) else json.dumps(good | description)
        changed = {"description": torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)}
        Path("bad").unlink(missing_ok=True)
        save_file(tensors | changed, "bad", {"lorasync.rollout": json.dumps({"format": version})})
        return rollout.Rollout.load("bad")

    refused(ValueError, "upgrade lorasync", load, {}, LONG)
    refused(ValueError, "not a whole", load, {"samples": [good["samples"][0] | {"policy": LONG}]})
    refused(ValueError, "not a whole", load, {"bases": [{"weights": MANY}]})
    refused(ValueError, "not a whole", load, "[" * 10**5)
    foreign = load({"recipes": [good["recipes"][0] | {"family": LONG}]})
    refused(ValueError, "register_family", rollout.replay, tiny.make("ddpm"), foreign)
    other = load({"bases": [good["bases"][0] | {"digest": LONG}]})
    refused(ValueError, "one base model", rollout.Rollout.concat, [batch, other])


FILES = {
    "wrong.jsonl": json.dumps({"prompt": MANY}),
    "deep.jsonl": "[" * 10**5,
    "wide.csv": LONG,
    "fields.jsonl": json.dumps(dict.fromkeys(["prompt", *MANY], "a")),
}
COMMANDS = {
    "invalid choice": [LONG],
    "unrecognized arguments": ["inspect", "a", *MANY],
    "--steps: must be": ["generate", "./model", f"--steps={LONG}"],
    "--offload: invalid choice": ["generate", "./model", f"--offload={LONG}"],
    "name too long": ["inspect", LONG],
    "no model folder": ["generate", f"./{LONG}", f"--input=a={'[' * 10**5}"],
    "cannot read the image": ["generate", "./model", f"--image={LONG}"],
    "--samples can be at most": ["generate", "./model", f"--samples={10**9}"],
    "at most 10,000 steps": ["generate", "./model", f"--steps={10**7}"],
    "must be some text": ["generate", "./model", "--prompts-file=wrong.jsonl"],
    "nested too deeply": ["generate", "./model", "--prompts-file=deep.jsonl"],
    "field limit": ["generate", "./model", "--prompts-file=wide.csv"],
    "Not using the fields": ["generate", "./model", "--prompts-file=fields.jsonl"],
}


@pytest.mark.parametrize("cause", COMMANDS)
def test_the_command_line(cause, capsys):
    for name, text in FILES.items():
        Path(name).write_text(text)
    try:
        code = main(COMMANDS[cause])
    except SystemExit as stop:
        code = stop.code
    printed = capsys.readouterr().err
    size = len(printed)
    assert size < 2000
    assert code in (1, 2)
    assert cause in printed
