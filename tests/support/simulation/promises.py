"""A plain model of what a group promises: its calls take effect one at a time, wholly or not at all.

It shares no code with the product. Where a caller never heard how its call ended, it keeps both possible states.
"""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import lora
import rollout
from tests.support.simulation.world import Refusal
from weightsync import UpdateError

UNHEARD = object()
NAMES = ("policy", "other")
TENSORS = "abcde"
FAULTY = re.compile("died|no replica c|other base weights|did not start|is lost|timed out|no checkpoint")


@dataclasses.dataclass
class Call:
    verb: str
    name: str = "policy"
    version: int | None = None  # or the least that a request takes
    digest: str | None = None
    values: dict[str, int] | None = None  # of some of the `TENSORS`
    level: int = 0
    size: int = 0
    rewind: bool = False
    overtake: bool = False
    seconds: float | None = None  # a push's timeout, or a request's wait
    cancelled: bool = False  # and was told that it was in time
    outcome: Any = UNHEARD
    began: float = 0.0
    ended: float = 0.0

    @property
    def failed(self):
        return isinstance(self.outcome, Exception)


class Slot(NamedTuple):
    version: int | None = None
    digest: str | None = None
    highest: int = -1


class State(NamedTuple):
    level: int
    policy: Slot = Slot()
    other: Slot = Slot()
    weights: Slot = Slot()
    values: frozenset[tuple[str, int]] = frozenset()  # of all that have been updated, by the engine's names
    abandoned: bool = False  # `other` is from a run that `policy` has been rewound from
    other_step: float = -1  # the first version of `policy` to be pushed after `other` changed; -1 if it is fixed
    other_rewound: bool = False  # since `policy` was last pushed

    def too_old_for(self, call):
        """With no `policy`, a request for it counts the versions of the weights."""
        slot = self.weights if call.name == "policy" and not self.policy.digest else getattr(self, call.name)
        behind = call.version is not None and (slot.version is None or slot.version < call.version)
        return behind or (call.name == "other" and self.abandoned)

    def adapters(self):
        return {name: slot[:2] for name in NAMES if (slot := getattr(self, name)).digest}


class Model:
    def __init__(self, state):
        self.states = {state}

    def follow(self, calls, faultless):
        """`calls` are in the order sent. If the run is `faultless`, only the state can refuse one."""
        for at, call in enumerate(calls):
            if call.cancelled:
                assert call.outcome is UNHEARD or call.failed, f"cancelled in time, and yet done: {call}"
            if call.failed:
                self._check_error(call, calls[at + 1 :], faultless)
            elif call.verb == "generate":
                self._check_samples(call, calls[at + 1 :])
            else:
                self.states = _all_after(self.states, call)
                assert self.states, f"acknowledged, where it had to be refused: {call}"

    def observe(self, status):
        """Returns a state, which is now known but for the values that unheard updates may have left."""
        shown = _shown(status)
        fitting = {state for state in self.states if (state.level, state.adapters(), state.weights[:2]) == shown}
        assert fitting, f"status shows {shown}, and the state is one of {self.states}"
        self.states = fitting
        for replica in status["replicas"]:
            if replica["state"] in ("awake", "asleep"):
                assert _shown(replica) == shown, f"{replica} serves, but not {shown}"
            else:
                assert replica["state"] == "restarting" or replica["error"], f"no reason is given for {replica}"
        return min(fitting, key=repr)

    def observe_weights(self, version, values, where):
        fitting = {state for state in self.states if (state.weights.version, state.values) == (version, values)}
        assert fitting, f"{where} has {sorted(values)} as version {version}, and the state is one of {self.states}"
        self.states = fitting

    def _check_error(self, call, later, faultless):
        error = call.outcome
        slots = [getattr(state, call.name) for state in self.states]
        if isinstance(error, rollout.Cancelled):
            due = call.cancelled
        elif isinstance(error, rollout.EngineAsleep | rollout.StaleVersion | lora.AdapterError) and _may_move(
            call, later
        ):
            due = True
        elif isinstance(error, rollout.EngineAsleep):
            due = any(state.level for state in self.states)
        elif isinstance(error, rollout.StaleVersion):
            due = any(state.too_old_for(call) for state in self.states)
        elif isinstance(error, lora.AdapterError):
            due = any(slot.digest is None for slot in slots)
        elif isinstance(error, UpdateError) and not FAULTY.search(str(error)):
            due = any(_after(state, call) is None for state in self.states)
        elif isinstance(error, UpdateError) and "timed out" in str(error):
            due = call.seconds is not None and call.ended - call.began >= call.seconds - 1e-6
        else:
            due = not faultless and (isinstance(error, Refusal) or FAULTY.search(str(error)))
        assert due, f"nothing explains the error of {call}"

    def _check_samples(self, call, later):
        if call.outcome is UNHEARD:
            return
        assert [sample for part in call.outcome for sample in part.samples] == list(range(call.size)), call
        labels = {(part.version, part.digest, part.base) for part in call.outcome}
        assert len(labels) == 1, f"one request has several policies: {call}"
        ((version, digest, base),) = labels
        assert base == "base", f"served by other weights: {call}"
        counted = version if digest else call.outcome[0].weights_version
        assert call.version is None or (counted is not None and counted >= call.version), f"too old: {call}"
        fresh = any(not state.too_old_for(call) for state in self.states)
        assert fresh or _may_move(call, later), f"served by an abandoned run: {call}"
        assert call.seconds or any(not state.level for state in self.states), f"served asleep: {call}"
        allowed = {getattr(state, call.name).digest for state in self.states}
        allowed |= {one.digest for one in _may_move(call, later) if one.name == call.name and not one.failed}
        assert digest in allowed, f"served by none of {allowed}: {call}"
        self._check_weights(call, later)

    def _check_weights(self, call, later):
        weights = {(part.weights_version, part.weights) for part in call.outcome}
        assert len(weights) == 1, f"one request has several sets of weights: {call}"
        if not call.seconds:
            self.observe_weights(*weights.pop(), call)
            return
        met, states = set(self.states), self.states
        for one in later:
            if one.verb == "update_weights" and not one.failed:
                met |= (states := _all_after(states, one))
        assert weights <= {(state.weights.version, state.values) for state in met}, f"no sum of updates: {call}"


