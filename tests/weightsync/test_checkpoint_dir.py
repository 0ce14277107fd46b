"""A checkpoint directory resumes only its own base, and has one writer."""

import pytest
import torch

import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.engines import adapter
from weightsync import UpdateError

pytestmark = pytest.mark.filterwarnings("ignore:.*same digest")


def update(version):
    return weightsync.pack(adapter("ddpm"), version=version)


def resumed(folder, pipeline=None, **options):
    with rollout.Engine(pipeline or tiny.make("ddpm"), device="cpu", checkpoint_dir=folder, **options) as engine:
        return engine.status()["adapters"]["policy"]["version"]


def changed(change):
    pipeline = tiny.make("ddpm")
    change(pipeline.unet)
    return pipeline


def fine_tuned(unet):
    weight = unet.conv_out.weight
    weight.data += 0.1 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_same_weights_resume_in_any_dtype_and_others_only_if_allowed(stored, dtype, tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path, dtype=stored).close()
    assert resumed(tmp_path, dtype=dtype) == 4
    with pytest.raises(UpdateError, match=r"(?s)other base weights.*allow_other_base=True.*unet\.conv_out\.weight"):
        resumed(tmp_path, changed(fine_tuned), dtype=dtype)
    assert resumed(tmp_path, changed(fine_tuned), dtype=dtype, allow_other_base=True) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda unet: unet.bfloat16().float(),
        lambda unet: unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    ],
    ids=["upcast from a narrower file", "stored in float8"],
)
def test_the_same_weights_rounded_in_other_ways_resume(change, tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path).close()
    assert resumed(tmp_path, changed(change)) == 4


def test_in_one_dtype_one_changed_value_is_another_base(tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path).close()
    with pytest.raises(UpdateError, match="other base weights"):
        resumed(tmp_path, changed(lambda unet: unet.conv_in.weight.data[3, 1, 1].mul_(1.0001)))


def test_what_is_pushed_after_taking_another_base_records_the_new_one(tmp_path):
    engines.engine("ddpm", 4, checkpoint_dir=tmp_path).close()
    with rollout.Engine(changed(fine_tuned), device="cpu", checkpoint_dir=tmp_path, allow_other_base=True) as engine:
        engine.update_lora(update(5))
    assert resumed(tmp_path, changed(fine_tuned)) == 5


def test_a_job_that_is_submitted_twice_deletes_no_acknowledged_version(tmp_path):
    first, second = (engines.engine("ddpm", checkpoint_dir=tmp_path) for _ in range(2))
    first.update_lora(update(10))
    with pytest.raises(UpdateError, match=r"in use by another engine \(process \d+ on "):
        second.update_lora(update(0))
    first.close()
    with pytest.raises(UpdateError, match="another engine has written"):
        second.update_lora(update(0))
    assert (second.status()["adapters"], resumed(tmp_path)) == ({}, 10)


def test_a_reader_cannot_remove_the_writers_checkpoints_and_takes_over_once_it_closes(tmp_path):
    writer = engines.engine("ddpm", 1, checkpoint_dir=tmp_path)
    reader = engines.engine("ddpm", checkpoint_dir=tmp_path)
    with pytest.raises(UpdateError, match="in use"):
        reader.remove_lora("policy")
    writer.close()
    reader.update_lora(update(2))
    assert resumed(tmp_path) == 2
