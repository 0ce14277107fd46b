"""Loading a checkpoint: whole, and in which dtype."""

import importlib
import json
import os
import re
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import rollout
from rollout.backends import executor
from rollout.backends.diffusers.loading import load_pipeline
from rollout.cli.main import main
from tests.support import engines, tiny

pytestmark = pytest.mark.filterwarnings('error:.*dtype="auto"')

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
STORED = {"transformer": BF16, "text_encoder": FP16, "vae": FP32}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """In shards, with a dtype for each component. Both libraries keep some of its modules in float32."""
    folder = tmp_path_factory.mktemp("wan")
    load_pipeline(tiny.make("wan"), STORED).save_pretrained(folder, max_shard_size="8KB")
    config = folder / "text_encoder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))  # not what its weights are
    assert all(len(list(folder.glob(f"{name}/*.safetensors"))) > 1 for name in STORED)
    return folder


def saved(folder, dtype, **options):
    load_pipeline(tiny.make("ddpm"), dtype).save_pretrained(folder, **options)
    return folder


def in_files(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def test_auto_loads_each_tensor_as_it_is_stored(wan):
    pipeline = load_pipeline(wan, "auto")
    for name, dtype in STORED.items():
        stored, loaded = in_files(wan / name), getattr(pipeline, name).state_dict()
        assert {one.dtype for one in stored.values()} == {dtype, FP32}
        assert {key: loaded[key].dtype for key in stored} == {key: one.dtype for key, one in stored.items()}
        assert all(torch.equal(loaded[key], one) for key, one in stored.items())


@pytest.mark.parametrize(
    ("dtype", "loaded"),
    [
        ({"default": "auto", "vae": "bf16"}, [BF16, FP16, BF16]),
        ({"default": "auto", "transformer": FP32}, [FP32, FP16, FP32]),
        ({"default": "float32", "transformer": "auto"}, [BF16, FP32, FP32]),
    ],
)
def test_auto_goes_in_the_dict(wan, dtype, loaded):
    pipeline = load_pipeline(wan, dtype)
    assert [getattr(pipeline, name).dtype for name in STORED] == loaded


def test_auto_for_a_component_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"dtype names \['vae'\]"):
        load_pipeline(saved(tmp_path, FP32), {"vae": "auto"})


def test_auto_reads_pickled_weights_and_flat_folders_and_passes_over_variants(tmp_path):
    assert load_pipeline(saved(tmp_path / "bin", FP16, safe_serialization=False), "auto").unet.dtype == FP16
    flat = saved(saved(tmp_path / "flat", BF16), FP16, variant="fp16")
    for file in list(flat.glob("*/*")):
        file.rename(flat / file.name)
    for name in ("unet", "scheduler"):
        (flat / name).rmdir()
    assert load_pipeline(flat, "auto").unet.dtype == BF16


def test_auto_takes_a_hub_id(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    saved(repository / "snapshots" / commit, BF16)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    pipeline = load_pipeline("someone/tiny", "auto")
    assert (pipeline.unet.dtype, pipeline.name_or_path) == (BF16, "someone/tiny")


def test_auto_leaves_a_pipeline_as_it_is():
    pipeline = tiny.make("ddpm")
    pipeline.unet.conv_in.to(BF16)
    before = [one.dtype for one in pipeline.unet.parameters()]
    for model, dtype in ((pipeline, "auto"), (lambda: pipeline, {"default": "float16", "unet": "auto"})):
        assert [one.dtype for one in load_pipeline(model, dtype).unet.parameters()] == before


def test_no_dtype_widens_as_diffusers_does_and_warns_once_with_both_sizes(tmp_path):
    folder = saved(tmp_path, BF16)
    values = sum(one.numel() for one in in_files(folder / "unet").values())
    with pytest.warns(UserWarning, match='dtype="auto"') as caught, rollout.Engine(folder, device="cpu") as engine:
        batch = engine.generate(engines.request("ddpm"))
    (warning,) = caught
    sizes = (
        f"unet takes {values * 4 / 1024:.1f} KiB of float32, but is stored as {values * 2 / 1024:.1f} KiB of bfloat16"
    )
    assert (str(warning.message).partition(". ")[0], warning.filename) == (sizes, __file__)
    with rollout.Engine(folder, device="cpu", dtype="float32") as engine:
        assert engines.same(engine.generate(engines.request("ddpm")), batch)


def test_the_warning_names_only_what_was_widened_unasked(wan, tmp_path):
    for dtype, names in ((None, ["transformer"]), ({"vae": "auto"}, ["text_encoder", "transformer"])):
        with pytest.warns(UserWarning, match='dtype="auto"') as caught:
            load_pipeline(wan, dtype)
        assert sorted(name for one in caught for name in re.findall(r"(\w+) takes", str(one.message))) == names
    assert load_pipeline(saved(tmp_path, FP32), None).unet.dtype == FP32


def test_a_start_that_fails_after_widening_says_so(tmp_path):
    def start():
        with executor.collect_warnings():
            load_pipeline(saved(tmp_path, BF16), None)
            raise torch.OutOfMemoryError("no room on the device")

    with pytest.raises(torch.OutOfMemoryError) as caught:
        start()
    assert 'dtype="auto"' in caught.value.__notes__[0]


def test_vllm_omni_refuses_auto_by_name():
    with pytest.raises(ValueError, match='vllm-omni back end has no dtype="auto"'):
        rollout.Engine("model", backend="vllm-omni", dtype="auto")


def test_the_command_line_takes_auto(tmp_path):
    folder, pictures = saved(tmp_path / "model", BF16), []
    for dtype in ("auto", "bfloat16", "float32"):
        options = ["--steps=2", "--device=cpu", f"--dtype={dtype}", f"--output={tmp_path / dtype}"]
        assert main(["generate", str(folder), *options]) == 0
        pictures.append((tmp_path / dtype / "0000-0.png").read_bytes())
    assert pictures[0] == pictures[1] != pictures[2]


def test_encoders_load_whole_where_the_trainers_launcher_has_transformers_load_them_in_parts(monkeypatch):
    """Under accelerate's FSDP some releases of transformers leave zeros on each rank but the first."""
    deepspeed = importlib.import_module("transformers.integrations.deepspeed")
    zero3 = mock.Mock(is_zero3=lambda: True)
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", weakref.ref(zero3))
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    seen = []

    def settings():
        return os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"], deepspeed.is_deepspeed_zero3_enabled()

    load_pipeline(lambda: seen.append(settings()) or tiny.make("sd"), None)
    assert (seen, settings()) == ([("false", False)], ("true", True))


def test_an_unknown_option_is_named_before_anything_is_loaded():
    with pytest.raises(TypeError, match="an engine has no option 'text_encoder_3'"):
        rollout.Engine("./no/such/folder", text_encoder_3=None)
