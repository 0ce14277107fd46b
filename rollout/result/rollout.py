"""A batch of samples with all that a trainer needs to score them again. It lives on the host."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from lora.errors import brief_errors
from lora.validation import check_flags
from rollout.errors import NoTrajectory
from rollout.request import Request
from rollout.result import branching, storage
from rollout.result.indexing import relabelled, rows_of
from rollout.result.policy import Applied, Policy, refuse_mix
from rollout.sampling.finite import finite_rows
from rollout.sampling.samplers import Eta
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning, Sample, SamplingSpec


@brief_errors
class Rollout:
    """N samples, with their media and trajectories. `generate`, slicing, `concat` and `load` each give new tensors.

    `version` and `digest` are those of the last pushed adapter that made them: None if there was none, and None where
    `concat(mixed=True)` has joined several, for which see `versions` and `digests`.
    Where samples have windows of different lengths, S is the longest, and the others are padded with unscored steps.
    """

    def __init__(
        self, samples: Sequence[Sample], tensors: dict[str, Tensor], version: int | None, digest: str | None
    ) -> None:
        self._samples = tuple(samples)
        self._tensors = tensors
        # The arguments count only where there is no sample to say.
        labels = set(zip(self.versions, self.digests, strict=True)) or {(version, digest)}
        self.version, self.digest = (None, None) if len(labels) > 1 else labels.pop()
        self._mixed = len({sample.policy.versions for sample in self._samples}) > 1

    @property
    def media(self) -> Tensor:
        """The images or videos: uint8, [N, H, W, C] or [N, T, H, W, C]."""
        if "media" not in self._tensors:
            raise ValueError(
                "this rollout was made with decode=False, so it has no media; "
                "call engine.decode(rollout, rollout.final_latents)"
            )
        return self._tensors["media"]

    @property
    def audio(self) -> Tensor | None:
        """The sound: float32, [N, channels, samples]. None where the model makes none, and with `decode=False`."""
        return self._tensors.get("audio")

    @property
    def audio_rate(self) -> int | None:
        """How many of `audio`'s samples make a second."""
        return self._samples[0].audio_rate if self._samples else None

    @property
    def latents(self) -> Tensor:
        """The latents before and after each kept step, exactly as they were scored: float32, [N, S + 1, ...]."""
        return self._trajectory("latents")

    @property
    def log_probs(self) -> Tensor:
        """Each kept step's log-prob, as a mean over a sample's elements: float32, [N, S]. 0 if not `stochastic`."""
        return self._trajectory("log_probs")

    @property
    def final_latents(self) -> Tensor:
        """The latents that were decoded into `media`: float32, [N, ...]."""
        return self._trajectory("final_latents")

    @property
    def prompts(self) -> list[str | None]:
        """Each sample's prompt."""
        return [sample.prompt for sample in self._samples]

    @property
    def group(self) -> Tensor:
        """Each sample's prompt index, or the label that `concat` gave its group: [N]. Slicing never changes it."""
        return torch.tensor([sample.label for sample in self._samples], dtype=torch.int64, device="cpu")

    @property
    def base(self) -> str | None:
        """A hash of every byte of the denoisers' base weights, with any that were pushed.

        None where samples come from a file of format 1, and where several have been joined.
        """
        bases = {sample.policy.base for sample in self._samples}
        base = bases.pop() if len(bases) == 1 else None
        return base.digest if base else None

    @property
    def weights_version(self) -> int | None:
        """The version of the last `update_weights`. None until the first, and where several have been joined."""
        versions = {sample.policy.weights_version for sample in self._samples}
        return versions.pop() if len(versions) == 1 else None

    @property
    def versions(self) -> list[int | None]:
        """Each sample's adapter version."""
        return [sample.policy.version for sample in self._samples]

    @property
    def digests(self) -> list[str | None]:
        """Each sample's adapter digest."""
        return [sample.policy.digest for sample in self._samples]

    @property
    def adapters(self) -> tuple[Applied, ...]:
        """The (name, version, digest, scale) of each adapter, as applied: first any loaded into the pipeline.

        A file of format 1 has no name or scale.
        """
        if self._mixed:
            raise ValueError(
                "this rollout mixes versions; take one first, as in rollout[[v == 3 for v in rollout.versions]], or "
                "one sample if they are those of an adapter lower in the stack"
            )
        stacks = {sample.policy.stack for sample in self._samples}
        return stacks.pop() if len(stacks) == 1 else Policy.unrecorded(self.version, self.digest).stack

    @property
    def seeds(self) -> list[tuple[int, int, int]]:
        """What each sample's noise was made from: (seed, prompt index, member of the group).

        A prompt with a seed of its own has the index 0.
        """
        return [sample.noise[:] for sample in self._samples]

    @property
    def samplers(self) -> list[tuple[str, Eta]]:
        """Each sample's (sampler, eta)."""
        return [(spec.sampler, spec.eta) for spec in self._specs()]

    @property
    def schedules(self) -> list[Schedule]:
        """Each sample's timesteps and noise levels."""
        return [spec.schedule for spec in self._specs()]

    @property
    def windows(self) -> list[tuple[int, int]]:
        """Each sample's (start, stop): the steps that were kept."""
        return [spec.window for spec in self._specs()]

    @property
    def conditioning(self) -> Sequence[Conditioning]:
        """A copy of each sample's encoded prompt and images, by name. Writing to it changes no rollout."""
        return _Conditionings(self._samples)

    @property
    def sigmas(self) -> Tensor:
        """The noise level of each of `latents`: [N, S + 1]."""
        rows = [list(spec.schedule.sigmas[spec.window[0] : spec.window[1] + 1]) for spec in self._specs()]
        width = self.latents.shape[1]
        padded = [row + row[-1:] * (width - len(row)) for row in rows]
        return torch.tensor(padded, dtype=torch.float32, device="cpu").view(-1, width)

    @property
    def stds(self) -> Tensor:
        """Each step's standard deviation: [N, S]."""
        width = self.log_probs.shape[1]
        rows = [spec.stds() + [0.0] * (width - spec.length) for spec in self._specs()]
        return torch.tensor(rows, dtype=torch.float32, device="cpu").view(len(self), width)

    @property
    def stochastic(self) -> Tensor:
        """A mask of the steps that have a density: [N, S]."""
        return self.stds > 0

    @property
    def finite(self) -> Tensor:
        """A mask of the samples that have no NaN or Inf in their latents, log-probs, pixels or sound: [N]."""
        return finite_among(self, None)

    @property
    def exact(self) -> bool:
        """Whether `replay` can be exact. It agrees only to rounding if the engine was compiled, fused or vLLM-Omni."""
        return all(sample.spec is not None and sample.spec.exact for sample in self._samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Self:
        """Return the samples picked by a number, a slice, a list of numbers or a mask, as a Rollout of their own."""
        rows = rows_of(index, len(self))
        tensors = {name: tensor[rows] for name, tensor in self._tensors.items()}
        return type(self)([self._samples[row] for row in rows], tensors, self.version, self.digest)

    def batches(self) -> list[Self]:
        """Cut the rollout into the batches that the engine ran. Each replays exactly on its own."""
        return [self[rows] for rows in batch_rows(self)]

    def branch(
        self,
        column: int,
        *,
        seed: int | Sequence[int],
        group_size: int = 1,
        window: tuple[int, int] | None = None,
        eta: float | Sequence[float] | None = None,
    ) -> Request:
        """Return a request in which each sample's `latents[:, column]` starts a group of `group_size`.

        It has the same schedule and conditioning, and `seed` is as in `Request`. `window` counts that schedule's steps,
        and by default is what is left of this rollout's. `eta` defaults to this rollout's too, as do the sampler, the
        tail, and the adapters' names and scales.
        """
        return branching.branch(self._samples, self.latents, column, seed, group_size, window, eta)

    @classmethod
    def concat(cls, rollouts: Iterable[Self], *, mixed: bool = False) -> Self:
        """Join rollouts of one policy and size. Parts of one request share their groups; others get new ones.

        With `mixed` they may be of several versions, of the same adapters or of the weights.
        """
        check_flags(mixed=mixed)
        rollouts = list(rollouts)
        if not rollouts:
            raise ValueError("there are no rollouts to concatenate")
        for rollout in rollouts:
            if not isinstance(rollout, Rollout):
                raise TypeError(f"only Rollouts concatenate, and one of these is a {type(rollout).__name__}")
        samples = [sample for rollout in rollouts for sample in rollout._samples]
        versions = {sample.policy.versions for sample in samples}
        if len(versions) > 1 and not mixed:
            stacks = (stack or ((None, None),) for stack in versions)
            found = (stack if len(stack) > 1 else stack[0] for stack in stacks)
            raise ValueError(
                f"a Rollout has one version and digest, but these have {sorted(found, key=str)[:8]}; "
                "pass mixed=True to join them"
            )
        weights_versions = {sample.policy.weights_version for sample in samples}
        if len(weights_versions) > 1 and not mixed:
            raise ValueError(
                f"a Rollout has one weights version, but these have {sorted(weights_versions, key=str)[:8]}; "
                "pass mixed=True to join them"
            )
        if len({"final_latents" in rollout._tensors for rollout in rollouts}) > 1:
            raise ValueError("a rollout with a trajectory and one without do not concatenate")
        if len({"media" in rollout._tensors for rollout in rollouts}) > 1:
            raise ValueError("a rollout with media and one made with decode=False do not concatenate")
        shapes = list(dict.fromkeys(rollout._sizes() for rollout in rollouts))
        if len(shapes) == 1 and "media" not in rollouts[0]._tensors:  # a grid of tokens hides its shape
            sizes = (sample.spec.settings for sample in samples if sample.spec)
            shapes = list(dict.fromkeys(f"{size.get('height')} × {size.get('width')}" for size in sizes))
        if len(shapes) > 1:
            raise ValueError(f"rollouts of different sizes do not concatenate: {'; '.join(shapes[:8])}")
        refuse_mix((sample.policy for sample in samples), versions_may_differ=mixed)
        first = rollouts[0]
        tensors = {name: _joined(name, [rollout._tensors[name] for rollout in rollouts]) for name in first._tensors}
        return cls(relabelled(samples), tensors, first.version, first.digest)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rollout to `path` as one safetensors file. A file that is already there is replaced atomically."""
        storage.write(path, self._samples, self._tensors, self.version, self.digest)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the rollout that `save` wrote to `path`, in this release or any earlier one."""
        return cls(*storage.read(path))

    def __repr__(self) -> str:
        made_by = "mixed versions" if self._mixed else f"version {self.version}"
        if len({sample.policy.weights_version for sample in self._samples}) > 1:
            made_by += ", mixed weights versions"
        elif self.weights_version is not None:
            made_by += f", weights version {self.weights_version}"
        size = f"of {tuple(self.media.shape[1:])}" if "media" in self._tensors else "as latents"
        return f"Rollout({len(self)} samples {size}, {made_by})"

    def _sizes(self) -> str:
        """Describe the sizes of a sample."""
        names = [name for name in ("media", "final_latents", "audio") if name in self._tensors]
        return ", ".join(f"{name} of {tuple(self._tensors[name].shape[1:])}" for name in names)

    def _trajectory(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise NoTrajectory(
                f"this rollout has no trajectory, and so no {name}: it came from a pipeline's own loop. "
                "Trajectories need a model family (see rollout.register_family), and on the vllm-omni back end a "
                "request that asks for one, as with sampler='flow'"
            )
        return self._tensors[name]

    def _specs(self) -> list[SamplingSpec]:
        self._trajectory("latents")
        return [sample.spec for sample in self._samples if sample.spec]


class _Conditionings(Sequence[Conditioning]):
    """Each sample's conditioning, copied when first picked, as groups, slices and the engine's cache share it."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._copies: dict[int, Conditioning] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[one] for one in row]
        if row not in self._copies:
            shared = self._samples[row].conditioning or {}
            self._copies[row] = {name: tensor.clone() for name, tensor in shared.items()}
        return self._copies[row]

    def __repr__(self) -> str:
        return repr(list(self))


def samples_of(rollout: Rollout) -> tuple[Sample, ...]:
    """Return how each sample was made, for the rest of the package."""
    return rollout._samples


def finite_among(rollout: Rollout, rows: list[int] | None) -> Tensor:
    """Return `rollout.finite[rows]`, reading no other row. None means all of them."""
    samples = rollout._samples if rows is None else [rollout._samples[row] for row in rows]
    finite = torch.tensor([sample.finite_pixels for sample in samples], dtype=torch.bool, device="cpu")
    for name, tensor in rollout._tensors.items():
        if name != "media":
            finite &= finite_rows(tensor if rows is None else tensor[rows])
    return finite


def decoding(rollout: Rollout, latents: Tensor) -> Request:
    """Return the request whose media are `latents`, decoded as the rollout's own would be."""
    if not isinstance(rollout, Rollout):
        raise TypeError(f"expected a rollout.Rollout and then latents, but the first is a {type(rollout).__name__}")
    return branching.decoding(rollout._samples, rollout.final_latents.shape, latents)


def batch_rows(rollout: Rollout, rows: Sequence[int] | None = None) -> list[list[int]]:
    """Return the positions within `rows` of each batch, in the engine's order. A repeated sample starts another."""
    samples = rollout._samples if rows is None else [rollout._samples[row] for row in rows]
    batches: dict[object, list[int]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for place, sample in enumerate(samples):
        identity = sample.call, sample.batch, sample.position
        seen[identity] += 1
        batches[sample.call, sample.batch, seen[identity]].append(place)
    return [sorted(batch, key=lambda place: samples[place].position) for batch in batches.values()]


def _joined(name: str, tensors: list[Tensor]) -> Tensor:
    """Concatenate the rollouts' tensors of one name, padding shorter windows with unscored steps."""
    if name in ("latents", "log_probs"):
        width = max(tensor.shape[1] for tensor in tensors)
        for index, tensor in enumerate(tensors):
            missing = width - tensor.shape[1]
            if missing:
                filler = tensor[:, -1:] if name == "latents" else tensor.new_zeros(len(tensor), 1)
                tensors[index] = torch.cat([tensor, *[filler] * missing], dim=1)
    return torch.cat(tensors)
