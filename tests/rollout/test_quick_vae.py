"""The shortcut `decode` runs a copy of the decoder, and moves pixels only by rounding."""

import functools
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.devices import allocated
from tests.support.engines import FAMILIES, request

DECODE = ["decode"]


def assert_only_pixels_moved(one, other):
    assert one.final_latents.equal(other.final_latents)
    assert one.log_probs.equal(other.log_probs)
    assert (one.media.int() - other.media).abs().max() <= 1


def both(change=lambda pipeline: None, name="sd35", shortcuts=DECODE):
    """A plain engine and a quick one, whose pipelines are changed after their first request."""
    made = []
    for names in (False, shortcuts):
        pipeline = tiny.make(name)
        made.append(rollout.Engine(pipeline, device="cpu", shortcuts=names))
        made[-1].generate(request(name, steps=1))
        change(pipeline)
    return made


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(name):
    ask = request(name, steps=2, group_size=1)
    assert_only_pixels_moved(engines.engine(name, shortcuts=DECODE).generate(ask), engines.engine(name).generate(ask))


@pytest.mark.parametrize(("name", "reordered"), [("sd35", True), ("wan", True), ("qwen", False)])
def test_the_decoders_that_gain_run_channels_last_and_the_pipeline_is_as_it_was(name, reordered):
    pipeline, orders = tiny.make(name), []
    engine, vae = rollout.Engine(pipeline, device="cpu", shortcuts=DECODE), pipeline.vae
    last = vae.decoder.conv_out

    def note(module, _):
        if isinstance(module, nn.Conv2d | nn.Conv3d) and module.bias is last.bias:
            orders.append(module.weight.stride(1) == 1)

    with nn.modules.module.register_module_forward_pre_hook(note):
        engine.generate(request(name, steps=2))
    assert set(orders) == {reordered}
    assert pipeline.vae is vae
    assert all(weight.is_contiguous() for weight in vae.parameters())


@pytest.mark.parametrize(
    "change",
    [
        lambda pipeline: pipeline.vae.decoder.conv_out.weight.data.mul_(2),
        lambda pipeline: pipeline.vae.decoder.conv_out.register_forward_hook(lambda _, __, output: -output),
        lambda pipeline: pipeline.vae.decoder.register_forward_hook(lambda _, __, output: -output),
        lambda pipeline: setattr(pipeline.vae, "decode", lambda z, **_: (z[:, :3],)),
    ],
)
def test_what_the_owner_does_to_the_vae_holds(change):
    ask, (plain, quick) = request("sd35", steps=1), both(change)
    assert_only_pixels_moved(quick.generate(ask), plain.generate(ask))
    assert not quick.generate(ask).media.equal(engines.engine("sd35").generate(ask).media)


def test_an_adapter_on_the_vae_holds():
    ask, (plain, quick) = request("sd35", steps=1), both()
    before = quick.generate(ask)
    config = peft.LoraConfig(target_modules=["conv1", "conv_out"], lora_alpha=16, init_lora_weights=False)
    adapter = lora.Adapter.from_peft(peft.get_peft_model(tiny.make("sd35").vae, config), component="vae")
    for engine in (plain, quick):
        engine.update_lora(weightsync.pack(adapter, version=0))
    assert_only_pixels_moved(quick.generate(ask), plain.generate(ask))
    assert (quick.generate(ask).media.int() - before.media).abs().max() > 1


def test_no_copy_outlasts_a_request(device):
    held = []
    for shortcuts in (False, DECODE):
        engine = engines.engine("sd35", device=device, shortcuts=shortcuts)
        before = allocated()
        engine.generate(request("sd35", steps=1))
        held.append(allocated() - before)
        engine.close()
    assert held[1] <= held[0]


@pytest.mark.parametrize(("name", "graphs"), [("sd35", 1), ("wan", 0)])
def test_with_compile_a_picture_decoder_is_compiled_once(name, graphs):
    counter, ask = CompileCounter(), request(name, steps=1)
    torch.compiler.reset()
    with mock.patch("torch.compile", functools.partial(torch.compile, backend=counter)):
        plain, quick = both(name=name, shortcuts=["decode", "compile"])
        quick.sleep()
        quick.wake()
        assert_only_pixels_moved(quick.generate(ask), plain.generate(ask))
    torch.compiler.reset()
    assert counter.frame_count == graphs
