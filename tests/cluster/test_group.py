import asyncio
import dataclasses
import functools
import gc
import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch

import lora
import rollout
import weightsync
from lora.buffer import flat
from rollout.cli.main import main
from tests.support import engines, tiny, workers
from tests.support.adapters import adapter_for, net, trainer_for
from tests.support.cluster import ended, eventually, healthy, kill, of_each, stored_bytes, waiting, weights_files
from tests.support.engines import adapter, request, same
from weightsync.weights import buckets

pytestmark = pytest.mark.filterwarnings("ignore:.*same digest")
ASK = request("ddpm", group_size=7)


def refs(version, seed=0, **options):
    return weightsync.publish(adapter("ddpm", seed), version=version, **options)


def weights(seed, names=slice(None)):
    """Some of the denoiser's, each moved a little."""
    generator, state = torch.Generator().manual_seed(seed), list(tiny.make("ddpm").unet.state_dict().items())
    return {name: one + 0.01 * torch.randn(one.shape, generator=generator) for name, one in state[names]}


def expected(seed=0, ask=ASK, loaded=None):
    """`loaded` goes into the model before there is an engine."""
    pipeline = tiny.make("ddpm")
    pipeline.unet.load_state_dict(loaded or {}, strict=False)
    engine = rollout.Engine(pipeline, device="cpu")  # in one batch, unlike the group
    engine.update_lora(weightsync.pack(adapter("ddpm", seed), version=0))
    return engine.generate(ask)


def versions(group):
    return [replica["adapters"]["policy"]["version"] for replica in healthy(group)["replicas"]]


@pytest.fixture(scope="module")
def pair(ray, controls):
    with rollout.launch(
        functools.partial(workers.controlled, controls), replicas=2, name="pair", max_batch_size=2
    ) as group:
        yield group


@pytest.fixture
def group(healthy_pair):
    healthy_pair.update_lora(refs(1), rewind=True)
    healthy_pair.wake()
    return healthy_pair


