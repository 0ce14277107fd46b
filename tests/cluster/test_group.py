import asyncio
import dataclasses
import functools
import json
import subprocess
import sys

import peft
import pytest
import torch

import lora
import rollout
import weightsync
from rollout.cli.main import main
from tests.support import engines, tiny, workers
from tests.support.adapters import adapter_for, net, trainer_for
from tests.support.cluster import ended, eventually, healthy, kill, stored_bytes, waiting
from tests.support.engines import adapter, request, same

pytestmark = pytest.mark.filterwarnings("ignore:.*same digest")
ASK = request("ddpm", group_size=7)


def refs(version, seed=0, **options):
    return weightsync.publish(adapter("ddpm", seed), version=version, **options)


def expected(seed=0, ask=ASK):
    engine = engines.engine("ddpm", max_batch_size=2)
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


def test_replicas_give_what_one_engine_gives_and_it_replays_exactly(group):
    trainer = tiny.make("ddpm")
    group.sleep()
    receipt = group.update_lora(weightsync.publish(trainer_for(trainer, seed=1), version=2))
    group.wake()
    batch = group.generate(ASK)
    assert same(batch, expected(1))
    assert (batch.version, batch.digest, len(group.actors)) == (2, receipt.digest, 2)
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)


def test_a_group_branches_and_decodes_as_one_engine_does(group):
    parent = group.generate(request("ddpm", group_size=3, seed=[5], window=(1, 3), tail_steps=1, decode=False))
    ask = parent.branch(1, seed=2, group_size=2)
    children = group.generate(ask)
    assert same(children, expected(ask=ask))
    assert torch.equal(group.decode(children, children.final_latents), children.media)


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


def test_lost_and_never_resolving_refs(ray, group):
    publisher = ray.remote(num_cpus=0)(workers.Publisher).remote()
    orphaned, pid = ray.get(publisher.publish.remote(adapter("ddpm", 1, r=256), 2))  # too large to be inlined
    kill(pid)
    # Until Ray notices the death the bytes are still there, and pushing them would rightly succeed.
    eventually(lambda: stored_bytes(ray) < adapter("ddpm", 1, r=256).nbytes)
    never = ray.remote(resources={"nowhere": 1})(lambda: None).remote()
    for lost in (orphaned, dataclasses.replace(refs(2), buffer=never)):
        with pytest.raises(weightsync.UpdateError, match="is lost"):
            group.update_lora(lost, timeout=1)
    ray.cancel(never)
    assert same(group.generate(ASK), expected())


def test_a_killed_replicas_share_is_redone(group, controls):
    (controls / "hold").touch()
    pending = group.submit.generate(ASK)
    kill(waiting(controls, 2)[0])
    (controls / "hold").unlink()
    assert same(pending.result(), expected())
    assert versions(group) == [1, 1]


def test_after_the_publisher_and_every_replica_die_the_group_is_as_it_was(ray, group):
    publisher = ray.remote(num_cpus=0)(workers.Publisher).remote()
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
    assert same(group.generate(ASK), before)
    group.remove_lora("old")


def test_old_versions_leave_the_object_store(ray, group):
    large = [adapter("ddpm", seed, r=256) for seed in range(2)]
    before = stored_bytes(ray)
    for version in range(2, 40):
        group.update_lora(weightsync.publish(large[version % 2], version=version))
    eventually(lambda: large[0].nbytes <= stored_bytes(ray) <= before + 1.1 * large[0].nbytes, 20)


def test_the_status_command(group, capsys):
    group.sleep()
    assert main(["status"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split()[:7] == ["GROUP", "REPLICA", "NODE", "STATE", "ADAPTER", "VERSION", "DIGEST"]
    assert [row.split()[3:9] for row in rows] == [
        ["asleep", "(level", "1)", "policy", "1", adapter("ddpm").digest[:12]]
    ] * 2
    assert main(["status", "pair", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["replicas"][1]["host_bytes"] > 0


def test_a_replica_added_later_catches_up_and_one_refusal_changes_none(ray, tmp_path):
    make = functools.partial(workers.controlled, tmp_path)
    with rollout.launch(make, checkpoint_dir=tmp_path / "store") as group:
        group.update_lora(weightsync.pack(trainer_for(tiny.make("ddpm"), ["to_v"]), version=1))
        group.sleep()
        group.add_replicas(1)
        (tmp_path / f"full-stage-{healthy(group)['replicas'][1]['pid']}").touch()
        with pytest.raises(RuntimeError, match="No space"):
            group.update_lora(refs(2))
        assert versions(group) == [1, 1]
        replicas = group.status()["replicas"]
        assert [one["state"] for one in replicas] == ["asleep"] * 2
        assert [path.name for path in tmp_path.glob("store/*/*.json")] == ["v00000001.json"]
    eventually(lambda: all(ended(one["pid"]) for one in replicas), 10)
    assert rollout.cluster.group.group_names() in ([], ["pair"])
    with pytest.raises(RuntimeError, match="closed"):
        group.wake()
    with rollout.launch(make, checkpoint_dir=tmp_path / "store") as resumed:
        assert resumed.generate(ASK).digest == replicas[0]["adapters"]["policy"]["digest"]
        with pytest.raises(weightsync.UpdateError, match="stale"):
            resumed.update_lora(refs(0))
        resumed.update_lora(refs(0), rewind=True)
    assert [path.name for path in tmp_path.glob("store/*/*.json")] == ["v00000000.json"]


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
    class Doubling(rollout.families.ddpm.Ddpm):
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


def test_batch_invariant_samples_are_the_same_from_any_number_of_replicas(ray):
    ask = engines.request("qwen", group_size=3, steps=3, shared_noise=True, window=(1, 3))
    whole = engines.engine("qwen", batch_invariant=True).generate(ask)
    with rollout.launch(engines.factory("qwen"), replicas=2, batch_invariant=True, device="cpu") as group:
        parts = [group.generate(ask, samples=samples) for samples in (range(5), range(5, 6))]
    joined = rollout.Rollout.concat(parts)
    assert same(joined, whole)
    assert (joined.group.tolist(), joined.base) == (whole.group.tolist(), whole.base)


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
