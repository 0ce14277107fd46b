import json
import shutil

import pytest

import rollout
from tests.support import cluster, engines, tiny

FIRST, SECOND = "a" * 40, "b" * 40


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.cluster
def test_a_new_replica_loads_the_launchs_commit_and_is_refused_if_that_was_edited(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    first, second = (repository / "snapshots" / commit for commit in (FIRST, SECOND))
    tiny.make("sd").save_pretrained(first)
    shutil.copytree(first, second)
    edit(second / "unet" / "config.json", act_fn="relu")
    edit(second / "tokenizer" / "tokenizer_config.json", model_max_length=8)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(FIRST)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    ask = engines.request("sd", steps=2)

    with cluster.private_ray(), rollout.launch("someone/tiny", max_batch_size=1) as group:
        before = group.generate(ask)
        (repository / "refs" / "main").write_text(SECOND)
        group.add_replicas(1)
        assert cluster.of_each(group, "revision") == [FIRST, FIRST]
        assert engines.same(group.generate(ask), before)

        shutil.copytree(second, first, dirs_exist_ok=True)
        with pytest.raises(RuntimeError, match="will not serve") as refusal:
            group.add_replicas(1)
        assert "unet" in str(refusal.value)
        assert "tokenizer" in str(refusal.value)
        assert len(group.actors) == 2
