import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import rollout
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.engines import request


def trainer(name):
    trainer_for(pipeline := tiny.make(name))
    return pipeline


def test_slices_concatenate_back_into_the_engines_batches():
    batch = engines.engine("qwen", 2, max_batch_size=3).generate(request("qwen"))
    joined = rollout.Rollout.concat([batch[:1], batch[1:]])
    assert engines.same(joined, batch)
    assert (joined.group.tolist(), joined.version, joined.digest) == ([0, 0, 1, 1], 2, engines.adapter("qwen").digest)
    assert [len(part) for part in rollout.Rollout.concat([joined, batch]).batches()] == [3, 1, 3, 1]
    assert batch[-1].seeds == batch[torch.tensor([False, False, False, True])].seeds == [(0, 1, 1)]


def test_different_windows_and_schedules_concatenate_and_replay():
    engine = engines.engine("flux", 0)
    parts = [
        engine.generate(request("flux", **ask))
        for ask in ({"window": (0, 2)}, {"window": (2, 3), "steps": 5, "sampler": "cps"})
    ]
    joined = rollout.Rollout.concat(parts)
    assert joined.group.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert joined.stochastic.tolist() == [[True, True]] * 4 + [[True, False]] * 4
    assert torch.equal(rollout.replay(trainer("flux"), joined), joined.log_probs)


def test_versions_and_sizes_do_not_mix():
    engine = engines.engine("ddpm", 0)
    batch = engine.generate(request("ddpm"))
    for other, message in (({"adapter": None}, "one version"), ({"height": 16}, "different sizes")):
        with pytest.raises(ValueError, match=message):
            rollout.Rollout.concat([batch, engine.generate(request("ddpm", **other))])


@pytest.mark.parametrize("name", ["ddpm", "sdxl", "qwen_edit_plus", "wan22"])
def test_a_saved_rollout_replays_exactly(name, tmp_path):
    batch = engines.engine(name, 5, max_batch_size=3).generate(request(name, window=(1, 3), seed=2**70))
    batch.save(tmp_path / "batch.safetensors")
    loaded = rollout.Rollout.load(tmp_path / "batch.safetensors")
    assert engines.same(loaded, batch)
    for field in ("version", "digest", "prompts", "seeds", "samplers", "schedules", "windows", "exact"):
        assert getattr(loaded, field) == getattr(batch, field)
    assert torch.equal(rollout.replay(trainer(name), loaded), batch.log_probs)


def test_damaged_and_newer_files_are_named(tmp_path):
    engines.engine("ddpm").generate(request("ddpm")).save(path := tmp_path / "batch.safetensors")
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["lorasync.rollout"])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a whole rollout"):
        rollout.Rollout.load(path)
    save_file({"media": torch.ones(1)}, path, {"lorasync.rollout": json.dumps(header | {"format": 3})})
    with pytest.raises(ValueError, match="format version 3"):
        rollout.Rollout.load(path)
