"""Files written at format version 1, which every later release must open. Add new ones; never rewrite these."""

from pathlib import Path

import numpy as np
import torch

import lora
import rollout
import weightsync
from rollout.cli import demo_state
from tests.support import tiny
from weightsync.checkpoints import Checkpoints
from weightsync.update import unpack

STORED = Path(__file__).parent / "stored" / "1"
DIGEST = "58a734b9f88cb1c4420932d0981dc622"


def test_an_adapter_an_update_and_a_checkpoint():
    update = weightsync.Update((STORED / "update.msgpack").read_bytes(), np.fromfile(STORED / "update.raw", np.uint8))
    for one in (update, Checkpoints(STORED / "checkpoints").newest("policy")):
        manifest, adapter = unpack(one)
        assert (manifest.version, adapter.digest, adapter.scales) == (7, DIGEST, {"unet.conv_out": 1.5})
    assert lora.Adapter.load(STORED / "adapter").digest == DIGEST


def test_a_rollout():
    batch = rollout.Rollout.load(STORED / "rollout.safetensors")
    assert (batch.prompts, batch.seeds, batch.windows) == (["a cat"] * 2, [(3, 0, 0), (3, 0, 1)], [(1, 2)] * 2)
    assert (batch.version, batch.digest, batch.media.shape) == (7, DIGEST, (2, 16, 8, 3))
    assert rollout.replay(tiny.make("sd"), batch).isfinite().all()


def test_the_demos_trainer():
    optimiser = torch.optim.Adam([weight := torch.nn.Parameter(torch.zeros(2))])
    assert demo_state.restore(STORED / "trainer.safetensors", optimiser, "model") == [0.25]
    assert (weight.tolist(), optimiser.state[weight]["step"]) == ([0.5, 0.5], 1)
