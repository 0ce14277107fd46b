"""A plain model of what a group promises: its calls take effect one at a time, wholly or not at all.

It shares no code with the product. Where a caller never heard how its call ended, it keeps both possible states.
"""

import dataclasses
import re
from typing import Any, NamedTuple

import lora
import rollout
from tests.support.simulation.world import Refusal
from weightsync import UpdateError

UNHEARD = object()
NAMES = ("policy", "other")
FAULTY = re.compile("died|no replica c|other base weights|did not start|is lost|timed out|no checkpoint")


@dataclasses.dataclass
class Call:
    verb: str
    name: str = "policy"
    version: int | None = None  # or the least that a request takes
    digest: str | None = None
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
                after = {_after(state, call) for state in self.states} - {None}
                self.states = self.states | after if call.outcome is UNHEARD else after
                assert self.states, f"acknowledged, where it had to be refused: {call}"

    def observe(self, status):
        """Returns the state, which is now known."""
        shown = status["level"], _adapters(status)
        fitting = {state for state in self.states if (state.level, state.adapters()) == shown}
        assert fitting, f"status shows {shown}, and the state is one of {self.states}"
        self.states = fitting
        for replica in status["replicas"]:
            if replica["state"] in ("awake", "asleep"):
                assert (replica["level"], _adapters(replica)) == shown, f"{replica} serves, but not {shown}"
            else:
                assert replica["state"] == "restarting" or replica["error"], f"no reason is given for {replica}"
        return min(fitting, key=repr)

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
            due = any(slot.version is None or slot.version < call.version for slot in slots)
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
        assert call.version is None or (version is not None and version >= call.version), f"too old: {call}"
        assert call.seconds or any(not state.level for state in self.states), f"served asleep: {call}"
        allowed = {getattr(state, call.name).digest for state in self.states}
        allowed |= {one.digest for one in _may_move(call, later) if one.name == call.name and not one.failed}
        assert digest in allowed, f"served by none of {allowed}: {call}"


def _may_move(call, later):
    """The later changes that a request may meet: those that overtake it, or any if it waits."""
    changes = [one for one in later if one.verb != "generate" and call.verb == "generate"]
    return [one for one in changes if one.overtake or call.seconds]


def _after(state, call):
    """None if it must be refused."""
    slot = getattr(state, call.name)
    match call.verb:
        case "update_lora" if call.rewind or call.version > slot.highest:
            return state._replace(**{call.name: Slot(call.version, call.digest, call.version)})
        case "remove_lora" if slot.digest:
            return state._replace(**{call.name: Slot(highest=slot.highest)})
        case "sleep":
            return state._replace(level=max(state.level, call.level))
        case "wake":
            return state._replace(level=0)
        case "add_replicas":
            return state
    return None


def _adapters(status):
    return {name: (held["version"], held["digest"]) for name, held in status["adapters"].items()}
