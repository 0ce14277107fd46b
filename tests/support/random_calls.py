"""Seeded sequences of an engine's calls, each result checked against a new engine and PEFT.

The trainer's side is a list of the states that it has had. A request must be served in exactly one of them: the one at
which it was sent, or one that a push reached by overtaking it. Nothing here looks inside the engine for an answer.
"""

import collections
import copy
import dataclasses
import functools
import math
import random
import threading
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch
from diffusers.utils import set_weights_and_activate_adapters

import lora
import rollout
import weightsync
from rollout.runtime.work import Control
from tests.support import engines, tiny
from tests.support.adapters import ATTENTION, randomise

NAMES = ("policy", "ema", "style")
PROMPTS = ("a cat", "two dogs on a beach", "fox")
DENOISERS = ("unet", "transformer", "transformer_2")
REFUSALS = (rollout.EngineAsleep, rollout.StaleVersion, lora.AdapterError)
WAIT = 300


class Recipe(NamedTuple):
    seed: int
    dora: bool
    on_encoder: bool


class Held(NamedTuple):
    version: int
    recipe: Recipe
    abandoned: bool = False
    step: float = math.inf  # the first version of the policy to be pushed after it; -1 if it is fixed
    rewound: bool = False  # since the policy was last pushed


@dataclasses.dataclass(frozen=True)
class Truth:
    adapters: dict = dataclasses.field(default_factory=dict)  # each `Held` by its name
    weights: dict = dataclasses.field(default_factory=dict)  # those that were pushed, by component and name
    weights_version: int | None = None


@dataclasses.dataclass
class Sent:
    request: rollout.Request
    samples: list | None
    asleep: bool
    possible: list  # of `Truth`
    pending: object
    cancelled: bool = False


@functools.cache
def _pristine(model):
    return tiny.make(model)


def _modules(pipeline):
    return {name: one for name, one in pipeline.components.items() if isinstance(one, torch.nn.Module)}


def _built(model, weights):
    pipeline = copy.deepcopy(_pristine(model))
    for (component, name), value in weights.items():
        getattr(pipeline, component).get_parameter(name).data.copy_(value)
    return pipeline


def _inject(pipeline, name, recipe):
    """The same factors under any name, and on any values of the base."""
    for component, module in _modules(pipeline).items():
        targets = ATTENTION if component in DENOISERS else []
        if component == "text_encoder" and recipe.on_encoder:
            targets = [path for path, _ in module.named_modules() if path.endswith((".v", "v_proj"))]
        if targets:
            config = peft.LoraConfig(r=2 + recipe.seed, lora_alpha=7, target_modules=targets, use_dora=recipe.dora)
            peft.inject_adapter_in_model(config, module, name)
            yield component, module


@functools.cache
def _factors(model, recipe):
    pipeline, factors = _built(model, {}), {}
    for component, module in _inject(pipeline, "default", recipe):
        named = randomise(module, recipe.seed).named_parameters()
        factors[component] = {path: weight.detach() for path, weight in named if "lora_" in path}
    return lora.Adapter.from_peft(pipeline), factors


def _trainer(model, truth, scales):
    pipeline = _built(model, truth.weights)
    for name in scales:
        recipe = truth.adapters[name].recipe
        for component, module in _inject(pipeline, name, recipe._replace(on_encoder=False)):
            for path, value in _factors(model, recipe)[1][component].items():
                module.get_parameter(path.replace(".default", f".{name}")).data = value.clone()
    for name, module in _modules(pipeline).items():
        if name in DENOISERS and scales:
            set_weights_and_activate_adapters(module, list(scales), list(scales.values()))
        module.eval()
    return pipeline


def _refusal(sent, truth):
    """The error that the request is due in that state, if any."""
    if sent.asleep:
        return rollout.EngineAsleep
    for name in sent.request.scales:
        if name not in truth.adapters and name != "policy":
            return lora.AdapterError
        if name in truth.adapters and truth.adapters[name].abandoned:
            return rollout.StaleVersion
    return None


