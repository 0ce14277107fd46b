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


def fused(model, engine):
    model.merge_and_unload()


def merged_and_moved(model, engine):
    device = model.device
    model.merge_adapter()
    model.cpu().unmerge_adapter()
    model.to(device)


WRITES = {
    "in place": lambda model, engine: model.proj_out.weight[3, 1].add_(1),
    "through data": lambda model, engine: model.proj_out.weight.data.mul_(1.5),
    "one value": lambda model, engine: (model.proj_out.weight.data[3, 1].add_(1), engine.sleep(), engine.wake()),
    "thawed and stepped": lambda model, engine: model.proj_out.weight.requires_grad_(True).data.add_(1),
    "merged": lambda model, engine: model.merge_adapter(),
    "merged and unloaded": fused,
    "merged and moved": merged_and_moved,
}


@pytest.mark.parametrize("write", WRITES)
def test_the_trainers_writes_reach_no_sample_label_or_checkpoint(device, folder, tmp_path, write):
    model = trainer_on(device)
    with serving(folder, model, checkpoint_dir=tmp_path) as engine:
        before, adapter = engine.generate(ASK), lora.Adapter.from_peft(model)
        WRITES[write](model, engine)
        written = state_of(model)
        after = engine.generate(ASK)
        engine.update_lora(weightsync.pack(adapter, version=0, name="other"))
        engine.sleep()
        engine.wake()
        assert engines.same(engine.generate(ASK), before)
    assert engines.same(after, before)
    assert after.base == before.base
    assert state_of(model) == written


def test_a_pipeline_cannot_be_loaded_again_so_its_engine_refuses_until_the_write_is_undone():
    model = trainer_on("cpu")
    with serving(tiny.make("sd35"), model) as engine:
        before = engine.generate(ASK)
        model.proj_out.weight.mul_(2)
        with pytest.raises(lora.AdapterError, match=r"transformer\.proj_out\.weight, which the engine shares"):
            engine.generate(ASK)
        model.proj_out.weight.div_(2)
        after = engine.generate(ASK)
    assert engines.same(after, before)
    assert after.base == before.base


def test_a_write_that_is_undone_within_a_request_fails_that_request():
    model, pipeline = trainer_on("cpu"), tiny.make("sd35")
    factors = [0.5, 2]

    @pipeline.transformer.register_forward_pre_hook
    def write(*_):
        if factors:
            model.proj_out.weight.mul_(factors.pop())

    with serving(pipeline, model) as engine:
        with pytest.raises(lora.AdapterError, match="while a request was running"):
            engine.generate(ASK)
        assert_replays(model, engine.generate(ASK))


def reassigned(model, engine):
    model.load_state_dict(model.state_dict(), assign=True)


def swapped(model, engine):
    weight = model.proj_out.weight
    kept, weight.data = weight.data, weight.data + 1
    engine.generate(ASK)
    weight.data = kept


@pytest.mark.parametrize("change", [reassigned, swapped])
def test_a_push_spares_memory_that_the_trainer_holds_in_another_way(device, folder, change):
    model = trainer_on(device)
    with serving(folder, model) as engine:
        change(model, engine)
        engine.generate(ASK)
        before = state_of(model)
        engine.update_weights(weightsync.pack_weights({"proj_out.weight": model.proj_out.weight + 1}, version=0))
    assert state_of(model) == before


@pytest.mark.parametrize("level", [1, 2])
def test_a_trainer_that_leaves_the_device_frees_it_and_is_shared_again_once_it_is_back(sim, folder, level):
    model = trainer_on(sim)
    with serving(folder, model) as engine:
        before, awake = engine.generate(ASK), devices.allocated()
        model.cpu()
        engine.sleep(level, release_lora=True)
        assert engine.status()["shared_bytes"] == engine.status()["device_bytes"] == 0
        model.to(sim)
        engine.wake()
        assert engine.status()["shared_bytes"] == frozen_bytes(model)
        assert devices.allocated() - awake < frozen_bytes(model) / 10
        assert engines.same(engine.generate(ASK), before)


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
