"""A trainer's weights that `update_weights` had set on the engine when it made a rollout."""

from collections.abc import Iterator

from rollout.families import Denoisers
from rollout.policy import Policy
from weightsync.weights.marks import Trained, trained_in


def pushed_weights(denoisers: Denoisers, policy: Policy) -> list[Trained]:
    """Those that are being trained. No value is read."""
    if not (policy.base and policy.base.pushed):
        return []
    return [weight for weight in trained_in(denoisers.modules) if weight.tensor.name in policy.base.pushed]


def are_unchanged(weights: list[Trained], policy: Policy) -> bool:
    """A rank with no part of any cannot tell."""
    return not weights or (any(weight.size for weight in weights) and not any(moved(weights, policy)))


def moved(weights: list[Trained], policy: Policy) -> Iterator[str]:
    """The names of those that are not as pushed. Smallest first, so that after an optimiser step little is read."""
    assert policy.base is not None
    for weight in sorted((weight for weight in weights if weight.size), key=lambda weight: weight.size):
        held = policy.base.weights[weight.tensor.name]
        if not weight.is_as_pushed(held.dtype, held.digest, policy.weights_version):
            yield weight.tensor.name
