"""The server in this process. It needs neither verl nor Ray."""

import asyncio
import contextlib
import threading

import pytest
import torch

import lora
import rollout
import weightsync
from rollout.integrations.verl.options import Options
from rollout.integrations.verl.server import Server
from tests.integrations.trainer import ARCHITECTURES, PARAMS, Trainer

pytestmark = pytest.mark.slow

ROUNDING = 1e-5
BOTH = pytest.mark.parametrize("name", ["qwen", "sd35"])


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield lambda call: runner.run(asyncio.wait_for(call, 120))


@pytest.fixture
def serve(folders, run):
    """A server with its trainer's adapter."""

    def start(name, dtype=torch.float32, sleeps=True, params=PARAMS):
        options = Options(folders[name], ARCHITECTURES[name], dtype, sleeps, {"max_batch_size": 8}, {"rollout": params})
        server, trainer = Server(options, "cpu"), Trainer(name, dtype=dtype)
        stack.callback(server._engine.close)
        run(push(server, trainer, version=0, step=7))
        return server, trainer

    with contextlib.ExitStack() as stack:
        yield start


def push(server, trainer, version, step):
    adapter = lora.Adapter.from_state_dict(trainer.tensors(), trainer.config)
    return server.push(weightsync.pack(adapter, version=version), step, trainer.config, list(adapter.ranks))


class Gate:
    """Holds the denoiser's calls until it is opened, and records their batch sizes."""

    def __init__(self, server):
        self.reached, self.opened, self.sizes = threading.Event(), threading.Event(), []
        server._pipeline.transformer.register_forward_pre_hook(self._hold, with_kwargs=True)

    def _hold(self, module, args, kwargs):
        self.sizes.append(len(kwargs["hidden_states"]))
        self.reached.set()
        assert self.opened.wait(60)

    async def behind(self, server, calls):
        """The calls' tasks, once the first is in the denoiser and the others are queued."""
        tasks = [asyncio.ensure_future(server.generate(**call)) for call in calls]
        assert await asyncio.to_thread(self.reached.wait, 60)
        return tasks


@BOTH
def test_each_sde_type_has_the_trainers_log_probs(serve, run, name):
    server, trainer = serve(name)
    for sde_type in ("sde", "dance_sde", "cps"):
        for scale in (3.0, None):
            params = {"sde_type": sde_type, "sde_window_size": None, "true_cfg_scale": scale, "guidance_scale": scale}
            output = run(server.generate(**trainer.call(**params)))
            assert trainer.steps_of(output) == [0, 1, 2, 3, 4]
            assert ("negative_prompt_embeds" in output.extra_fields) == bool(scale)
            assert trainer.gap(output, **params) < ROUNDING
    assert Trainer(name, seed=1).gap(output, **params) > 10 * ROUNDING
    params = {"sde_type": "dance_sde", "sde_window_size": 2, "sde_window_range": [4, 6]}
    output = run(server.generate(**trainer.call(**params)))
    assert trainer.steps_of(output) == [4, 5]  # the trainer scores the last step as stochastic too
    assert trainer.gap(output, **params) < ROUNDING


@BOTH
def test_bfloat16_rounds_the_timestep_as_the_trainer_does(serve, run, name):
    server, trainer = serve(name, torch.bfloat16)
    params = {"sde_window_size": None, "max_sequence_length": 8}
    assert trainer.gap(run(server.generate(**trainer.call(**params))), **params) < ROUNDING


@pytest.mark.parametrize(("name", "negative"), [("qwen", "blurry"), ("sd35", "blurry"), ("sd35", None)])
def test_ids_give_the_stock_pipelines_embeddings_and_picture(serve, run, name, negative):
    server, trainer = serve(name)
    params = {"noise_level": 0.0, "sde_window_size": None, "logprobs": False, "max_sequence_length": 140}
    output = run(server.generate(**trainer.call("two dogs", negative, **params)))
    fields, stock = output.extra_fields, trainer.pipeline
    for side, text in (("", "two dogs"), ("negative_", negative or "")):
        if name == "qwen":
            wanted = {"prompt_embeds": stock.encode_prompt(text, max_sequence_length=140)[0]}
        else:
            embeds, _, pooled, _ = stock.encode_prompt(text, None, None, max_sequence_length=140)
            wanted = {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}
        for field, tensor in wanted.items():
            assert fields[side + field].equal(tensor[0])
        assert fields[f"{side}prompt_embeds_mask"].tolist() == [1] * wanted["prompt_embeds"].shape[1]
    picture = stock(
        "two dogs", negative_prompt=negative, height=32, width=32, num_inference_steps=6, max_sequence_length=140,
        latents=fields["all_latents"][:1], output_type="pt",
        **{"true_cfg_scale" if name == "qwen" else "guidance_scale": 3.0},
    ).images[0]  # fmt: skip
    assert output.diffusion_output.dtype == torch.uint8
    assert (output.diffusion_output - 255 * picture).abs().max() < 0.51
    assert output.log_probs is None


