"""Checking on-policy replays against their rollouts, with one wait for the device and no collective.

Each rollout is checked once in each size of batch, the first time that the trainer holds what the engine held.
"""

import contextlib
import dataclasses
import enum
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lora.compare import largest_gap
from lora.errors import warn_user
from lora.peft import layers, marks
from rollout.errors import ReplayMismatch
from rollout.families import Denoisers
from rollout.result.policy import POLICY, Applied
from rollout.result.rollout import Rollout, samples_of
from rollout.sampling.spec import Sample
from rollout.trainer import adapter_causes, causes, stack_causes
from rollout.trainer.scoring import is_sharded, newest, spec_of
from weightsync.weights.marks import Trained

OnMismatch = Literal["raise", "warn"]

_KEPT = 256  # outcomes for each model
_FLOAT32_ROUNDING = 1e-5
_UNSERVED = (
    f"Push what you train before the first request: an adapter under the name {POLICY!r}, which is the default, and "
    "other weights with update_weights. To use another name, give it as Request(adapter=...), and to sample the base "
    "model on purpose, give adapter=None."
)


class _Outcome(enum.Enum):
    PASSED = enum.auto()  # exactly, or with a warning of rounding
    WARNED = enum.auto()  # of a mismatch, which still raises for a caller who has not asked for warnings


@dataclasses.dataclass
class _History:
    """One model's checks."""

    # By version and kind of call, oldest first, with the time of each. A check covers the samples made before it.
    outcomes: dict[tuple[str, str], tuple[_Outcome, float]] = dataclasses.field(default_factory=dict)
    # When it was last seen to compute as an engine without its policy. Samples from before then are a later epoch's.
    untrained_at: float = -1.0


_histories: "weakref.WeakKeyDictionary[nn.Module, _History]" = weakref.WeakKeyDictionary()


