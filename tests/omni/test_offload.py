"""vLLM-Omni's own offload back ends on its own transformer, with the simulated device as the execution device."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch
from torch import nn

import lora
import weightsync
from rollout.result.policy import Scales
from tests.omni.layers.weights import push, workers_on
from tests.support import omni
from tests.support.adapters import adapter_for, call, denoiser_and_inputs, moved, net, with_peft
from tests.support.omni_weights import shifted


class Pipeline(nn.Module):
    def __init__(self, transformer):
        super().__init__()
        self.transformer, self.text_encoder = transformer, nn.Linear(4, 4).requires_grad_(False)


def runner_of(pipeline, offloader=None):
    return types.SimpleNamespace(
        pipeline=pipeline,
        offload_backend=offloader,
        clear_prompt_embed_cache=lambda: None,
        release_captured_graphs=mock.Mock(),
    )


def each_strategy(rank, ranks, config):
    """Buffers stay on the device through offloading and sleep. It changes the accelerator, so it must run last."""
    from vllm_omni.diffusion import offloader
    from vllm_omni.platforms import current_omni_platform

    from rollout.omni.worker import OmniWorker
    from tests.support import simdevice

    device, quiet = torch.device("sim:0"), mock.MagicMock()
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("sim")  # over the platform's
    # The CPU platform has no streams, and the simulated device needs none.
    streams = {"Stream": quiet, "Event": quiet, "current_stream": quiet, "stream": lambda _: contextlib.nullcontext()}
    model, inputs = denoiser_and_inputs("qwen")
    inputs["txt_seq_lens"] = [3, 3]
    for flag in ("enable_cpu_offload", "enable_layerwise_offload", "enable_distributed_layerwise_offload"):
        with mock.patch.multiple(
            type(current_omni_platform), create=True, **{name: staticmethod(one) for name, one in streams.items()}
        ):
            pipeline = Pipeline(omni.qwen_like(model, config))
            backend = offloader.get_offload_backend(
                type(config)(dtype=torch.float32, pin_cpu_memory=False, **{flag: True}), device
            )
            backend.enable(pipeline)
            worker = OmniWorker(
                runner_of(pipeline, backend),
                device,
            )
            for version, level in enumerate((0, 1, 2)):
                model.load_state_dict(weights := shifted(model, version))
                reference = with_peft(model, r=4 << version, seed=version)
                adapter = lora.Adapter.from_peft(reference)
                if level:
                    worker.sleep(level, False)
                    assert all(weight.is_cpu for weight in pipeline.parameters()), flag
                with pytest.raises(weightsync.UpdateError, match="no such weight"):
                    push(workers_on(worker), {"nothing": torch.ones(1)}, version)
                assert backend.enabled == (not level), flag
                before = simdevice.counters()
                push(workers_on(worker), weights, version)
                assert backend.enabled == (not level), flag
                assert not level or not (simdevice.counters() - before).to_device_bytes, flag
                before = simdevice.counters()
                worker.commit(worker.stage(weightsync.pack(adapter, version=version)), in_use=())
                assert (simdevice.counters() - before).to_device_bytes >= adapter.nbytes, flag
                worker.wake()
                prompt = {"prompt": "", "prompt_embeds": torch.ones(3, 16)}
                worker.before_request(
                    [types.SimpleNamespace(prompt=prompt, sampling_params=types.SimpleNamespace(extra_args={}))]
                )
                assert backend.enabled
                assert prompt["prompt_embeds"].device == device
                output = call(pipeline.transformer, **moved(inputs, device))
                assert output.device == device
                expected = call(reference, **{name: value for name, value in inputs.items() if name != "txt_seq_lens"})
                torch.testing.assert_close(output.cpu(), expected)
            worker.close()


def test_captured_graphs_outlive_no_sleep_and_no_update():
    from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner

    from rollout.omni.worker import OmniWorker

    runner = runner_of(Pipeline(net()))
    runner.release_captured_graphs = functools.partial(DiffusionModelRunner.release_captured_graphs, runner)
    worker = OmniWorker(runner, torch.device("cpu"))

    def push_lora(version):
        update = weightsync.pack(adapter_for(net(), seed=version), version=version)
        worker.commit(worker.stage(update), in_use=())

    def survives(change):
        worker.before_request()
        runner.graph_runners = {"captured": object()}
        change()
        worker.before_request()
        return bool(runner.graph_runners)

    assert not survives(lambda: push_lora(0))
    assert survives(worker.status)
    assert not survives(lambda: (worker.sleep(1, False), worker.wake()))
    assert not survives(lambda: push_lora(1))
    assert not survives(lambda: worker.select(Scales([("policy", 0.5)]), None))

    runner.clear_prompt_embed_cache = cleared = mock.Mock()
    name, weight = next(net().named_parameters())
    with mock.patch("torch.distributed.get_world_size", return_value=1):
        assert not survives(lambda: push(workers_on(worker), {name: weight + 1}, 0))
        assert not cleared.called
        assert not survives(lambda: push(workers_on(worker), {"text_encoder.bias": torch.ones(4)}, 1))
        assert cleared.called