def _may_move(call, later):
    """The later changes that a request may meet: those that overtake it, or any if it waits."""
    changes = [one for one in later if one.verb != "generate" and call.verb == "generate"]
    return [one for one in changes if one.overtake or call.seconds]


def _all_after(states, call):
    after = {_after(state, call) for state in states} - {None}
    return states | after if call.outcome is UNHEARD else after


def _after(state, call):
    """None if it must be refused."""
    slot = getattr(state, call.name)
    match call.verb:
        case "update_lora" if call.rewind or call.version > slot.highest:
            state = _beside_policy(state, call) if call.name == "policy" else _beside_other(state, call)
            return state._replace(**{call.name: Slot(call.version, call.digest, call.version)})
        case "update_weights" if call.rewind or call.version > slot.highest or slot[:2] == (call.version, call.digest):
            values = dict(state.values) | {f"unet.{name}": value for name, value in call.values.items()}
            return state._replace(
                weights=Slot(call.version, call.digest, call.version), values=frozenset(values.items())
            )
        case "remove_lora" if slot.digest:
            return state._replace(**{call.name: Slot(highest=slot.highest)})
        case "sleep":
            return state._replace(level=max(state.level, call.level))
        case "wake":
            return state._replace(level=0)
        case "add_replicas":
            return state
    return None


def _beside_policy(state, call):
    """A push that takes `policy` back abandons an `other` that is numbered beyond it, or was pushed beyond it."""
    latest = state.policy.highest
    numbered_beyond = call.version < state.other.highest <= latest + 1
    pushed_beyond = state.other_step >= call.version and not state.other_rewound
    abandoned = state.abandoned or (call.version <= latest and (numbered_beyond or pushed_beyond))
    step = call.version if state.other_step == math.inf else state.other_step
    return state._replace(abandoned=abandoned, other_step=step, other_rewound=False)


def _beside_other(state, call):
    step = -1 if (state.other.highest, call.version) == (-1, 0) else math.inf
    return state._replace(abandoned=False, other_step=step, other_rewound=call.version <= state.other.highest)


def _shown(status):
    adapters = {name: (held["version"], held["digest"]) for name, held in status["adapters"].items()}
    weights = status.get("weights", {})
    return status["level"], adapters, (weights.get("version"), weights.get("digest"))
