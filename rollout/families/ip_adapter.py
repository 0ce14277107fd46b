"""Image prompts, for a pipeline that has had `load_ip_adapter`. Their embeddings are part of the conditioning."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rollout.families.family import Cached
from rollout.families.guidance import NEGATIVE
from rollout.families.inputs import check_count, entry_for_prompt
from rollout.request import Request
from rollout.sampling.spec import Conditioning

IMAGE, EMBEDS = INPUTS = ("ip_adapter_image", "ip_adapter_image_embeds")


def count(denoiser: Any) -> int:
    """Return how many IP-Adapters a UNet or Flux's transformer has."""
    return getattr(getattr(denoiser, "encoder_hid_proj", None), "num_ip_adapters", 0)


def check(pipeline: Any, request: Request, adapters: int, *, side: str = "", halves: int = 1) -> bool:
    """Check one side's image prompt, and say if there is one. With two `halves`, embeddings begin with the negative."""
    inputs = request.inputs or {}
    given = [side + name for name in INPUTS if side + name in inputs]
    if not given:
        return False
    if len(given) > 1:
        raise ValueError(f"pass either {given[0]} or {given[1]}, not both")
    name = given[0]
    entries = listed(inputs[name])
    if not adapters:
        raise ValueError(f"{name} needs an IP-Adapter; call the pipeline's load_ip_adapter before making the engine")
    if len(entries) != adapters:
        raise ValueError(f"{name} must have one entry for each of the {adapters} IP-Adapters, not {len(entries)}")
    if name == side + IMAGE:
        if pipeline.image_encoder is None:
            raise ValueError(f"this pipeline has no image encoder, so it needs {side}{EMBEDS} in inputs")
        return True
    for embeds in entries:
        if not isinstance(embeds, Tensor) or embeds.dim() < 3 or len(embeds) % halves:
            guided = ", with the negative half first" if halves > 1 else ""
            raise ValueError(f"{name} must hold tensors as prepare_ip_adapter_image_embeds gives them{guided}")
        check_count(name, embeds.chunk(halves)[0], request.groups)
    return True


def check_needed(adapters: int, given: bool) -> None:
    """Refuse a request with no image prompt, which a UNet or Flux's transformer needs once it has an IP-Adapter."""
    if adapters and not given:
        raise ValueError(f"this pipeline has an IP-Adapter, so it needs {IMAGE} or {EMBEDS} in inputs")


def listed(value: Any) -> list[Any]:
    """Return an input as a list, with an entry for each adapter."""
    return list(value) if isinstance(value, list | tuple) else [value]


def named(embeddings: Any) -> Conditioning:
    """Return each adapter's embeddings, under the names that a conditioning has for them."""
    return {f"{EMBEDS}_{adapter}": embeds for adapter, embeds in enumerate(listed(embeddings))}


def of_prompt(embeddings: Conditioning, group: int, sides: tuple[str, ...]) -> Conditioning:
    """Return one prompt's rows of `named` embeddings, whose equal parts belong to `sides`."""
    conditioning = {}
    for name, embeds in embeddings.items():
        for side, part in zip(sides, embeds.chunk(len(sides)), strict=True):
            conditioning[side + name] = entry_for_prompt(part, group).detach().to("cpu", copy=True)
    return conditioning


def names(conditioning: Conditioning) -> Iterator[str]:
    """Return the names of a conditioning's positive embeddings, in the adapters' order."""
    return itertools.takewhile(conditioning.__contains__, (f"{EMBEDS}_{adapter}" for adapter in itertools.count()))


def with_halves(request: Request, group: int, guided: bool, cached: Cached) -> Conditioning:
    """Return one prompt's embeddings, for a pipeline that makes both sides of guidance in one pass."""
    inputs = request.inputs or {}
    if IMAGE in inputs:
        embeddings = cached(_encode_halves, image=inputs[IMAGE], guided=guided)
    else:
        embeddings = named(inputs.get(EMBEDS, []))
    return of_prompt(embeddings, group, (NEGATIVE, "") if guided else ("",))


def _encode_halves(pipeline: Any, image: Any, guided: bool) -> Conditioning:
    return named(pipeline.prepare_ip_adapter_image_embeds(image, None, pipeline._execution_device, 1, guided))