def test_ids_that_decode_alike_stay_apart(serve, run):
    server, trainer = serve("qwen")
    call, tokenizer = trainer.call(), trainer.pipeline.tokenizer
    prompts = [[*call["prompt_ids"], tokenizer.convert_tokens_to_ids(byte)] for byte in "þÿ"]
    assert tokenizer.decode(prompts[0]) == tokenizer.decode(prompts[1])
    for ids in prompts:
        states = trainer.pipeline.text_encoder.model(input_ids=torch.tensor([ids])).last_hidden_state
        output = run(server.generate(**call | {"prompt_ids": torch.tensor(ids)}))
        torch.testing.assert_close(output.extra_fields["prompt_embeds"], states[0, 34:])


def test_windows_cover_their_range_and_follow_the_seed(serve, run):
    server, trainer = serve("sd35")

    def sample(seed):
        return run(server.generate(**trainer.call(seed=seed, sde_window_range=[1, 5], max_sequence_length=8)))

    outputs = [sample(seed) for seed in range(2**62, 2**62 + 12)]
    assert {tuple(trainer.steps_of(one)) for one in outputs} == {(1, 2), (2, 3), (3, 4)}
    assert sample(2**62).extra_fields["all_latents"].equal(outputs[0].extra_fields["all_latents"])
    assert not sample(None).diffusion_output.equal(sample(None).diffusion_output)


def test_latents_can_be_the_output(serve, run):
    server, trainer = serve("sd35")
    image, latent, both = (
        run(server.generate(**trainer.call(output_type=kind, sde_window_range=[4, 6])))
        for kind in ("image", "latent", "both")
    )
    assert latent.diffusion_output.equal(image.extra_fields["all_latents"][-1])
    assert both.extra_fields["latents_clean"].equal(latent.diffusion_output)
    assert both.diffusion_output.equal(image.diffusion_output)


@BOTH
def test_concurrent_calls_share_batches_and_keep_their_bits(serve, run, name):
    server, trainer = serve(name)
    calls = [trainer.call("cat " * (1 + seed % 3), seed=seed) for seed in range(9)]
    alone = [run(server.generate(**call)) for call in calls[-3:]]
    gate = Gate(server)

    async def together():
        tasks = await gate.behind(server, calls)
        gate.opened.set()
        return await asyncio.gather(*tasks)

    outputs = run(together())
    assert max(gate.sizes) == (8 if name == "qwen" else 16)  # SD3 takes both sides of guidance at once
    for one, other in zip(outputs[-3:], alone, strict=True):
        assert one.log_probs.equal(other.log_probs)
        assert one.diffusion_output.equal(other.diffusion_output)
        assert trainer.gap(one) < ROUNDING
        for tensor in (one.diffusion_output, one.log_probs, one.extra_fields["all_latents"]):
            assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_a_sample_is_labelled_with_what_made_it(serve, run):
    server, trainer = serve("sd35")
    newer, gate = Trainer("sd35", seed=1), Gate(server)

    async def around_a_push():
        (before,) = await gate.behind(server, [trainer.call()])
        pushed = asyncio.ensure_future(push(server, newer, version=1, step=8))
        after = asyncio.ensure_future(server.generate(**trainer.call()))
        await asyncio.sleep(0)
        gate.opened.set()
        return await asyncio.gather(before, pushed, after)

    before, receipt, after = run(around_a_push())
    assert [before.extra_fields[label] for label in ("global_steps", "lora_version")] == [7, 0]
    assert [after.extra_fields[label] for label in ("global_steps", "lora_version")] == [8, 1]
    assert after.extra_fields["lora_digest"] == receipt.digest
    assert max(trainer.gap(before), newer.gap(after)) < ROUNDING


def test_a_push_that_lacks_trained_layers_is_not_served(serve, run):
    server, trainer = serve("qwen")
    wider = Trainer("qwen", seed=1, targets=["to_q", "img_in"])
    blocks = {name: one for name, one in wider.tensors().items() if "blocks" in name}
    adapter = lora.Adapter.from_state_dict(blocks, wider.config)
    with pytest.raises(weightsync.UpdateError, match=r"has 2 layers, and lacks 1 .*\['img_in'\]"):
        run(server.push(weightsync.pack(adapter, version=1), 8, wider.config, list(adapter.ranks)))
    output = run(server.generate(**trainer.call()))
    assert output.extra_fields["lora_version"] == 0
    assert trainer.gap(output) < ROUNDING


