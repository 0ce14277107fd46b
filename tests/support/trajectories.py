"""What a trajectory from vLLM-Omni must be, whichever way its engine is set up."""

import torch

import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import trainer_for

ROUNDING = 1e-5


def trained(name, seed=0):
    pipeline = tiny.make(name)
    return pipeline, trainer_for(pipeline, lora_alpha=40, seed=seed)


@torch.no_grad()
def gap(trainer, batch):
    return (rollout.replay(trainer, batch) - batch.log_probs).abs().max().item()


def check_trajectories(engine, name, version=0):
    """The diffusers back end makes the same samples from the same requests. Returns the trainer."""
    (trainer, adapter), ours = trained(name), engines.engine(name)
    for one in (engine, ours):
        one.update_lora(weightsync.pack(adapter, version=version))
    shape = ours.generate(engines.request(name, prompts="a", group_size=1)).final_latents.shape[1:]
    given = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    for options in (
        {"sampler": "flow", "keep_predictions": True},
        {"sampler": "cps", "window": (1, 3), "shared_noise": True, "keep_predictions": True},
        {"sampler": "dance", "eta": 0.5, "window": (2, 4), "guided": False, "inputs": {"latents": given}},
        {"window": (2, 3), "shared_noise": True, "inputs": {"latents": given[:2]}},
        {"sampler": "dpm2"},
        {"eta": 0, "keep_predictions": True, "group_size": 1},
        {"seed": [7, 3], "eta": [0.3, 0, 0.9, 0.5], "group_size": 1},
    ):
        request = engines.request(name, **options)
        batch, expected = engine.generate(request), ours.generate(request)
        assert (batch.exact, batch.version, batch.digest) == (False, version, adapter.digest)
        assert (batch.seeds, batch.windows, batch.samplers) == (expected.seeds, expected.windows, expected.samplers)
        assert batch.finite.all()
        torch.testing.assert_close(batch.sigmas, expected.sigmas)
        for field in ("latents", "final_latents", "log_probs", *["predictions"] * request.keep_predictions):
            torch.testing.assert_close(getattr(batch, field), getattr(expected, field), rtol=0, atol=1e-4)
        assert (batch.media.int() - expected.media.int()).abs().max() <= 1
        assert gap(trainer, batch) < ROUNDING
        if options.get("shared_noise"):
            assert batch.latents[0, 0].equal(batch.latents[1, 0])
        if options.get("sampler") == "flow":
            tensors = (
                batch.latents,
                batch.log_probs,
                batch.final_latents,
                batch.predictions,
                *batch.conditioning[0].values(),
            )
            assert not any(tensor.is_inference() for tensor in tensors)
            assert gap(tiny.make(name), batch) > ROUNDING
            kernels, other_adapter = rollout.diagnose(trained(name, seed=5)[0], batch).causes
            assert kernels.startswith("the engine was vLLM-Omni")
            assert other_adapter.startswith("another adapter digest")
    return trainer