class FirstCheck:
    """The check of one replay, skipped if such a replay has been checked. One not `as_sampled` cannot be exact."""

    def __init__(
        self,
        pipeline: Any,
        denoisers: Denoisers,
        rollout: Rollout,
        rows: list[int],
        batches: Sequence[Sequence[int]],
        on_mismatch: OnMismatch,
        *,
        as_sampled: bool,
    ) -> None:
        self._pipeline = pipeline
        self._denoisers = denoisers
        self._rollout = rollout
        self._on_mismatch = on_mismatch
        self._places = newest(rollout, rows)
        self._rows = [rows[place] for place in self._places]
        self._watch = causes.AutocastWatch(denoisers)
        self._sample = sample = samples_of(rollout)[self._rows[0]]
        self._history = _histories.setdefault(next(iter(denoisers.modules.values())), _History())
        policy, spec = sample.policy, spec_of(sample)
        self._exact = as_sampled and all(spec_of(samples_of(rollout)[row]).exact for row in self._rows)
        self._trained = None if _lacks_policy(sample) else policy.trained
        weights = policy.base and policy.base.digest, policy.weights_version
        kernels = spec.precision, spec.batch_invariant, tuple(map(len, batches)), torch.is_grad_enabled()
        self._key = repr((weights, policy.stack, self._exact)), repr(kernels)
        self._pushed: list[Trained] = []
        self._left_behind: list[str] = []  # the cause, if the adapter was pushed again without the weights
        self._active: list[str] = []  # the names of the LoRAs that the trainer has on
        self._extra = 0  # how many more adapters the trainer has on than the engine had
        self._marks: dict[nn.Module, marks.Mark] = {}
        self._misread: list[str] = []  # how the engine's adapter falls short of the trainer's, of which it was made
        self._unserved = False  # the trainer trains something of which the engine was given nothing
        self._due = self._is_due()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the replay's forward passes for autocast, if a check is due."""
        with self._watch.watching() if self._due else contextlib.nullcontext():
            yield

    def compare(self, log_probs: Tensor, columns: Tensor, predictions: Tensor | None = None) -> None:
        """Raise or warn if an on-policy replay is not exact. `columns` has the column of each of `log_probs`.

        Any `predictions` are compared with the rollout's if none of the steps has a log-prob.
        """
        if not self._due:
            return
        cells = torch.tensor(self._rows, device="cpu")[:, None], columns[self._places]
        if self._rollout.stochastic[cells].any():
            what, replayed, recorded, size = "log-probs", log_probs, self._rollout.log_probs[cells], 1.0
        elif predictions is not None and self._rollout.predictions[cells].any():  # padding would pass on any model
            what, replayed, recorded = "predictions", predictions, self._rollout.predictions[cells]
            size = recorded.abs().max().item()
        else:
            return
        if len(self._places) < len(columns):
            replayed = replayed.index_select(0, self._denoisers.upload(torch.tensor(self._places, device="cpu")))
        recorded = self._denoisers.upload(recorded)
        probes = [mark.may_hold(model) for model, mark in self._marks.items()]
        readings = [largest_gap(replayed.detach(), recorded), *(probe for probe in probes if probe is not None)]
        gap, *unmoved = torch.stack([reading.to(log_probs.device, torch.float32) for reading in readings]).tolist()
        if not gap:
            self._settle(_Outcome.PASSED)
        elif all(unmoved):
            in_adapter = self._trained_adapter_causes()
            if in_adapter is not None:
                self._report(what, gap, size, in_adapter)

    def _is_due(self) -> bool:
        """Return whether to check this replay, and note what the trainer holds for `compare`."""
        denoisers, sample = self._denoisers, self._sample
        outcome, checked_at = self._history.outcomes.get(self._key, (None, 0.0))
        if outcome is _Outcome.WARNED and self._on_mismatch == "warn":
            return False
        newest_time = max(samples_of(self._rollout)[row].policy.time for row in self._rows)
        unchecked = outcome is not _Outcome.PASSED or newest_time > checked_at
        may_be_unserved = _lacks_policy(sample) and newest_time > self._history.untrained_at
        if not (unchecked or may_be_unserved):
            return False
        self._active = layers.enabled_lora_names(denoisers.modules.values())
        self._extra = len(self._active) - stack_causes.count_applied(denoisers, sample)
        if may_be_unserved and self._extra > 0 and self._trains_lora():
            self._unserved = True
            return True
        if self._exact and unchecked:
            self._pushed = causes.pushed_weights(denoisers, sample.policy)
        if self._trained:
            return self._may_hold(self._trained)
        if self._extra or not self._exact:  # with an adapter more or fewer on, the trainer means another policy
            return False
        if may_be_unserved and sample.policy.weights_version is None:
            self._unserved = self._trains_lora() or bool(causes.unpushed_names(denoisers, sample.policy.base))
        return self._unserved or bool(self._pushed)

    def _trains_lora(self) -> bool:
        return any(map(layers.trains_lora, self._denoisers.modules.values()))

    def _may_hold(self, trained: Applied) -> bool:
        """Return whether the trainer could have the engine's adapter, as far as shows without reading any values."""
        self._marks = adapter_causes.marks_of(self._denoisers, trained)
        if self._marks:
            return self._exact and all(mark.adapter_name in self._active for mark in self._marks.values())
        if is_sharded(self._denoisers):  # its shards cannot be compared with an adapter that was read elsewhere
            return self._adapter_causes() is not None
        return bool(self._active)

    def _trained_adapter_causes(self) -> list[str] | None:
        """Return what is wrong with the trained adapter itself, or None if the trainer is not on-policy."""
        policy = self._sample.policy
        if self._misread:
            return None if self._has_passed() else self._misread
        if self._unserved:
            has_effect = self._extra and any(map(layers.has_learned, self._denoisers.modules.values()))
            return [f"an adapter that was not served: the trainer has {self._active} on"] if has_effect else []
        if causes.are_unchanged(self._pushed, policy):
            return self._adapter_causes() if self._trained else []
        if self._has_passed():  # so this is a later epoch
            return None
        # A step moves both, so a trained adapter that has not moved was pushed after it, and without the weights.
        in_adapter = self._adapter_causes() if self._trained and self._trains_lora() else None
        if in_adapter is not None:
            moved = list(causes.moved_names(self._pushed, policy))
            self._left_behind = causes.moved_cause(moved, policy.weights_version)
        return in_adapter if self._left_behind else None

    def _has_passed(self) -> bool:
        """Return whether these samples were made before this version passed a check of any kind."""
        for (version, _), (outcome, checked_at) in self._history.outcomes.items():
            if version == self._key[0] and outcome is _Outcome.PASSED and self._sample.policy.time <= checked_at:
                return True
        return False

    def _adapter_causes(self) -> list[str] | None:
        """Return what is wrong though the trainer has the engine's adapter, or None if it has another."""
        pipeline, denoisers = self._pipeline, self._denoisers
        # Marks make snapshots needless, and a sharded model's would need the other ranks.
        snapshots = {} if self._marks or is_sharded(denoisers) else adapter_causes.take_snapshots(pipeline, denoisers)
        match = adapter_causes.match(pipeline, denoisers, self._sample.policy, snapshots, exact=self._exact)
        if match is None:
            return None
        self._misread = match.causes if match.misread else []
        return match.causes

    def _report(self, what: str, gap: float, size: float, in_adapter: list[str]) -> None:
        """Raise or warn of a gap in `what`, whose rounding is relative to `size`.

        A replay that cannot be exact always has a gap, so there only its adapter counts.
        """
        if not self._exact and not (in_adapter and (self._unserved or self._misread)):
            self._settle(_Outcome.PASSED)
            return
        certain, doubts = self._causes(in_adapter) if self._exact else (in_adapter, [])
        lines = [f"{self._heading()} its {what} differ by up to {gap:.2g}."]
        lines += [f"- {cause}" for cause in certain or doubts]
        if not certain and gap <= size * self._rounding():
            lines.append("That is the size of rounding, and no cause is known. Run `lorasync check` on this machine")
            self._settle(_Outcome.PASSED)
        else:
            lines += [_UNSERVED] if self._unserved else []
            lines.append("For every cause, call rollout.diagnose(model, rollout) on every rank")
            if self._on_mismatch == "raise":
                raise ReplayMismatch("\n".join(lines) + '. To train on regardless, pass on_mismatch="warn"')
            self._settle(_Outcome.WARNED)
        warn_user("\n".join(lines), ReplayMismatch)

    def _settle(self, outcome: _Outcome) -> None:
        """Record this check's outcome in the model's history."""
        outcomes = self._history.outcomes
        outcomes[self._key] = outcome, time.time()
        if len(outcomes) > _KEPT:
            del outcomes[next(iter(outcomes))]
        if self._unserved and outcome is _Outcome.PASSED:
            self._history.untrained_at = time.time()

    def _causes(self, in_adapter: list[str]) -> tuple[list[str], list[str]]:
        """Return the causes that are certain, and those that are only possible."""
        denoisers, policy = self._denoisers, self._sample.policy
        sharded = is_sharded(denoisers)
        certain = causes.in_settings(denoisers, self._rollout, self._rows, self._watch)
        doubts: list[str] = []
        if not (self._unserved and self._extra):
            in_stack = stack_causes.differences(self._pipeline, denoisers, self._sample, hashing=not sharded)
            certain += in_stack.causes
            doubts = in_stack.doubts
        if sharded:
            unpushed = causes.unpushed_names(denoisers, policy.base)
            return certain + in_adapter + self._left_behind + causes.unpushed_cause(unpushed), doubts
        return certain + in_adapter + causes.in_weights(denoisers, policy.base, policy.weights_version), doubts

    def _rounding(self) -> float:
        """Return the largest gap that another order of summing explains, in the narrowest format computed in."""
        precision = spec_of(self._sample).precision
        dtypes = [self._denoisers.dtype(name) for name in self._denoisers.modules]
        dtypes += [getattr(torch, precision.autocast)] if precision.autocast else []
        if self._denoisers.device.type == "cuda" and (precision.tf32_matmul or precision.tf32_convolution):
            dtypes.append(torch.float16)  # which has as many digits
        return max(_FLOAT32_ROUNDING, *(torch.finfo(dtype).eps for dtype in dtypes))

    def _heading(self) -> str:
        """Return the start of the message, which says what the trainer holds of the engine's policy."""
        policy = self._sample.policy
        if self._unserved:
            pushed = "" if policy.held is None else f" ({list(policy.held) or 'no adapter'} had been pushed)"
            if not self._active:
                return "the trainer's weights had not been pushed when this rollout was made, and"
            return f"the engine had no {POLICY!r}{pushed}, so this rollout is not of the trainer's policy:"
        held, versions = [], []
        if self._trained:
            held.append("the adapter")
            versions.append("from lora_path" if self._trained.version is None else f"version {self._trained.version}")
        if self._pushed and not self._left_behind:
            held.append("the pushed weights")
            versions.append(f"weights version {policy.weights_version}")
        return f"the trainer has {' and '.join(held)} that made this rollout ({', '.join(versions)}), but"


def _lacks_policy(sample: Sample) -> bool:
    """Return whether a sample's request asked for the policy, and the engine had none."""
    asked = sample.unserved and sample.unserved.get(POLICY)
    return bool(asked) and all(adapter.name != POLICY for adapter in sample.policy.adapters)
