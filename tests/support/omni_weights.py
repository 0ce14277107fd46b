"""New weights for vLLM-Omni's engine, and what it must then make."""

import torch

import rollout
import weightsync
from tests.support import engines
from tests.support.trajectories import ROUNDING, gap
from weightsync.base import base_name


def shifted(model, seed):
    """Its state dict, with other values for the parameters. Tied ones stay tied."""
    generator = torch.Generator().manual_seed(seed)
    new = {one: one.detach() + 0.05 * torch.randn(one.shape, generator=generator) for one in model.parameters()}
    return {name: new.get(one, one) for name, one in model.state_dict(keep_vars=True).items()}


def check_weights(engine, name, trainer):
    """`engine` serves `trainer`'s adapter, and follows as its other weights change."""
    request = engines.request(name, sampler="flow")
    batches = [engine.generate(request)]
    for version, (level, components, part) in enumerate(
        ((1, "transformer", ""), (0, "transformer", "to_k."), (2, ("text_encoder", "vae"), ""))
    ):
        tensors = {}
        for component, model in trainer.components.items():
            if isinstance(model, torch.nn.Module) and component.startswith(components):
                new = {key: one for key, one in shifted(model, version).items() if part in key and "lora_" not in key}
                new = {key: one for key, one in new.items() if "visual." not in key}  # vLLM-Omni drops Qwen's
                model.load_state_dict(new, strict=False)
                tensors |= {f"{component}.{base_name(key)}": one for key, one in new.items()}
        if level:
            engine.sleep(level)
        engine.update_weights(weightsync.pack_weights(tensors, version=version))
        engine.wake()
        batches.append(batch := engine.generate(request))
        assert (batch.weights_version, batch.digest) == (version, batches[0].digest)
        assert gap(trainer, batch) < ROUNDING
        assert not torch.allclose(batch.final_latents, batches[-2].final_latents, atol=1e-3)
    assert [len({one.base for one in some}) for some in (batches[:3], batches[2:])] == [3, 1]
    with rollout.Engine(trainer, device="cpu") as ours:
        expected = ours.generate(request)
    torch.testing.assert_close(batch.log_probs, expected.log_probs, rtol=0, atol=1e-4)
    torch.testing.assert_close(batch.final_latents, expected.final_latents, rtol=0, atol=1e-4)
    assert (batch.media.int() - expected.media.int()).abs().max() <= 1
