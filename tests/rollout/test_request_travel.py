"""A pickled request holds its tensors' values, and nothing else of theirs."""

import collections
import pickle
import types

import pytest
import torch

import rollout
from tests.support import devices, engines

Pair = collections.namedtuple("Pair", "left right")


def ask(**inputs):
    return rollout.Request(["a cat"], steps=2, seed=3, window=(0, 1), inputs=inputs)


def travelled(request):
    return pickle.loads(pickle.dumps(request))


def check_small_views_arrive_alone(device):
    values = torch.randn(1000, 256)
    large = values.to(device).requires_grad_() * 1
    nested = {"list": [large[1], (large[2:4, ::2], "text")], "pair": Pair(large[:2, :3].T, 5)}
    request = ask(latents=large[0], nested=nested, fixed=types.MappingProxyType({"one": large[5, 5]}))
    assert len(pickle.dumps(request)) < 8000  # of 1,024,000 in the storage
    inputs = travelled(request).inputs
    first, (second, text) = inputs["nested"]["list"]
    arrived = [inputs["latents"], first, second, inputs["nested"]["pair"].left, inputs["fixed"]["one"]]
    for got, want in zip(
        arrived, [values[0], values[1], values[2:4, ::2], values[:2, :3].T, values[5, 5]], strict=True
    ):
        assert (got.device.type, got.requires_grad, got.untyped_storage().nbytes()) == ("cpu", False, want.nbytes)
        assert torch.equal(got, want)
    assert (text, inputs["nested"]["pair"].right) == ("text", 5)
    for kept in (request.inputs["latents"], nested["list"][0]):
        assert (kept.device, kept.requires_grad) == (large.device, True)


def test_views_of_a_host_tensor_arrive_alone():
    check_small_views_arrive_alone("cpu")


def test_views_of_a_device_tensor_arrive_alone_on_the_host(device):
    check_small_views_arrive_alone(device)


def test_all_else_arrives_as_it_was():
    request = ask(size=torch.Size([2, 3]), options=collections.OrderedDict(b=[1, 2], a=None), negative_prompt=("x",))
    arrived = travelled(request)
    assert arrived == request
    assert [type(one) for one in arrived.inputs.values()] == [torch.Size, collections.OrderedDict, tuple]


def test_only_what_must_be_is_copied(sim):
    on_device, compact = torch.ones(100, 8, device=sim)[:2], torch.ones(4)
    assert devices.counted(lambda: ask(latents=on_device)).to_host_copies == 0
    request = ask(latents=on_device, again=[on_device], compact=compact)
    assert request.inputs["latents"] is on_device
    assert devices.counted(lambda: pickle.dumps(request)).to_host_bytes == on_device.nbytes
    assert request.__getstate__()["inputs"]["compact"].data_ptr() == compact.data_ptr()


def test_a_generator_on_a_device_is_refused_under_another_name():
    class OnCuda(torch.Generator):
        device = torch.device("cuda", 1)

    generator = torch.Generator("cuda") if torch.cuda.is_available() else OnCuda()
    with pytest.raises(ValueError, match=r"torch\.Generator on cuda.* the request's seed"):
        pickle.dumps(ask(prior_generator=[generator]))


def test_results_are_the_same_bits_after_travel(device):
    with engines.engine("sd3", device=device) as engine:
        plain = engine.generate(engines.request("sd3", guided=False, steps=2))
        inputs = {"latents": torch.randn(9, *plain.final_latents.shape[1:]).to(device)[1::2]}
        for name, one in plain.conditioning[0].items():
            transposed = torch.randn(*reversed(one.shape), 5).to(device).requires_grad_()
            inputs[name] = transposed.permute(*reversed(range(transposed.dim())))[1:3]
        request = engines.request("sd3", False, inputs | {"max_sequence_length": None}, prompts=None, steps=2)
        here, there = engine.generate(request), engine.generate(travelled(request))
    assert engines.same(here, there)
    assert not engines.same(here, plain)


def test_a_pipeline_with_no_family_gets_its_tensors_back_on_the_device(device, monkeypatch):
    monkeypatch.setattr("rollout.backends.diffusers.executor.family_for", lambda _: None)
    sizes = {"prompt_embeds": (1, 5, 32), "pooled_prompt_embeds": (1, 32)}
    inputs = {name: torch.randn(size).to(device) for name, size in sizes.items()}
    request = engines.request("sd3", False, inputs, prompts=None, steps=2)
    with engines.engine("sd3", device=device) as engine:
        assert torch.equal(engine.generate(request).media, engine.generate(travelled(request)).media)
