"""An engine holds a trainer's frozen weights once, and never moves them or writes to them."""

import gc
import os
import weakref

import pytest

import lora
import rollout
import sleepwake
import weightsync
from tests.support import devices, engines, tiny
from tests.support.adapters import with_peft
from tests.support.engines import request
from tests.support.trainers import denoisers

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch")
ASK = request("sd35", steps=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.make("sd35").save_pretrained(path := tmp_path_factory.mktemp("sd35"))
    return path


def trainer_on(device):
    return with_peft(denoisers("sd35").transformer).to(device).train()


def serving(folder, model, **options):
    engine = rollout.Engine(folder, **{"like": model, "device": model.device} | options)
    engine.update_lora(weightsync.pack(lora.Adapter.from_peft(model), version=0))
    return engine


def frozen_bytes(model):
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if "lora_" not in name)


def state_of(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    facts = [(name, one.device, one.data_ptr(), one.requires_grad, one._version, one.tolist()) for name, one in tensors]
    return facts, [(module.training, len(module._forward_hooks), set(vars(module))) for module in model.modules()]


def assert_replays(model, batch):
    assert rollout.replay(model, batch).cpu().equal(batch.log_probs)


@pytest.mark.parametrize("options", [{}, {"asleep": True}, {"offload": "model"}, {"offload": "layerwise"}])
def test_samples_and_labels_are_an_unshared_engines_and_the_trainer_is_untouched(device, folder, options):
    model = trainer_on(device)
    with serving(folder, model, like=None) as alone:
        expected = alone.generate(ASK)
    before = state_of(model)
    with serving(folder, model, **options) as engine:
        for level in (1, 2, 1):
            engine.wake()
            batch = engine.generate(ASK)
            engine.sleep(level)
            assert engines.same(batch, expected)
            assert (batch.base, batch.version, batch.digest) == (expected.base, expected.version, expected.digest)
            assert engine.status()["shared_bytes"] == frozen_bytes(model)
            assert state_of(model) == before
    assert state_of(model) == before
    assert_replays(model, batch)


def test_the_denoiser_is_never_uploaded_and_sleep_frees_the_rest(sim, folder):
    model = trainer_on(sim)
    held, uploads = {}, {}
    lora.Adapter.from_peft(model)  # which keeps a few values on the device
    for like in (None, model):
        start, copies = devices.allocated(), devices.sim().counters()
        with serving(folder, model, like=like) as engine:
            held[like] = devices.allocated() - start
            engine.sleep(release_lora=True)
            assert devices.allocated() == start
            assert engine.status()["device_bytes"] == 0
            engine.wake()
            engine.sleep(release_lora=True)
        uploads[like] = (devices.sim().counters() - copies).to_device_bytes
        del engine
    assert held[None] - held[model] >= frozen_bytes(model)
    assert uploads[None] - uploads[model] >= 2 * frozen_bytes(model)


def test_only_what_is_frozen_and_equal_is_shared(folder):
    model = trainer_on("cpu")
    trained, other = model.proj_out.weight.requires_grad_(True), model.context_embedder.weight
    other.data[-1, -1] += 1
    with serving(folder, model) as engine, serving(folder, model, like=None) as alone:
        assert engine.status()["shared_bytes"] == frozen_bytes(model) - trained.nbytes - other.nbytes
        trained.data += 1
        assert engines.same(engine.generate(ASK), alone.generate(ASK))


def test_a_trainer_on_another_device_shares_nothing(sim, folder):
    with serving(folder, trainer_on("cpu"), device=sim) as engine:
        assert engine.status()["shared_bytes"] == 0


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("offload", ["none", "model"])
def test_pushed_weights_go_to_memory_of_the_engines_own(device, folder, level, offload):
    model = trainer_on(device)
    new = model.proj_out.weight + 0.1
    before, batches = state_of(model), []
    for like in (model, None):
        with serving(folder, model, like=like, offload=offload) as engine:
            if level:
                engine.sleep(level)
            engine.update_weights(weightsync.pack_weights({"proj_out.weight": new}, version=0))
            engine.wake()
            batches.append(engine.generate(ASK))
            assert engine.status()["shared_bytes"] == (frozen_bytes(model) - new.nbytes if like else 0)
    assert state_of(model) == before
    assert engines.same(*batches)
    assert batches[0].base == batches[1].base


def test_a_refused_push_leaves_all_shared(device, folder, tmp_path, monkeypatch):
    def full_disk(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(tmp_path)):
            raise OSError("no space left")

    model = trainer_on(device)
    with serving(folder, model, checkpoint_dir=tmp_path) as engine:
        before, held = engine.generate(ASK), devices.allocated()
        update = weightsync.pack_weights({"proj_out.weight": model.proj_out.weight + 1}, version=0)
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", full_disk)
            with pytest.raises(weightsync.UpdateError, match="no space left"):
                engine.update_weights(update)
        update.buckets[0][0][0] ^= 1
        with pytest.raises(weightsync.UpdateError):
            engine.update_weights(update)
        assert engine.status()["shared_bytes"] == frozen_bytes(model)
        assert devices.allocated() == held
        assert engines.same(engine.generate(ASK), before)


def test_a_weight_that_is_thawed_reaches_the_engine_only_by_a_push(device, folder):
    model = trainer_on(device)
    with serving(folder, model) as engine:
        weight = model.proj_out.weight.requires_grad_(True)
        before = engine.generate(ASK)
        weight.data += 0.1
        after = engine.generate(ASK)
        assert engines.same(after, before)
        assert after.base == before.base
        engine.update_weights(weightsync.pack_weights(model, version=0))
        assert_replays(model, engine.generate(ASK))


WRITES = {
    "in place": lambda weight, engine: weight[3, 1].add_(1),
    "through data": lambda weight, engine: weight.data.mul_(1.5),
    "one value through data": lambda weight, engine: (weight.data[3, 1].add_(1), engine.sleep(), engine.wake()),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_shared_weight_changes_the_label(device, folder, write):
    model = trainer_on(device)
    with serving(folder, model) as engine:
        before = engine.generate(ASK)
        WRITES[write](model.proj_out.weight, engine)
        after = engine.generate(ASK)
    edited = tiny.make("sd35")
    edited.transformer.proj_out.weight.copy_(model.proj_out.weight)
    with serving(edited, model, like=None) as fresh:
        assert after.base == fresh.generate(ASK).base != before.base
    assert_replays(model, after)


def test_a_merged_adapter_is_not_applied_twice(folder):
    model = trainer_on("cpu")
    with serving(folder, model) as engine:
        model.merge_adapter()
        with pytest.raises(lora.AdapterError, match="unmerge it"):
            engine.generate(ASK)
        model.unmerge_adapter()
        assert_replays(model, engine.generate(ASK))


def test_weights_that_the_trainer_moves_become_the_engines_to_free(sim, folder):
    start = devices.allocated()
    model = trainer_on(sim)
    frozen = sleepwake.Sleeper(model, keep_trainable=True)
    with serving(folder, model) as engine:
        before = engine.generate(ASK)
        frozen.sleep()
        assert engines.same(engine.generate(ASK), before)
        engine.sleep(release_lora=True)
        assert devices.allocated() - start < frozen_bytes(model) / 4  # only the trainer's LoRA
        frozen.wake()
        assert_replays(model, before)
        engine.wake()
        assert engines.same(engine.generate(ASK), before)


def test_the_engine_does_not_keep_its_trainer_alive(device, folder):
    model = trainer_on(device)
    with serving(folder, model) as engine:
        before, reference = engine.generate(ASK), weakref.ref(model.get_base_model())
        del model
        gc.collect()
        assert reference() is None
        engine.sleep(2)
        engine.wake()
        assert engine.status()["shared_bytes"] == 0
        assert engines.same(engine.generate(ASK), before)
