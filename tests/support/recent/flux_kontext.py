"""FLUX.1 Kontext, which has the components and the scheduler of FLUX.1 dev."""

import diffusers as d

from tests.support import tiny
from tests.support.recent import Model


def make(**options):
    parts = tiny.flux().components
    sizes = {"num_layers": 1, "num_single_layers": 1} | options
    transformer = d.FluxTransformer2DModel.from_config({**parts["transformer"].config, **sizes})
    return d.FluxKontextPipeline(**parts | {"transformer": transformer})


def arguments(guided):
    sizes = {"height": 16, "width": 8, "max_area": 128, "_auto_resize": False, "max_sequence_length": 12}
    guidance = {"true_cfg_scale": 2.5, "negative_prompt": "blurry"} if guided else {}
    return sizes | guidance | {"image": tiny.image(0, 12, 8)}


MODELS = {"flux_kontext": Model(make, arguments)}
