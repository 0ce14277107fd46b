"""A step cache is refused under a family, and keeps nothing between requests under any other pipeline."""

import diffusers as d
import pytest
import torch
from diffusers import hooks

import rollout
from tests.support import engines, tiny

CLOCK = {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: 500}
CACHES = {
    "first_block_cache": lambda: hooks.FirstBlockCacheConfig(threshold=10.0),
    "taylorseer_cache": lambda: hooks.TaylorSeerCacheConfig(cache_interval=3, disable_cache_before_step=1),
    "mag_cache": lambda: hooks.MagCacheConfig(mag_ratios=torch.ones(4), num_inference_steps=4),
    "faster_cache": lambda: hooks.FasterCacheConfig(**CLOCK, is_guidance_distilled=True),
    "pyramid_attention_broadcast": lambda: hooks.PyramidAttentionBroadcastConfig(**CLOCK),
    "text_kv_cache": lambda: hooks.TextKVCacheConfig(),
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_that_was_applied_is_refused_at_start(kind):
    pipeline = tiny.make("flux")
    getattr(hooks, f"apply_{kind}")(pipeline.transformer, CACHES[kind]())
    with pytest.raises(ValueError, match=f"transformer has a step cache .{kind}.*without applying it"):
        rollout.Engine(pipeline, device="cpu")


def test_a_cache_that_is_enabled_later_is_refused_until_it_is_disabled():
    pipeline = tiny.make("flux")
    with rollout.Engine(pipeline, device="cpu") as engine:
        pipeline.transformer.enable_cache(CACHES["first_block_cache"]())
        with pytest.raises(ValueError, match=r"FirstBlockCacheConfig.*pipeline.transformer.disable_cache\(\)"):
            engine.generate(engines.request("flux"))
        pipeline.transformer.disable_cache()
        assert engine.generate(engines.request("flux"), samples=[0]).finite.all()


def test_a_failed_request_leaves_nothing_in_the_cache_of_a_pipeline_with_no_family():
    pipeline = d.FluxImg2ImgPipeline(**tiny.make("flux").components)
    pipeline.transformer.enable_cache(CACHES["pyramid_attention_broadcast"]())

    def ask(prompt, **more):
        inputs = {"image": torch.ones(1, 3, 16, 16), "strength": 1.0, "max_sequence_length": 8, **more}
        return rollout.Request(prompt, steps=4, seed=0, height=16, width=16, inputs=inputs)

    def fail(*_):
        raise ZeroDivisionError

    with rollout.Engine(pipeline, device="cpu") as engine:
        clean = engine.generate(ask("a cat")).media
        with pytest.raises(ZeroDivisionError):
            engine.generate(ask("a dog", callback_on_step_end=fail))
        assert engine.generate(ask("a cat")).media.equal(clean)
