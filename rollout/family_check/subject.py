"""A pipeline and its family under check."""

from collections.abc import Callable, Sequence
from typing import Any

from rollout.families import Denoisers, Family
from rollout.groups import Ticket
from rollout.policy import Policy
from rollout.request import Request
from rollout.result import Rollout
from rollout.runners.family_runner import FamilyRunner
from rollout.runners.prompt_cache import PromptCache
from rollout.runners.shortcuts import Shortcuts
from rollout.runners.spare import MemoryBudget
from rollout.runtime.batch import BatchRows, Control, Share, Work
from rollout.runtime.stack import Stack
from rollout.sampling.batches import batches


class FamilySubject:
    def __init__(self, pipeline: Any, family: Family) -> None:
        family.prepare(pipeline)
        self.pipeline, self.family = pipeline, family
        self.denoisers = Denoisers(pipeline, family.denoisers)
        self.dtype = self.denoisers.dtype(next(iter(self.denoisers.modules)))
        self._cached = PromptCache(0).for_request(pipeline, None)

    def generate(
        self,
        request: Request,
        samples: Sequence[int] | None = None,
        *,
        invariant: bool = False,
        before_step: Callable[[], None] | None = None,
    ) -> Rollout:
        """By an engine's own runner, without an engine, which would take the pipeline over."""
        samples = samples or range(request.size)
        plain = Shortcuts((), MemoryBudget(self.denoisers.device))
        runner = FamilyRunner(self.pipeline, self.family, self.denoisers, None, None, True, invariant, False, plain)
        ticket = Ticket.issue(request, samples)
        share = Share(ticket, samples, len(samples), Stack())
        plan, inputs = runner.prepare(request, share, Control({ticket.call}, set()), self._cached)
        cut = batches(samples, None, lambda sample: plan.kinds[sample // request.group_size])
        work = Work([[BatchRows(ticket.call, samples.index(own[0]), own, request.group_size)] for own in cut], Stack())
        parts = runner.run(work, inputs, Control({ticket.call}, set(), before_step), Policy(None, ()))
        return Rollout.concat(part for part in parts if part)

    def parts(self, where: str) -> AssertionError:
        return AssertionError(f"the family {self.family.name!r} parts {where}")