def test_abort_cancels_and_holds_new_calls_until_resume(serve, run, monkeypatch):
    monkeypatch.setenv("VERL_OMNI_ABORT_DRAIN_TIMEOUT_S", "0.01")
    server, trainer = serve("sd35")
    gate = Gate(server)

    async def story():
        tasks = await gate.behind(server, [trainer.call(request_id=one) for one in "abc"])
        abort = asyncio.ensure_future(server.abort_all_requests())
        await asyncio.sleep(0.2)
        gate.opened.set()
        assert await abort == {"aborted_count": 3, "request_ids": ["a", "b", "c"]}
        assert [(one.stop_reason, one.diffusion_output.numel()) for one in await asyncio.gather(*tasks)] == [
            ("aborted", 0)
        ] * 3
        held = asyncio.ensure_future(server.generate(**trainer.call()))
        await asyncio.sleep(0.2)
        assert (len(gate.sizes), held.done()) == (1, False)
        await server.resume_generation()
        return await held

    assert trainer.gap(run(story())) < ROUNDING


def test_abort_lets_calls_finish_within_the_grace_period(serve, run):
    server, trainer = serve("sd35")
    gate = Gate(server)

    async def story():
        kept, dropped = await gate.behind(server, [trainer.call(request_id=one) for one in "ab"])
        aborts = asyncio.gather(server.abort_request("b"), server.abort_request("z"), server.abort_all_requests())
        await asyncio.sleep(0.1)
        gate.opened.set()
        one, unknown, every = await aborts
        assert (one["aborted"], unknown["aborted"], every["aborted_count"]) == (True, False, 0)
        return (await kept).stop_reason, (await dropped).stop_reason

    assert run(story()) == ("completed", "aborted")


def test_no_call_waits_on_a_replica_that_is_leaving(serve, run):
    server, trainer = serve("sd35")

    async def held_until(verb):
        await server.abort_all_requests()
        held = asyncio.ensure_future(server.generate(**trainer.call()))
        await asyncio.sleep(0)
        await verb
        return (await held).stop_reason

    assert run(held_until(server.abort_all_requests(reject_request=True))) == "aborted"
    assert run(held_until(server.sleep())) == "aborted"


def test_it_sleeps_only_if_configured_to(serve, run):
    server, trainer = serve("sd35")
    run(server.sleep())
    with pytest.raises(rollout.EngineAsleep):
        run(server.generate(**trainer.call()))
    run(server.wake_up())
    assert trainer.gap(run(server.generate(**trainer.call()))) < ROUNDING
    server, _ = serve("sd35", sleeps=False)
    run(server.sleep())
    assert run(server.status())["state"] == "awake"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen", {
            "drops the first 34": {"prompt_ids": [9] * 34},
            "token id 9999 is not among": {"prompt_ids": [9999] * 40},
            "prompt_ids must be a flat list": {"prompt_ids": "a cat"},
            "needs a negative prompt": {"negative_prompt_ids": None},
            "image_data would be ignored": {"image_data": ["picture"]},
            "prompt_mask would be ignored": {"prompt_mask": torch.ones(3)},
        }),
        ("sd35", {
            r"no ids for \['t5'\]": {"extra_prompt_ids": {"clip": [0, 1]}},
            "token id -1 is not among .* of T5": {"extra_prompt_ids": {"clip": [0, 1], "t5": [-1]}},
            "sde_type must be '": {"sampling_params": PARAMS | {"sde_type": "ode"}},
        }),
    ],
)  # fmt: skip
def test_a_bad_call_is_refused_and_the_next_is_served(serve, run, name, changes):
    server, trainer = serve(name)
    for message, change in changes.items():
        with pytest.raises(ValueError, match=message):
            run(server.generate(**trainer.call() | change))
    assert trainer.gap(run(server.generate(**trainer.call()))) < ROUNDING


def test_nan_is_an_error(serve, run):
    server, trainer = serve("sd35")
    server._pipeline.transformer.proj_out.register_forward_hook(lambda module, args, output: output * torch.nan)
    with pytest.raises(ValueError, match="NaN or Inf, with version 0"):
        run(server.generate(**trainer.call()))


def test_a_size_that_does_not_fit_is_refused_at_start(serve):
    with pytest.raises(ValueError, match=r"rollout\.pipeline: height must be a multiple of 16"):
        serve("qwen", params=PARAMS | {"height": 8})
