import dataclasses
import pickle

import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import with_peft
from tests.support.engines import request, same
from tests.support.trainers import pair


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ddpm", {}),
        ("qwen", {"lora_scale": 0.5}),
        ("wan22", {"adapter": None}),
        ("sd35", {"sampler": "dpm2", "window": (0, 3)}),
        ("sd35", {"tail_steps": 2}),
    ],
)
def test_a_deterministic_branch_ends_where_its_parents_deterministic_run_did(name, options):
    engine = engines.engine(name, 0)
    parent = engine.generate(request(name, **{"steps": 6, "window": (1, 3), "eta": 0} | options))
    for column in range(parent.latents.shape[1]):
        child = engine.generate(parent.branch(column, seed=9))
        assert torch.equal(child.latents, parent.latents[:, column:])
        assert torch.equal(child.final_latents, parent.final_latents)
        assert torch.equal(child.media, parent.media)
        assert (child.prompts, child.adapters) == (parent.prompts, parent.adapters)
    early = engine.generate(parent.branch(1, seed=9, window=(2, 2)))
    assert torch.equal(early.final_latents, parent.final_latents)


def test_a_branch_from_the_end_of_a_stochastic_window_ends_as_its_parent_did():
    engine = engines.engine("sd35", batch_invariant=True)
    parent = engine.generate(request("sd35", window=(0, 2), shared_noise=True))
    assert torch.equal(engine.generate(parent[[3, 0]].branch(-1, seed=1)).final_latents, parent.final_latents[[3, 0]])


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_tree_of_branches_shares_its_starts_and_replays_exactly(batch_invariant, tmp_path):
    engine, trainer = pair("qwen", batch_invariant=batch_invariant, max_batch_size=4)
    engine.generate(request("qwen", group_size=1, steps=5, window=(1, 4))).save(tmp_path / "root")
    root = rollout.Rollout.load(tmp_path / "root")
    children = engine.generate(root.branch(1, seed=1, group_size=3))
    assert (children.windows, children.group.tolist()) == ([(2, 4)] * 6, [0, 0, 0, 1, 1, 1])
    assert torch.equal(children.latents[:, 0], root.latents[:, 1].repeat_interleave(3, 0))
    assert len(children.latents[:, 1].flatten(1).unique(dim=0)) == 6
    leaves = engine.generate(children[2:4].branch(1, seed=[2, 3], group_size=2, window=(4, 5), eta=0.2))
    assert (leaves.samplers, leaves.prompts) == ([("flow", 0.2)] * 4, [one for one in root.prompts for _ in range(2)])
    for batch in (children, leaves):
        assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)


def test_a_branch_encodes_nothing_and_predicts_its_shared_steps_once():
    pipeline, sizes = tiny.make("flux"), []
    engine = rollout.Engine(pipeline, device="cpu", prompt_cache_bytes=0)
    parent = engine.generate(request("flux", False, group_size=1, steps=5))
    pipeline.transformer.register_forward_hook(lambda *call: sizes.append(len(call[2][0])))
    pipeline.text_encoder.register_forward_hook(lambda *_: sizes.append("encoded"))
    engine.generate(parent.branch(1, seed=1, group_size=3, window=(2, 3)))
    assert sizes == [2, 2, 6, 6]


def test_a_branch_travels_without_the_rest_of_its_rollout_and_is_fetched_in_parts(device):
    engine = engines.engine("sd35", device=device, batch_invariant=True)
    parent = engine.generate(request("sd35"))
    ask = pickle.loads(pickle.dumps(parent.branch(2, seed=1, group_size=2)))
    assert all(start.latents.untyped_storage().nbytes() == start.latents.nbytes for start in ask.starts)
    joined = rollout.Rollout.concat([engine.generate(ask, samples=part) for part in (range(3), range(3, 8))])
    assert same(joined, engine.generate(ask))
    assert joined.group.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert torch.equal(engine.decode(joined, joined.final_latents.to(device)), joined.media)


