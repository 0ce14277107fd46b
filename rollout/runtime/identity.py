"""A process that stands in for another must have loaded the same weights, configs and tokenizers."""

from collections.abc import Mapping


class IdentityMismatch(RuntimeError):
    pass


def check_identity(found: Mapping[str, str], pinned: Mapping[str, str]) -> None:
    """Each has a hash for each component."""
    if differing := sorted(name for name in {*found, *pinned} if found.get(name) != pinned.get(name)):
        raise IdentityMismatch(
            f"it loaded other base weights for {', '.join(differing)} than the engine started with, so it will not "
            "serve. Has the model's folder or hub revision changed, or does its factory make random weights?"
        )