class Run:
    """`checked` counts what has been compared. `log` has the calls so far, for when a seed fails."""

    def __init__(self, seed, folder, *, models=("sd", "ddpm"), device="cpu", replicas=0):
        self.dice = dice = random.Random(seed)
        self.model, self.replicas, self.folder = dice.choice(models), replicas, folder
        self.options = {"device": device, "max_batch_size": dice.choice([None, 1, 3])}
        self.options |= dice.choice([{}, {}, {"shortcuts": ["fold"]}, {"offload": dice.choice(["model", "layerwise"])}])
        self.truth, self.highest, self.asleep = Truth(), {}, False
        self.log, self.checked, self.parents = [(self.model, self.options)], collections.Counter(), []
        self.sent, self.changes, self.refusals, self.late = [], [], [], []
        self._sending = threading.Lock()
        self.engine = self._start()

    def go(self, rounds):
        check = Control.check

        def between_steps(control):
            with self._sending:  # so a whole round is queued before its first step, and a seed repeats
                if self.late and (call := self.late.pop()):
                    call()
            check(control)

        try:
            with mock.patch.object(Control, "check", between_steps):
                for _ in range(rounds):
                    self._round()
        except BaseException as error:
            error.add_note("\n".join(map(str, self.log)))
            raise
        finally:
            self.engine.close()
        assert not list((self.folder / "sleep").glob("*")), "the engine left its files behind"
        return self.checked

    def _start(self):
        options = self.options | {"checkpoint_dir": self.folder / "kept", "sleep_dir": self.folder / "sleep"}
        if self.replicas:
            return rollout.launch(engines.factory(self.model), replicas=self.replicas, asleep=self.asleep, **options)
        return rollout.Engine(_built(self.model, {}), asleep=self.asleep, **options)

    def _round(self):
        calls = [self._ask] * 6 + [self._push, self._push, self._push_weights, self._push_weights]
        calls += [self._sleep, self._remove, self._push_what_overflows, self._overtake]
        with self._sending:
            for _ in range(self.dice.randint(3, 8)):
                (self._wake if self.asleep and self.dice.random() < 0.6 else self.dice.choice(calls))()
            self.late = self.dice.choices([None, self._overtake, self._cancel], [12, 3, 1], k=16)
        while self.replicas and self.late:  # their steps are in other processes
            (self.late.pop() or int)()
        outcomes = [self._outcome(sent) for sent in self.sent]
        with self._sending:
            self.late = []
        for change in self.changes:
            change.result(WAIT)
        for refusal in self.refusals:
            with pytest.raises(weightsync.UpdateError):
                refusal.result(WAIT)
        self._check_status()
        for sent, outcome in zip(self.sent, outcomes, strict=True):
            self._check(sent, outcome)
        self.sent, self.changes, self.refusals = [], [], []
        if self.dice.random() < 0.2:
            self._resume()

    def _ask(self):
        dice, samples = self.dice, None
        names = dice.sample(NAMES, dice.randint(0, 2))
        names = [name for name in names if name in self.truth.adapters or dice.random() < 0.1]
        stack = {name: dice.choice([1.0, 0.5]) for name in names} if dice.random() < 0.6 else "policy"
        fields = {"steps": 3, "window": dice.choice([(0, 1), (1, 2), (0, 0)]), "seed": dice.randrange(3)}
        fields |= {"adapter": stack or None, "group_size": dice.randint(1, 2), "shared_noise": dice.random() < 0.3}
        if self.model != "ddpm":
            fields["prompts"] = dice.sample(PROMPTS, dice.randint(1, 2))
        request = engines.request(self.model, dice.random() < 0.3, **fields)
        if self.parents and dice.random() < 0.15:
            request = dice.choice(self.parents).branch(0, seed=7)
        elif dice.random() < 0.2:
            samples = sorted(dice.sample(range(request.size), dice.randint(1, request.size)))
        send = dice.choice([self.engine.submit.generate] * 3 + [self.engine.stream])
        self.log.append((send.__name__, dict(request.scales), request.prompts, request.window, samples))
        self.sent.append(Sent(request, samples, self.asleep, [self.truth], send(request, samples=samples)))

    def _push(self, name=None, overtake=False):
        dice = self.dice
        name = name or dice.choice(["policy", *NAMES])
        recipe = Recipe(dice.randrange(2), dice.random() < 0.15, dice.random() < 0.3)
        version = self.highest.get(name, -1) + 1
        if rewind := version > 1 and dice.random() < 0.3:
            version = dice.randrange(version - 1)
        step = math.inf if name in self.highest else -1
        adapters = self.truth.adapters | {name: Held(version, recipe, step=step, rewound=rewind)}
        for other in adapters.keys() - {name} if name == "policy" else ():
            held = adapters[other]
            if rewind:
                numbered_beyond = version < held.version <= self.highest[name] + 1
                pushed_beyond = held.step >= version and not held.rewound
                held = held._replace(abandoned=held.abandoned or numbered_beyond or pushed_beyond)
            adapters[other] = held._replace(step=version if held.step == math.inf else held.step, rewound=False)
        self.truth, self.highest[name] = dataclasses.replace(self.truth, adapters=adapters), version
        self.log.append(("update_lora", name, version, recipe, {"rewind": rewind, "overtake": overtake}))
        pack = weightsync.publish if self.replicas else weightsync.pack
        update = pack(_factors(self.model, recipe)[0], version=version, name=name)
        self.changes.append(self.engine.submit.update_lora(update, rewind=rewind, overtake=overtake))

    def _overtake(self):
        self._push(overtake=True)
        for sent in self.sent:
            sent.possible.append(self.truth)

    def _push_weights(self):
        dice, modules = self.dice, _modules(_pristine(self.model))
        component = dice.choice([*modules, *(name for name in modules if name in DENOISERS)])
        weights = dict(modules[component].named_parameters())
        names = dice.sample(sorted(weights), min(len(weights), dice.choice([2, 20, 1000])))
        factor, last = dice.uniform(0.9, 1.1), self.truth.weights_version
        values = {name: weights[name].detach() * factor + 0.001 for name in names}
        rewind = last is not None and dice.random() < 0.25
        version = dice.randint(0, last) if rewind else 0 if last is None else last + 1
        pushed = self.truth.weights | {(component, name): value for name, value in values.items()}
        self.truth = dataclasses.replace(self.truth, weights=pushed, weights_version=version)
        self.log.append(("update_weights", component, len(names), version, {"rewind": rewind}))
        pack = weightsync.publish_weights if self.replicas else weightsync.pack_weights
        update = pack(values, version=version, component=component)
        self.changes.append(self.engine.submit.update_weights(update, rewind=rewind))

    def _push_what_overflows(self):
        """Only its last tensor does, so the others have been read by the time that it is refused."""
        denoiser = next(module for name, module in _modules(_pristine(self.model)).items() if name in DENOISERS)
        values = {name: weight.detach().double() + 1 for name, weight in list(denoiser.named_parameters())[:9]}
        values[next(reversed(values))] += 1e300
        self.log.append("an update that overflows")
        self.refusals.append(self.engine.submit.update_weights(weightsync.pack_weights(values, version=10**6)))

    def _remove(self):
        if adapters := dict(self.truth.adapters):
            del adapters[name := self.dice.choice(sorted(adapters))]
            self.truth = dataclasses.replace(self.truth, adapters=adapters)
            self.log.append(("remove_lora", name))
            self.changes.append(self.engine.submit.remove_lora(name))

    def _sleep(self):
        level, release = self.dice.randint(1, 2), self.dice.random() < 0.4
        self.log.append(("sleep", level, release))
        self.changes.append(self.engine.submit.sleep(level, release_lora=release))
        self.asleep = True

    def _wake(self):
        self.log.append("wake")
        self.changes.append(self.engine.submit.wake())
        self.asleep = False

    def _cancel(self):
        if cancellable := [sent for sent in self.sent if hasattr(sent.pending, "cancel")]:
            sent = self.dice.choice(cancellable)
            self.log.append("cancel")
            sent.cancelled |= sent.pending.cancel()

    def _resume(self):
        """What a rewind abandoned must not come back as it was, and a trainer would push it again."""
        self.log.append("close and resume")
        self.engine.close()
        self.engine = self._start()
        self.highest = {name: held.version for name, held in self.truth.adapters.items()}
        served = self.engine.status()["adapters"]
        for name, held in self.truth.adapters.items():
            if held.abandoned:
                assert served.get(name, {}).get("version") != held.version, f"the abandoned {name} was resumed"
                update = weightsync.pack(_factors(self.model, held.recipe)[0], version=held.version, name=name)
                self.engine.update_lora(update, rewind=True)
            step = math.inf
            if name < "policy" and "policy" in self.highest and not held.abandoned:  # they resume in order of name
                step = self.highest["policy"]
            self.truth.adapters[name] = Held(held.version, held.recipe, step=step if held.version else -1)
        self._check_status()
        self.checked["resumes"] += 1

    def _outcome(self, sent):
        try:
            if hasattr(sent.pending, "result"):
                return sent.pending.result(WAIT)
            return rollout.Rollout.concat(list(sent.pending))
        except Exception as error:
            return error

    def _labels(self, truth, names):
        held = {name: truth.adapters[name] for name in names if name in truth.adapters}
        return {name: (one.version, _factors(self.model, one.recipe)[0].digest) for name, one in held.items()}

    def _check_status(self):
        status = self.engine.status()
        served = {name: (one["version"], one["digest"]) for name, one in status["adapters"].items()}
        assert served == self._labels(self.truth, NAMES)
        assert status.get("weights", {}).get("version") == self.truth.weights_version
        assert (status["state"] == "asleep") == self.asleep

    def _check(self, sent, outcome):
        if sent.cancelled:
            assert isinstance(outcome, rollout.Cancelled), outcome
        elif isinstance(outcome, REFUSALS):
            assert type(outcome) in {_refusal(sent, truth) for truth in sent.possible}, outcome
            self.checked["refusals"] += 1
        elif sent.request.starts and "keeps its parent's encoded prompt" in str(outcome):
            assert any(map(_touches_encoders, sent.possible)), outcome
        elif isinstance(outcome, Exception):
            raise AssertionError(f"a request failed with {outcome!r}") from outcome
        else:
            self._check_samples(sent, outcome)

    def _check_samples(self, sent, made):
        labels = {name: (version, digest) for name, version, digest, _ in made.adapters}
        fitting = [
            truth
            for truth in sent.possible
            if not _refusal(sent, truth)
            and (self._labels(truth, sent.request.scales), truth.weights_version) == (labels, made.weights_version)
        ]
        assert fitting, f"the trainer never had {labels} on the weights {made.weights_version}, or not at that time"
        # After a rewind, two states can have the same version numbers.
        truth = next((truth for truth in fitting if self._is_made_in(truth, sent, made)), None)
        assert truth, "the samples or their base differ from a new engine's"
        self.checked["rollouts"] += 1
        if made.log_probs.numel() and self.options["device"] == "cpu":
            trainer = _trainer(self.model, truth, {name: scale for name, _, _, scale in made.adapters})
            assert torch.equal(rollout.replay(trainer, made), made.log_probs), "the replay differs"
            self.checked["replays"] += 1
        if made.log_probs.numel() and not _touches_encoders(truth):
            self.parents.append(copy.deepcopy(made[:1]))
        for conditioning in made.conditioning:  # as a trainer's prompt dropout does
            for tensor in (conditioning or {}).values():
                tensor.zero_()

    def _is_made_in(self, truth, sent, made):
        with rollout.Engine(_built(self.model, truth.weights), **self.options, prompt_cache_bytes=0) as new:
            for name, held in truth.adapters.items():
                if name in sent.request.scales:
                    adapter = _factors(self.model, held.recipe)[0]
                    new.update_lora(weightsync.pack(adapter, version=held.version, name=name))
            wanted = new.generate(sent.request, samples=sent.samples)
        if (made.base, made.adapters) != (wanted.base, wanted.adapters):
            return False
        if "shortcuts" in self.options:  # folded steps depend on their batch, by rounding
            close = torch.allclose(made.final_latents, wanted.final_latents, rtol=1e-4, atol=1e-4)
            return close and (made.media.int() - wanted.media.int()).abs().max() <= 1
        return engines.same(made, wanted)


def _touches_encoders(truth):
    pushed = any(component not in DENOISERS for component, _ in truth.weights)
    return pushed or any(held.recipe.on_encoder for held in truth.adapters.values())
