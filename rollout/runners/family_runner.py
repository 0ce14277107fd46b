"""A pipeline that has a model family, sampled by our own loop."""

import dataclasses
import itertools
import json
import uuid
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from rollout.families import Denoisers, Family
from rollout.families.family import Cached
from rollout.finite import finite_rows
from rollout.groups import frozen
from rollout.policy import Policy
from rollout.request import Request
from rollout.result import Rollout
from rollout.runners import pixels
from rollout.runners.denoise import Batch, GroupInputs, Trajectory
from rollout.runners.labels import GroupLabel
from rollout.runners.specs import given_latents, latents_of_group, spec_for
from rollout.runtime.batch import Control, Plan, Rows, Share, Work
from rollout.runtime.executor import Inputs, Prepared
from rollout.sampling.batches import batches
from rollout.sampling.precision import Precision
from rollout.sampling.spec import Conditioning, SamplingSpec


@dataclasses.dataclass(frozen=True)
class FamilyRunner:
    pipeline: Any
    family: Family
    denoisers: Denoisers
    max_batch_size: int | None
    autocast: torch.dtype | None
    exact: bool
    batch_invariant: bool
    offloaded: bool

    def prepare(self, request: Request, share: Share, control: Control, cached: Cached) -> Prepared:
        spec, shape = spec_for(self.family, self.pipeline, request, share.total)
        spec = dataclasses.replace(
            spec, precision=Precision.current(self.autocast), exact=self.exact, batch_invariant=self.batch_invariant
        )
        given = given_latents(self.family, self.pipeline, request, spec.settings, shape)
        kinds = _Kinds(self.family, spec, shape)
        groups = {}
        for group, members in share.members(request.group_size).items():
            control.check()
            encoded = self.family.condition(self.pipeline, request, group, spec.settings, cached)
            conditioning = {name: tensor.cpu() for name, tensor in encoded.items()}
            label = GroupLabel.of(request, share.ticket, group)
            own = None if given is None else latents_of_group(given, request, group, members)
            groups[group] = GroupInputs(label, spec, shape, kinds.of(conditioning), conditioning, own)
        by_group = {group: one.kind for group, one in groups.items()}
        inputs = {(share.ticket.call, group): one for group, one in groups.items()}
        cut = batches(share.samples, self.max_batch_size, lambda sample: by_group[sample // request.group_size])
        if request.shared_noise and not self.offloaded and len(list(cut)) > 1:  # or each batch would do it again
            inputs |= self._with_shared_starts(inputs.values(), control)
        return Prepared(Plan(by_group, self.max_batch_size, self.batch_invariant, self.offloaded), inputs)

    def run(self, work: Work, inputs: Inputs, control: Control, policy: Policy) -> list[Rollout | None]:
        keys = dict.fromkeys((rows.call, group) for rows in work.rows for group, _ in rows.identities())
        groups = {key: inputs[key] for key in keys}
        groups |= self._with_shared_starts(groups.values(), control)
        denoised = []
        for number, batch in enumerate(work.batches):
            denoised += self._denoise(batch, groups, control, number, len(work.batches))
        return [
            self._finish(rows, groups, tensors, control, policy)
            for rows, tensors in zip(work.rows, denoised, strict=True)
        ]

    def _with_shared_starts(
        self, groups: Iterable[GroupInputs], control: Control
    ) -> dict[tuple[str, int], GroupInputs]:
        """Those that share their noise, each taken to the start of its window once for all its members."""
        waiting = [one for one in groups if one.spec.shared_noise and one.shared is None]
        started = {}
        for places in batches(range(len(waiting)), self.max_batch_size, lambda place: waiting[place].kind):
            trajectories = []
            for _, of_call in itertools.groupby((waiting[place] for place in places), lambda one: one.label.ticket):
                own = list(of_call)
                trajectories.append(Trajectory(own, [0] * len(own), range(own[0].spec.window[0])))
            for trajectory in trajectories:
                if trajectory.steps:
                    trajectory.upload(self.denoisers)
            batch = Batch(self.family, self.denoisers, trajectories)
            for index in batch.steps:
                control.check()
                batch.step(index, control.dropped)
            for trajectory in trajectories:
                position = trajectory.position()
                for row, one in enumerate(trajectory.groups):
                    started[trajectory.call, one.label.group] = dataclasses.replace(one, shared=position.row(row))
        return started

    def _denoise(
        self, rows_of_calls: Sequence[Rows], groups: Inputs, control: Control, number: int, count: int
    ) -> list[dict[str, Tensor]]:
        """Batch `number` of the work's `count`."""
        trajectories = []
        for rows in rows_of_calls:
            own = [groups[rows.call, group] for group, _ in rows.identities()]
            spec = own[0].spec
            steps = range(spec.window[0] if spec.shared_noise else 0, len(spec.schedule.timesteps))
            trajectory = Trajectory(own, [member for _, member in rows.identities()], steps)
            trajectory.upload(self.denoisers)
            trajectory.keep_window()
            trajectories.append(trajectory)
        batch = Batch(self.family, self.denoisers, trajectories)
        for taken, index in enumerate(batch.steps, 1):
            control.check()
            batch.step(index, control.dropped)
            control.progress = (number + taken / len(batch.steps)) / count
        return [trajectory.results() for trajectory in trajectories]

    def _finish(
        self, rows: Rows, groups: Inputs, tensors: dict[str, Tensor], control: Control, policy: Policy
    ) -> Rollout | None:
        own = [groups[rows.call, group] for group, _ in rows.identities()]
        # As they turned out: torch settles some of its switches at first use.
        spec = dataclasses.replace(
            own[0].spec, precision=Precision.current(self.autocast), wide_outputs=self.denoisers.wide_outputs
        )
        # One at a time, each on the host as bytes before the next begins: decoding is where memory peaks.
        media, samples = [], []
        for at, (one, latents) in enumerate(zip(own, tensors["final_latents"].split(1), strict=True)):
            control.check()
            if rows.call in control.dropped:
                return None
            picture, finite = self._decode(latents, spec)
            media.append(picture)
            samples.append(one.label.sample(rows, at, policy, spec, one.conditioning, finite_pixels=finite))
        return Rollout(samples, tensors | {"media": torch.cat(media)}, policy.version, policy.digest)

    def _decode(self, latents: Tensor, spec: SamplingSpec) -> tuple[Tensor, bool]:
        """The bytes, and whether what they were made from was finite."""
        decoded = self.family.decode(self.pipeline, self.denoisers.upload(latents), spec.settings)
        finite = finite_rows(decoded)
        return pixels.quantised(decoded).cpu(), bool(finite)


class _Kinds:
    """Short names for what samples must have in common to share a batch, the same in every process."""

    def __init__(self, family: Family, spec: SamplingSpec, shape: tuple[int, ...]) -> None:
        settings = {name: value for name, value in spec.settings.items() if name not in family.request_settings}
        self._common = json.dumps(settings, sort_keys=True, default=repr), spec.schedule.timesteps, shape
        self._family = family
        self._known: list[tuple[object, Hashable]] = []  # a family's keys can be compared, but not always hashed

    def of(self, conditioning: Conditioning) -> Hashable:
        key = self._family.batch_key(conditioning)
        for other, kind in reversed(self._known):
            if other == key:
                return kind
        kind = xxhash.xxh3_128_hexdigest(repr((self._common, frozen(key))).encode())
        if any(kind == taken for _, taken in self._known):  # unequal keys that print alike
            kind = uuid.uuid4().hex
        self._known.append((key, kind))
        return kind
