"""Every flag takes only a bool, as "no" would count as true."""

import inspect
from unittest import mock

import pytest

import lora
import rollout
import sleepwake
from rollout.omni import Workers
from tests.support import engines
from tests.support.adapters import net

VERBS = ("update_lora", "update_weights", "sleep", "generate", "stream")
NEEDED = {"steps": 1, "seed": 0}


def flags_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if isinstance(one.default, bool) or one.name == "batch_invariant"]


def assert_refuses_text(function):
    """Its other arguments are stand-ins, as a flag is checked before anything is done."""
    required = [
        one
        for one in inspect.signature(function).parameters.values()
        if one.name in NEEDED or (one.default is one.empty and one.kind is not one.VAR_KEYWORD)
    ]
    others = {one.name: NEEDED.get(one.name, mock.Mock()) for one in required}
    assert flags_of(function)
    for flag in flags_of(function):
        if flag != "shortcuts":  # which is also a list, and is checked with the model
            with pytest.raises(ValueError, match=f"{flag} must be True or False, not 'no'"):
                function(**others, **{flag: "no"})


@pytest.mark.parametrize(
    "function",
    [
        *(lora.Manager, sleepwake.Sleeper, rollout.Engine, rollout.launch, rollout.Request, rollout.Rollout.concat),
        *(rollout.replay, rollout.predict, rollout.check_family),
    ],
)
def test_a_function(function):
    assert_refuses_text(function)


@pytest.mark.parametrize("option", ["compile", "fused_lora"])
def test_an_option_of_a_back_end(option):
    with pytest.raises(ValueError, match=f"{option} must be True or False"):
        rollout.Engine("./no/such/folder", **{option: "no"})


def test_the_methods_of_engines_groups_and_managers():
    engine, group = engines.engine("ddpm"), rollout.EngineGroup("group", mock.Mock())
    for owner in (engine, engine.submit, group, group.submit, object.__new__(Workers)):
        methods = [getattr(owner, verb) for verb in VERBS if hasattr(owner, verb)]
        for method in filter(flags_of, methods):
            assert_refuses_text(method)
    assert_refuses_text(lora.Manager(net()).add)