def test_a_branch_is_labelled_with_the_version_that_made_it():
    engine = engines.engine("ddpm", 0)
    parent = engine.generate(request("ddpm"))
    engine.update_lora(weightsync.pack(engines.adapter("ddpm", seed=1), version=1))
    assert engine.generate(parent.branch(torch.tensor(1), seed=torch.tensor(0))).version == 1


def test_a_branch_asks_for_the_adapter_that_its_parent_did_even_before_the_first_push(tmp_path):
    engine = engines.engine("ddpm")
    engine.generate(request("ddpm", lora_scale=0.5)).save(tmp_path / "early")
    base = engine.generate(request("ddpm", adapter=None))
    engine.update_lora(weightsync.pack(engines.adapter("ddpm"), version=0))
    (applied,) = engine.generate(rollout.Rollout.load(tmp_path / "early").branch(1, seed=0)).adapters
    assert (applied.version, applied.scale) == (0, 0.5)
    assert engine.generate(base.branch(1, seed=0)).adapters == ()


def test_a_branch_is_refused_under_another_adapter_on_the_encoders(tmp_path):
    engine = engines.engine("sd")

    def push(version):
        encoder = with_peft(tiny.make("sd").text_encoder, ["q_proj"], seed=version)
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(encoder, component="text_encoder"), version=version))

    push(0)
    engine.generate(request("sd")).save(tmp_path / "parent")
    parent = rollout.Rollout.load(tmp_path / "parent")
    ask = parent.branch(1, seed=0)
    assert engine.generate(ask).version == 0
    push(1)
    for other in (ask, dataclasses.replace(ask, adapter=None)):
        with pytest.raises(ValueError, match=f"another adapter on the encoders.*the parent had {parent.digest}"):
            engine.generate(other)
    assert torch.equal(engine.decode(parent, parent.final_latents), parent.media)


def test_an_inherited_tail_shows_and_can_be_dropped():
    engine = engines.engine("sd35")
    tailed, whole = (engine.generate(request("sd35", steps=6, window=(0, 2), tail_steps=tail)) for tail in (2, None))
    ask = tailed.branch(-1, seed=0)
    assert (ask.tail_steps, tailed.branch(0, seed=0, window=(0, 5)).tail_steps) == (2, 1)
    assert torch.equal(engine.generate(dataclasses.replace(ask, tail_steps=None)).media, whole.media)


@pytest.mark.filterwarnings("error")
def test_a_branch_that_cannot_diverge_warns_unless_that_is_asked_for():
    parent = engines.engine("ddpm").generate(request("ddpm", window=(1, 3), eta=[1, 1, 0, 1]))
    for column, options in ((1, {"group_size": 2}), (2, {"eta": 0.5})):
        with pytest.warns(UserWarning, match="no step of this branch is stochastic"):
            parent.branch(column, seed=0, **options)
    parent.branch(2, seed=0, group_size=2, eta=0)
    parent.branch(0, seed=0, group_size=2)


def test_what_a_branch_cannot_do_is_named():
    engine = engines.engine("sd35")
    parent = engine.generate(request("sd35", window=(1, 3)))
    ask = parent.branch(1, seed=0)
    mixed = rollout.Rollout.concat([parent, engine.generate(request("sd35", window=(1, 3), steps=5))])
    solved = engine.generate(request("sd35", window=(1, 3), sampler="dpm2"))
    for asking, message in (
        (lambda: parent.branch(3, seed=0), "one of the 3 of rollout.latents"),
        (lambda: parent.branch(1, seed=0, window=(1, 2)), "begins at step 2"),
        (lambda: parent[:0].branch(0, seed=0), "no samples"),
        (lambda: mixed.branch(0, seed=0), "differ in their schedule"),
        (lambda: solved.branch(0, seed=0), "needs the latents of the step before"),
        (lambda: dataclasses.replace(ask, guidance_scale=2), "guidance_scale would be ignored"),
        (lambda: dataclasses.replace(ask, prompts=["a"] * 4), "prompts would be ignored"),
        (lambda: dataclasses.replace(ask, steps=9), "steps would be ignored"),
    ):
        with pytest.raises(ValueError, match=message):
            asking()
