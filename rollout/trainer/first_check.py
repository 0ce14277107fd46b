"""Checking the first on-policy replay of each version, with one wait for the device and no collective."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lora import fsdp, marks
from rollout.errors import ReplayMismatch
from rollout.families import Denoisers
from rollout.policy import Applied
from rollout.result import Rollout, samples_of
from rollout.scales import POLICY
from rollout.trainer import causes, stack_causes
from rollout.trainer.batching import newest, spec_of
from rollout.trainer.pushed import are_unchanged, moved, pushed_weights

_KEPT = 64
# For each model, the versions that it has been checked against, oldest first.
_checked: "weakref.WeakKeyDictionary[nn.Module, list[object]]" = weakref.WeakKeyDictionary()


class FirstCheck:
    """Does nothing once the version has been checked, or where the replay is not meant to be exact."""

    def __init__(self, pipeline: Any, denoisers: Denoisers, rollout: Rollout, rows: list[int], wanted: bool) -> None:
        self._pipeline, self._denoisers, self._rollout = pipeline, denoisers, rollout
        self._places = newest(rollout, rows)
        self._rows = [rows[place] for place in self._places]
        self._watch = causes.AutocastWatch(denoisers)
        self._sample = sample = samples_of(rollout)[self._rows[0]]
        self._trained = trained = sample.policy.trained
        if trained and trained.name != POLICY and POLICY in (sample.unserved or ()):
            self._trained = None  # the stack went without its policy, so nothing tells when a trainer is on-policy
        base, spec = sample.policy.base, spec_of(sample)
        weights = base and base.digest, sample.policy.weights_version
        self._version = weights, sample.policy.stack, spec.precision, spec.batch_invariant
        self._checked = _checked.setdefault(next(iter(denoisers.modules.values())), [])
        unchecked = wanted and rollout.exact and self._version not in self._checked
        self._pushed = pushed_weights(denoisers, sample.policy) if unchecked else []
        self._due = bool(unchecked and (self._trained or self._pushed))
        self._left_behind: list[str] = []
        self._active: list[str] = []
        self._marks: dict[nn.Module, marks.Mark] = {}
        if self._due and self._trained:
            self._find_adapter(self._trained)
        elif self._due:  # with an adapter more or fewer switched on, the trainer means another policy
            self._due = len(causes.active_adapters(denoisers)) == stack_causes.count_applied(denoisers, sample)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._watch.watching() if self._due else contextlib.nullcontext():
            yield

    def compare(self, log_probs: Tensor, columns: Tensor) -> None:
        """`columns` has the column of each of `log_probs`."""
        if not self._due:
            return
        if len(self._places) < len(columns):
            log_probs = log_probs.index_select(0, self._denoisers.upload(torch.tensor(self._places, device="cpu")))
            columns = columns[self._places]
        if not self._rollout.stochastic[self._rows].gather(1, columns).any():
            return
        recorded = self._denoisers.upload(self._rollout.log_probs[self._rows].gather(1, columns))
        probes = [mark.may_hold(model) for model, mark in self._marks.items()]
        readings = [causes.gap_between(log_probs.detach(), recorded), *(one for one in probes if one is not None)]
        gap, *unmoved = torch.stack([one.to(log_probs.device, torch.float32) for one in readings]).tolist()
        own = self._own_causes() if gap and all(unmoved) else None
        if gap and own is None:
            return
        self._checked[:] = [*self._checked[-_KEPT:], self._version]
        if own is not None:
            warnings.warn(self._message(gap, own), ReplayMismatch, stacklevel=3)

    def _find_adapter(self, trained: Applied) -> None:
        self._active = causes.active_adapters(self._denoisers)
        for model in self._denoisers.modules.values():
            if mark := marks.find(model, trained.digest):
                self._marks[model] = mark
        if self._marks:
            self._due = all(mark.adapter_name in self._active for mark in self._marks.values())
        else:  # another process took the snapshot; shards cannot be compared with it
            self._due = bool(self._active) and not self._sharded()

    def _sharded(self) -> bool:
        return any(map(fsdp.process_groups, self._denoisers.modules.values()))

    def _own_causes(self) -> list[str] | None:
        """What is amiss with the trained adapter itself, or None if the trainer is not on-policy."""
        policy = self._sample.policy
        if are_unchanged(self._pushed, policy):
            return self._adapter_causes(self._trained) if self._trained else []
        # A step moves both, so a trained adapter that has not moved was pushed after it, and without the weights.
        own = self._adapter_causes(self._trained) if self._trained and causes.trains_lora(self._denoisers) else None
        self._left_behind = (
            [] if own is None else causes.moved(list(moved(self._pushed, policy)), policy.weights_version)
        )
        return own if self._left_behind else None

    def _adapter_causes(self, trained: Applied) -> list[str] | None:
        found = []
        for model, mark in list(self._marks.items())[:1]:
            found += causes.factor_dtype(model, mark.adapter_name, mark.pushed_dtype)
        if self._holds(trained):
            return found + causes.lora_scale(trained)
        with causes.without_weight(self._denoisers, self._pipeline, trained) as weighted:
            return found if weighted and self._holds(trained) else None

    def _holds(self, trained: Applied) -> bool:
        if self._marks:
            return all(mark.holds(model) for model, mark in self._marks.items())
        return any(trained.digest in marks.digests_of(self._pipeline, name) for name in self._active)

    def _message(self, gap: float, own: list[str]) -> str:
        lower = stack_causes.differences(self._pipeline, self._denoisers, self._sample, hashing=not self._sharded())
        found = causes.local(self._denoisers, self._rollout, self._rows, self._watch) + lower.causes + own
        found += self._left_behind
        found = (found or lower.doubts) + causes.trained(causes.unpushed(self._denoisers, self._sample.policy.base))
        held, versions = [], []
        if self._trained:
            held.append("the adapter")
            versions.append(f"version {self._trained.version}")
        if self._pushed and not self._left_behind:
            held.append("the pushed weights")
            versions.append(f"weights version {self._sample.policy.weights_version}")
        heading = (
            f"the trainer has {' and '.join(held)} that made this rollout ({', '.join(versions)}), "
            f"but its log-probs differ by up to {gap:.2g}."
        )
        seen = "".join(f"\n- {cause}" for cause in found)
        return f"{heading}{seen}\nFor every cause, call rollout.diagnose(model, rollout) on every rank"