@pytest.fixture
def retrained(group, monkeypatch):
    """The group, with its first weights as version 0, and again afterwards. An update has many buckets."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 16 << 10)
    first = weightsync.pack_weights(tiny.make("ddpm").unet.state_dict(), version=0)
    group.update_weights(first, rewind=True)
    yield group
    group.update_weights(first, rewind=True)


def files_of_each(group):
    return [weights_files(pid) for pid in of_each(group, "pid")]


def test_replicas_give_what_one_engine_gives_and_it_replays_exactly(group):
    trainer = tiny.make("ddpm")
    group.sleep()
    receipt = group.update_lora(weightsync.publish(trainer_for(trainer, seed=1), version=2))
    group.wake()
    batch = group.generate(ASK)
    assert same(batch, expected(1))
    assert (batch.version, batch.digest, len(group.actors)) == (2, receipt.digest, 2)
    assert torch.equal(rollout.replay(trainer, batch, samples=[5, 0, 3]), batch.log_probs[[5, 0, 3]])


def test_a_group_branches_and_decodes_as_one_engine_does(group):
    parent = group.generate(request("ddpm", group_size=3, seed=[5], window=(1, 3), tail_steps=1, decode=False))
    ask = parent.branch(1, seed=2, group_size=2)
    children = group.generate(ask)
    assert same(children, expected(ask=ask))
    assert torch.equal(group.decode(children, children.final_latents), children.media)


def test_predictions_and_columns_travel_through_ray(group, ray):
    ask = request("ddpm", group_size=5, window=(1, 3), keep_predictions=True)
    batch = ray.get(ray.put(group.generate(ask).with_columns(reward=range(5))))
    assert torch.equal(batch.predictions, expected(ask=ask).predictions)
    assert batch[[4, 1]].columns["reward"].tolist() == [4, 1]


def test_a_group_serves_a_stack(group):
    trainer = tiny.make("ddpm")
    trainer_for(trainer, seed=1)
    trainer.unet.add_adapter("turbo", peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    for name, own in (("turbo", "turbo"), ("policy", "default")):
        group.update_lora(weightsync.publish(lora.Adapter.from_peft(trainer, own), version=2, name=name))
    trainer.unet.base_model.set_adapter(["turbo", "default"])
    batch = group.generate(dataclasses.replace(ASK, adapter={"turbo": 1, "policy": 1}))
    group.remove_lora("turbo")
    assert [one[:2] for one in batch.adapters] == [("turbo", 2), ("policy", 2)]
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)


def test_errors_keep_their_type_and_nothing_changes(group):
    update = weightsync.pack(adapter("ddpm", 1), version=2)
    for error, message, call in [
        (weightsync.UpdateError, "stale", lambda: group.update_lora(refs(0))),
        (weightsync.UpdateError, "already pushed", lambda: group.update_lora(refs(1, seed=1))),
        (
            weightsync.UpdateError,
            "corrupt",
            lambda: group.update_lora(dataclasses.replace(update, buffer=~update.buffer)),
        ),
        (lora.AdapterError, "no such layer", lambda: group.update_lora(weightsync.pack(adapter_for(net()), version=2))),
        (lora.AdapterError, "ghost", lambda: group.remove_lora("ghost")),
        (rollout.StaleVersion, "version 2", lambda: group.generate(request("ddpm", min_version=2))),
        (ValueError, "would be ignored", lambda: group.generate(request("ddpm", guidance_scale=2))),
        (rollout.EngineAsleep, "wake", lambda: [group.sleep(), group.generate(ASK)]),
    ]:
        with pytest.raises(error, match=message) as raised:
            call()
        assert type(raised.value) is error
    group.wake()
    assert group.update_lora(refs(1)).version == 1
    assert same(group.generate(ASK), expected())
    with pytest.warns(UserWarning, match="same digest as version 1"):
        group.update_lora(refs(2))


def test_calls_that_do_not_block_run_in_order_and_never_mix_versions(group, controls):
    (controls / "hold").touch()
    first = group.submit.generate(ASK)
    later = [
        group.submit.sleep(),
        group.submit.update_lora(refs(2, seed=1)),
        group.submit.wake(),
        group.submit.generate(ASK),
    ]
    assert len(set(waiting(controls, 2))) == 2  # both replicas are at work
    assert group.status()["adapters"]["policy"]["version"] == 1
    with pytest.raises(TimeoutError):
        first.result(timeout=0.1)
    assert not any(pending.done() for pending in (first, *later))
    (controls / "hold").unlink()

    async def last():
        return await later[-1]

    assert same(asyncio.run(last()), expected(1))
    assert same(first.result(), expected(0))


@pytest.mark.parametrize("level", [1, 2])
def test_sleeping_replicas_share_one_copy_of_new_weights(retrained, level):
    retrained.sleep(level)
    old, new = files_of_each(retrained)[0], weights(level)
    receipt = retrained.update_weights(weightsync.publish_weights(new, version=1))
    mine, theirs = files_of_each(retrained)
    assert mine == theirs
    assert {folder == "/dev/shm" for folder, _ in mine - old} == {level == 1}
    assert len(mine) == len(old)
    shown = {"version": 1, "digest": receipt.digest}
    assert [retrained.status()["weights"], *of_each(retrained, "weights")] == [shown] * 3
    assert of_each(retrained, "level") == [level] * 2
    retrained.wake()
    batch, wanted = retrained.generate(ASK), expected(loaded=new)
    assert same(batch, wanted)
    assert (batch.weights_version, batch.base, batch.version) == (1, wanted.base, 1)


def test_a_replica_that_has_not_committed_never_sees_new_weights(ray, retrained):
    def bias(replica):
        return replica._executor._pipeline.unet.conv_in.bias.clone()

    new, actors = weights(1), retrained.actors
    published = weightsync.publish_weights(new, version=1)
    ray.get([actor.stage.remote(-1, published, 30, True) for actor in actors])
    assert same(retrained.generate(ASK), expected())
    ray.get(actors[0].commit.remote(-1, ()))
    ahead, behind = ray.get([actor.__ray_call__.remote(bias) for actor in actors])
    ray.get(actors[1].discard.remote(-1))
    assert ahead.equal(new["conv_in.bias"])
    assert behind.equal(tiny.make("ddpm").unet.conv_in.bias)


def test_weights_that_are_refused_change_nothing_and_are_kept_nowhere(ray, retrained):
    def refuse_once(replica):
        def refuse(update):
            del replica._executor.stage_weights
            raise OSError("No space left on device")

        replica._executor.stage_weights = refuse

    def push(values=None, version=1, change=lambda own: own, **options):
        """As if from another process, so that the group takes its own copy."""
        published = weightsync.publish_weights(values or new, version=version)
        retrained.update_weights(dataclasses.replace(published, buckets=change(published.buckets), owner=""), **options)

    def one_refuses():
        ray.get(retrained.actors[1].__ray_call__.remote(refuse_once))
        push()

    new, never = weights(1), ray.remote(resources={"nowhere": 1})(lambda: None).remote()
    files, stored = files_of_each(retrained), stored_bytes(ray)
    refusals = {
        "No space": one_refuses,
        "ghost.weight": lambda: push(new | {"ghost.weight": torch.ones(1)}),
        "already pushed": lambda: push(version=0),
        "has not all come": lambda: push(change=lambda own: own[:-1]),
        "corrupt": lambda: push(change=lambda own: (*own[:-1], ray.put([~one for one in ray.get(own[-1])]))),
        "timed out": lambda: push(change=lambda own: (*own[:-1], never), timeout=2),
    }

    def everywhere(switch):
        switch()
        ray.get([one.__ray_call__.remote(lambda _: switch()) for one in (retrained._coordinator, *retrained.actors)])

    everywhere(gc.disable)
    try:
        for message, refused in refusals.items():
            with pytest.raises((weightsync.UpdateError, OSError), match=message):
                refused()
            retrained.wake()  # it follows the undoing
            assert files_of_each(retrained) == files, message
            eventually(lambda: stored_bytes(ray) <= stored, 10)
    finally:
        everywhere(gc.enable)
        ray.cancel(never)
    batch = retrained.generate(ASK)
    assert (same(batch, expected()), batch.weights_version) == (True, 0)


def test_weights_take_their_turn_and_a_rewind_changes_only_what_it_names(retrained, controls):
    even, odd = weights(1, slice(0, None, 2)), weights(2, slice(1, None, 2))
    (controls / "hold").touch()
    before = retrained.submit.generate(ASK)
    waiting(controls, 2)
    with pytest.raises(weightsync.UpdateError, match=r"timed out after 0\.2 s"):
        retrained.update_weights(weightsync.pack_weights(weights(3), version=9), timeout=0.2)
    pushed = retrained.submit.update_weights(weightsync.pack_weights(even, version=5))
    after = retrained.submit.generate(ASK)
    (controls / "hold").unlink()
    assert [before.result().weights_version, pushed.result().version, after.result().weights_version] == [0, 5, 5]
    assert same(before.result(), expected())
    assert same(after.result(), expected(loaded=even))
    with pytest.raises(weightsync.UpdateError, match="stale"):
        retrained.update_weights(weightsync.pack_weights(odd, version=2))
    retrained.update_weights(weightsync.pack_weights(odd, version=2), rewind=True)
    assert same(retrained.generate(ASK), expected(loaded=even | odd))


def test_the_object_store_holds_only_the_sum_of_partial_updates(ray, retrained):
    whole, total = weights(1), {}
    nbytes = sum(one.nbytes for one in whole.values())
    others = stored_bytes(ray) - nbytes
    for version in range(1, 31):
        part = {name: one + version / 1000 for name, one in list(whole.items())[version % 5 :: 2 + version % 7]}
        retrained.update_weights(weightsync.publish_weights(part, version=version))
        total |= part
    eventually(lambda: stored_bytes(ray) - others <= 1.1 * nbytes, 20)
    assert same(retrained.generate(ASK), expected(loaded=total))


def test_workers_reach_a_group_by_name_or_handle_and_wait_for_wake(ray, group):
    @ray.remote(num_cpus=0)
    def work(handle, wait):
        group = rollout.connect(handle) if isinstance(handle, str) else handle
        return group.generate(dataclasses.replace(ASK, min_version=2), wait=wait)

    group.sleep()
    patient = [work.remote("pair", 300), work.remote(group, 300)]
    with pytest.raises(rollout.EngineAsleep, match=r"waited 0\.2 s"):
        ray.get(work.remote(group, 0.2))
    group.wake()
    assert not ray.wait(patient, timeout=0.5)[0]
    group.update_lora(refs(2, seed=1))
    assert all(same(batch, expected(1)) for batch in ray.get(patient))
    with pytest.raises(LookupError, match="pair"):
        rollout.connect("nobody")


def test_closing_any_handle_but_the_launchers_only_detaches_it(group):
    for handle in (rollout.connect("pair"), pickle.loads(pickle.dumps(group))):
        with handle:
            pending = handle.submit.generate(ASK)
        with pytest.raises(RuntimeError, match="this handle on the engine group is closed"):
            handle.wake()
        assert same(pending.result(), group.generate(ASK))


def test_no_process_keeps_an_entry_for_each_request_push_or_handle(ray, group):
    def stored(_=None):
        gc.collect()
        return ray._private.worker.global_worker.core_worker.get_memory_store_size()

    def entries():
        elsewhere = [actor.__ray_call__.remote(stored) for actor in (group._coordinator, *group.actors)]
        return torch.tensor([stored(), *ray.get(elsewhere)])

    def callers():
        return ray.get(group._coordinator.__ray_call__.remote(lambda own: len(own._sequencer._callers)))

    before, known, ask = entries(), callers(), request("ddpm", group_size=1, steps=1)
    unfetched = [group.submit.generate(ask) for _ in range(15)]
    group.wake()  # it follows them all
    for pending in unfetched:
        pending.result()
    for version in range(2, 32):
        group.update_lora(dataclasses.replace(refs(version), owner="another process"))
        rollout.connect("pair").generate(ask)
        list(rollout.connect("pair").stream(ask))
    eventually(lambda: callers() <= known, 10)
    assert (entries() - before).max() < 10


def test_lost_and_never_resolving_refs(ray, group):
    publisher = ray.remote(num_cpus=0)(workers.Publisher).remote()
    orphaned, pid = ray.get(publisher.publish.remote(adapter("ddpm", 1, r=256), 2))  # too large to be inlined
    new = weights(1)
    orphans = ray.get(publisher.__ray_call__.remote(lambda _: weightsync.publish_weights(new, version=99)))
    kill(pid)
    # Until Ray notices the death the bytes are still there, and pushing them would rightly succeed.
    eventually(lambda: stored_bytes(ray) < adapter("ddpm", 1, r=256).nbytes)
    never = ray.remote(resources={"nowhere": 1})(lambda: None).remote()
    for lost in (orphaned, dataclasses.replace(refs(2), buffer=never)):
        with pytest.raises(weightsync.UpdateError, match="is lost"):
            group.update_lora(lost, timeout=1)
    with pytest.raises(weightsync.UpdateError, match=r"version 99 of the weights is lost.*publisher"):
        group.update_weights(orphans)
    ray.cancel(never)
    assert same(group.generate(ASK), expected())


def test_a_killed_replicas_share_is_redone(group, controls):
    (controls / "hold").touch()
    pending = group.submit.generate(ASK)
    kill(waiting(controls, 2)[0])
    (controls / "hold").unlink()
    assert same(pending.result(), expected())
    assert versions(group) == [1, 1]


def test_after_the_publisher_and_every_replica_die_the_group_is_as_it_was(ray, retrained):
    def push(_, handle, values, version):
        handle.update_weights(weightsync.publish_weights(values, version=version))

    group, publisher = retrained, ray.remote(num_cpus=0)(workers.Publisher).remote()
    for version in (1, 2):
        ray.get(publisher.__ray_call__.remote(push, group, weights(version, slice(0, None, version + 1)), version))
    published, pid = ray.get(publisher.publish.remote(adapter("ddpm", 1, r=64), 3))
    group.update_lora(published)
    group.update_lora(refs(0, name="old"))
    group.update_lora(refs(0, name="gone"))
    group.remove_lora("gone")
    before, status = group.generate(ASK), group.status()
    group.sleep(2)
    kill(pid)
    kill(status["replicas"][0]["pid"])
    ray.kill(group.actors[1])
    eventually(
        lambda: all(
            now["restarts"] > then["restarts"]
            for now, then in zip(group.status()["replicas"], status["replicas"], strict=True)
        )
    )
    assert [(one["level"], one["adapters"]) for one in healthy(group)["replicas"]] == [(2, status["adapters"])] * 2
    group.wake()
    after = group.generate(ASK)
    assert same(after, before)
    assert (after.weights_version, after.base) == (2, before.base)
    group.remove_lora("old")


def test_old_versions_leave_the_object_store(ray, group):
    large = [adapter("ddpm", seed, r=256) for seed in range(2)]
    before = stored_bytes(ray)
    for version in range(2, 40):
        group.update_lora(weightsync.publish(large[version % 2], version=version))
    eventually(lambda: large[0].nbytes <= stored_bytes(ray) <= before + 1.1 * large[0].nbytes, 20)


def test_the_status_command(retrained, capsys):
    retrained.sleep()
    assert main(["status"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split()[:7] == ["GROUP", "REPLICA", "NODE", "STATE", "ADAPTER", "VERSION", "DIGEST"]
    assert [row.split()[3:9] for row in rows] == [
        ["asleep", "(level", "1)", "(weights)", "0", retrained.status()["weights"]["digest"][:12]],
        ["asleep", "(level", "1)", "policy", "1", adapter("ddpm").digest[:12]],
    ] * 2
    assert main(["status", "pair", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["replicas"][1]["host_bytes"] > 0


def test_a_replica_added_later_catches_up_and_one_refusal_changes_none(ray, tmp_path):
    make = functools.partial(workers.controlled, tmp_path)
    with rollout.launch(make, checkpoint_dir=tmp_path / "store", max_batch_size=2) as group:
        group.update_lora(weightsync.pack(trainer_for(tiny.make("ddpm"), ["to_v"]), version=1))
        group.sleep()
        group.update_weights(weightsync.pack_weights(weights(1, slice(0, None, 2)), version=1))
        group.update_weights(weightsync.pack_weights(weights(2, slice(0, None, 3)), version=2))
        group.wake()
        first = group.generate(ASK)
        group.sleep()
        group.add_replicas(1)
        mine, theirs = files_of_each(group)
        assert mine == theirs
        (tmp_path / f"full-stage-{healthy(group)['replicas'][1]['pid']}").touch()
        with pytest.raises(RuntimeError, match="No space"):
            group.update_lora(refs(2))
        assert versions(group) == [1, 1]
        replicas = group.status()["replicas"]
        assert [one["state"] for one in replicas] == ["asleep"] * 2
        assert [path.name for path in tmp_path.glob("store/*policy/*.json")] == ["v00000001.json"]
        group.wake()
        assert same(group.generate(ASK), first)
    eventually(lambda: all(ended(one["pid"]) for one in replicas), 10)
    assert rollout.cluster.group.group_names() in ([], ["pair"])
    with pytest.raises(RuntimeError, match="closed"):
        group.wake()
    with rollout.launch(make, checkpoint_dir=tmp_path / "store", max_batch_size=2) as resumed:
        again = resumed.generate(ASK)
        assert again.digest == replicas[0]["adapters"]["policy"]["digest"]
        assert (same(again, first), again.weights_version, again.base) == (True, 2, first.base)
        with pytest.raises(weightsync.UpdateError, match="stale"):
            resumed.update_lora(refs(0))
        resumed.update_lora(refs(0), rewind=True)
        rollout.connect(resumed.name).shutdown()
        with pytest.raises(RuntimeError, match="group is closed"):
            resumed.wake()
    assert [path.name for path in tmp_path.glob("store/*policy/*.json")] == ["v00000000.json"]


@pytest.mark.soak
def test_if_one_replica_cannot_wake_all_stay_asleep(ray, sim):
    with rollout.launch(workers.on_sim, replicas=2, device=sim) as group:
        group.sleep()
        ray.get(group.actors[1].__ray_call__.remote(workers.set_capacity, 1000))
        with pytest.raises(torch.OutOfMemoryError):
            group.wake()
        assert [(one["state"], one["device_bytes"]) for one in group.status()["replicas"]] == [("asleep", 0)] * 2
        ray.get(group.actors[1].__ray_call__.remote(workers.set_capacity, 1 << 30))
        group.wake()
        assert len(group.generate(ASK)) == 7


def test_a_failed_launch_keeps_its_error_and_leaves_nothing(ray):
    with pytest.raises(FileNotFoundError, match="no model folder"):
        rollout.launch("./no/such/model", name="failing")
    with pytest.raises(TimeoutError, match="no room"):
        rollout.launch("./no/such/model", name="failing", gpus_per_replica=1, placement_timeout=1)
    assert "failing" not in rollout.cluster.group.group_names()


def test_a_users_own_family_and_sampler_reach_the_replicas(ray, jitter):
    class Doubling(rollout.families.models.ddpm.Ddpm):
        name = "doubling"
        pipelines = ("OwnPipeline",)

        def predict(self, *arguments):
            return 2 * super().predict(*arguments)

    def make():
        import diffusers

        return type("OwnPipeline", (diffusers.DDPMPipeline,), {})(**tiny.make("ddpm").components)

    rollout.register_family(Doubling())
    try:
        with rollout.launch(make) as group:
            batch = group.generate(ASK)
            own = group.generate(dataclasses.replace(ASK, sampler=jitter))
            rollout.register_sampler("late", rollout.sampling.samplers.sampler_named(jitter))
            with pytest.raises(ValueError, match=r"unknown sampler 'late'.*before launch"):
                group.generate(dataclasses.replace(ASK, sampler="late"))
        assert torch.equal(rollout.replay(make(), batch), batch.log_probs)
        assert torch.equal(rollout.replay(make(), own), own.log_probs)
        assert torch.equal(own.stds, own.sigmas[:, :-1] / 8)
        assert not same(batch, engines.engine("ddpm").generate(ASK))
    finally:
        del rollout.families._families["doubling"]


@pytest.mark.soak
def test_batch_invariant_samples_are_the_same_from_any_number_of_replicas(ray):
    ask = engines.request("qwen", group_size=3, steps=3, shared_noise=True, window=(1, 3))
    whole = engines.engine("qwen", batch_invariant=True).generate(ask)
    with rollout.launch(engines.factory("qwen"), replicas=2, batch_invariant=True, device="cpu") as group:
        parts = [group.generate(ask, samples=samples) for samples in (range(5), range(5, 6))]
    joined = rollout.Rollout.concat(parts)
    assert same(joined, whole)
    assert (joined.group.tolist(), joined.base) == (whole.group.tolist(), whole.base)


def test_a_group_takes_shortcuts_and_keeps_a_snapshots_pages_only_for_the_launcher(ray):
    trainer, ask = tiny.make("sd35"), engines.request("sd35", group_size=1, window=(1, 2))
    refs = weightsync.publish(trainer_for(trainer), version=0)
    with rollout.launch(engines.factory("sd35"), shortcuts=["fold", "merge"], device="cpu") as group:
        flat.allocate(8 << 20)
        group.update_lora(refs)
        assert flat._spare
        group.update_lora(dataclasses.replace(refs, owner="another process"))
        assert not flat._spare
        for pending in [group.submit.generate(ask) for _ in range(3)]:
            assert rollout.replay(trainer, pending.result()).equal(pending.result().log_probs)
        assert group.status()["replicas"][0]["folded_bytes"] > 0
        assert group.status()["shortcuts"] == ["fold", "merge"]


ELSEWHERE = """
import sys, psutil, ray, rollout
try:
    rollout.connect("pair", wait=0.3)
except LookupError as error:
    print("refused", ray.is_initialized(), psutil.Process().children(), "address=" in str(error))
print(len(rollout.connect("pair", address=sys.argv[1]).status()["replicas"]))
"""


def test_connect_starts_no_ray_and_takes_an_address(group):
    command = [sys.executable, "-c", ELSEWHERE, group.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == ["refused False [] True", "2"], done.stderr
