"""What is stamped on each sample to say where it came from."""

from dataclasses import dataclass
from typing import Self

from rollout.groups import Ticket
from rollout.policy import Policy
from rollout.request import Request
from rollout.runtime.batch import BatchRows
from rollout.sampling.noise import NoiseKey
from rollout.sampling.spec import Conditioning, Sample, SamplingSpec
from rollout.scales import Scales


@dataclass(frozen=True)
class GroupLabel:
    """What the samples of one prompt have in common."""

    ticket: Ticket
    seed: int
    prompt: str | None
    group: int
    groups: int
    own_seed: bool = False
    asked: Scales | None = None

    @classmethod
    def of(cls, request: Request, ticket: Ticket, group: int) -> Self:
        prompt = request.prompts[group] if request.prompts else None
        if request.starts:
            prompt = request.starts[group].prompt
        seed, own_seed = (request.seed, False) if isinstance(request.seed, int) else (request.seed[group], True)
        return cls(ticket, seed, prompt, group, request.groups, own_seed, request.scales)

    def noise(self, member: int) -> NoiseKey:
        return NoiseKey.of(self.seed, self.own_seed, self.group, member)

    def sample(
        self,
        rows: BatchRows,
        position: int,
        policy: Policy,
        spec: SamplingSpec | None = None,
        conditioning: Conditioning | None = None,
        *,
        finite_pixels: bool,
        audio_rate: int | None = None,
    ) -> Sample:
        return Sample(
            call=self.ticket.call,
            origin=self.ticket.origin,
            seed=self.seed,
            prompt=self.prompt,
            group=self.group,
            groups=self.groups,
            member=rows.samples[position] % rows.group_size,
            label=self.group,
            batch=rows.start,
            position=position,
            batch_size=len(rows.samples),
            policy=policy,
            spec=spec,
            conditioning=conditioning,
            finite_pixels=finite_pixels,
            own_seed=self.own_seed,
            audio_rate=audio_rate,
            unserved=self.asked if self.asked and len(self.asked) > len(policy.adapters) else None,
        )
