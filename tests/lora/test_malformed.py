"""Whatever is wrong with an adapter's files, the error is a short `AdapterError` that says what."""

import base64
import copy
import json
import os
import random
import struct

import msgpack
import pytest
import torch
from safetensors.torch import save

import lora
from lora.adapter import from_bytes, to_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

FILE, CONFIG = "adapter_model.safetensors", "adapter_config.json"
DOWN, UP = "a.lora_A.weight", "a.lora_B.weight"
TENSORS = {DOWN: torch.ones(2, 4), UP: torch.ones(4, 2)}
LONG = "x" * 10**6


def refused(cause, function, *arguments):
    with pytest.raises(lora.AdapterError, match=cause) as refusal:
        function(*arguments)
    assert len(str(refusal.value)) < 2000


def split(data):
    (size,) = struct.unpack("<Q", data[:8])
    return dict(sorted(json.loads(data[8 : 8 + size]).items())), data[8 + size :]


def join(header, body):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def layout_header(rows):
    return {"lorasync.layout": base64.b64encode(msgpack.packb(rows)).decode()}


def row(parts=(), targets=(), dtype="float32"):
    """The stored layout of `TENSORS`."""
    return ["", "a", 1.0, [["down", dtype, [2, 4]], ["up", dtype, [4, 2]], *parts], False, list(targets)]


CONFIGS = {
    "not valid JSON": ["", "{", '{"r": ' + "9" * 5000 + "}", "\0\0\0\1\2"],
    "nested too deeply": ["[" * 10**5, '{"r":' * 10**5],
    "must be a mapping": ["null", "[]", "3", {"rank_pattern": [1]}, {"alpha_pattern": LONG}],
    "peft_type must be a name": [{"peft_type": ["LORA"]}],
    "use_rslora must be true or false": [{"use_rslora": "false"}],
    "target_parameters must": [{"target_parameters": one} for one in (3, "w", True, [None], [["w"]])],
    "not valid Unicode": [{"r": 2, "target_parameters": ["\ud800"]}],
    "past the limit of 100": [{"r": 2, "target_parameters": list(map(str, range(101)))}],
    "numbers that are ranks": [
        {"r": one, "target_parameters": ["w"]} for one in (float("nan"), float("inf"), -1, 10**400, "2", [2], True)
    ],
    "rank limit": [{"r": 1e30, "target_parameters": ["w"]}],
    "gives it rank": [{"r": 0}, {"r": 2.5}, {"r": 0.5, "rank_pattern": {"w": 1}, "target_parameters": ["w"]}],
    "numbers that fit a float": [{"lora_alpha": 10**400}, {"alpha_pattern": {"a": LONG}}],
    "non-finite scale": [{"lora_alpha": float("inf")}, {"alpha_pattern": {"a": float("nan")}}, {"lora_alpha": 1e300}],
    "bad regex": [
        {"rank_pattern": {key: 2}} for key in ("*", "a{" + "9" * 30 + "}", "(" * 2000 + ")" * 2000, "(?au:a)")
    ],
    "key of 2,000,000 characters": [{"rank_pattern": {LONG * 2: 2}}],
    "200,001 keys": [{"rank_pattern": dict.fromkeys(range(200_001), 2)}],
    "modules_to_save": [{"modules_to_save": [LONG]}],
}


@pytest.mark.parametrize("cause", CONFIGS)
def test_configs_beside_the_file_and_in_its_header(tmp_path, cause):
    for config in CONFIGS[cause]:
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / FILE).write_bytes(save(TENSORS))
        (tmp_path / CONFIG).write_text(text)
        refused(cause, lora.Adapter.load, tmp_path)
        (tmp_path / CONFIG).unlink()
        (tmp_path / FILE).write_bytes(save(TENSORS, {"lora_adapter_metadata": text}))
        refused(cause, lora.Adapter.load, tmp_path)


def raw(dtype, shape, nbytes, name=DOWN):
    return join({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, nbytes]}}, bytes(nbytes))


FILES = {
    "truncated, corrupt": [
        struct.pack("<Q", 2**63) + b"{}",
        struct.pack("<Q", 10**5) + b"[" * 10**5,
        join({"__metadata__": {"r": 4}}, b""),
        raw(LONG, [1], 4),
        raw("F32", [2**40, 2**40], 4),
    ],
    "torch cannot hold": [raw("F32", [0, 2**63], 0)],
    "float4|F4": [raw("F4", [2, 4], 4), raw("F4", [2], 1, "a.alpha")],
    "holds no matrix": [save(TENSORS | {DOWN: torch.ones(shape)}) for shape in ((), (0, 4), (2, 0))],
    "do not share a rank": [save(TENSORS | {DOWN: torch.ones(2)})],
    "dimensions": [raw("F32", [1] * 65, 4, "a.diff")],
    "floating point": [save(TENSORS | {UP: TENSORS[UP].to(dtype)}) for dtype in (torch.int64, torch.bool)],
    "must be one number": [save(TENSORS | {"a.alpha": torch.ones(size)}) for size in (0, 2)],
    "non-finite scale": [save(TENSORS | {"a.alpha": torch.tensor(float("nan"))})],
    "two sets of tensors for a": [save(TENSORS | {"lora_unet_a.diff": torch.ones(4, 4)})],
    "not LoRA factors": [save(TENSORS | {LONG: torch.ones(1)})],
    "format version": [save(TENSORS, {"lorasync.format": LONG})],
    "corrupt header": [save(TENSORS, one) for one in ({"lorasync.layout": "é"}, layout_header(3), layout_header([[]]))],
    "has the parts": [
        save(TENSORS, layout_header([row([[role, "float32", [1]]])])) for role in ("other", "diff_m", "up")
    ],
    "unknown dtype": [save(TENSORS, layout_header([row(dtype="int32")]))],
    "has rank 0": [save(TENSORS, layout_header([row(targets=[["w", 0, 1.0]])]))],
    "not as its header describes": [save(TENSORS | {UP: TENSORS[UP].int()}, layout_header([row()]))],
    "does not describe:\n  b": [save(TENSORS | {"b": torch.ones(1)}, layout_header([row()]))],
}


@pytest.mark.parametrize("cause", FILES)
def test_files(tmp_path, cause):
    for data in FILES[cause]:
        (tmp_path / FILE).write_bytes(data)
        refused(cause, lora.Adapter.load, tmp_path)


@pytest.mark.parametrize("name", [FILE, CONFIG])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: path.symlink_to(path), "symbolic links"),
    ],
    ids=["folder", "pipe", "broken link", "loop"],
)
def test_something_else_in_a_files_place(tmp_path, name, make, cause):
    lora.Adapter.from_state_dict(TENSORS).save(tmp_path)
    (tmp_path / name).unlink()
    make(tmp_path / name)
    refused(f"{name}.*{cause}", lora.Adapter.load, tmp_path)


def test_an_oversized_config(tmp_path):
    lora.Adapter.from_state_dict(TENSORS).save(tmp_path)
    os.truncate(tmp_path / CONFIG, 1 << 36)
    refused("size limit of 64 MiB", lora.Adapter.load, tmp_path)


def test_sources_that_cannot_exist(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("name too long", lora.Adapter.load, tmp_path / LONG)
    refused("no file or folder", lora.Adapter.load, "~nobody-of-this-name/adapter")
    refused("neither a path nor a hub repository", lora.Adapter.load, "some--one/adapter")


def test_what_only_a_state_dict_can_hold():
    for cause, change in (
        ("must be strings", {3: torch.ones(1)}),
        ("must be dense", {UP: TENSORS[UP].to_sparse()}),
        ("must be one number", {"a.alpha": LONG}),
        ("must be one number", {"a.alpha": None}),
        ("no real number", {"a.alpha": torch.tensor(1j)}),
        ("no real number", {"a.alpha": torch.ones((), device="meta")}),
    ):
        refused(cause, lora.Adapter.from_state_dict, TENSORS | change)


def test_a_component_from_a_header_cannot_lead_out_of_the_folder(tmp_path):
    tensors = TENSORS | {f"text_encoder.{name}": tensor.clone() for name, tensor in TENSORS.items()}
    (tmp_path / FILE).write_bytes(save(tensors, {"lorasync.component": "../outside"}))
    refused("cannot be a folder's name", lora.Adapter.load(tmp_path).save, tmp_path / "copy")
    assert os.listdir(tmp_path) == [FILE]


ODD = [
    *(None, True, False, 0, 1, -1, 2, 0.5, 2**31, 2**63, 1e300, float("nan"), float("inf")),
    *("", "a", "(", ".", "é", "x" * 3000, "F16", "I32", "F8_E4M3", "C64", "float16", "diff", "bias", "unet"),
    *([], [0], [2, 4], [8], [[]], ["w"], [None], {}, {"a": 1}, {"a": {}}),
]
KEYS = ["", "a.alpha", "a.diff", "a.lora_B.bias", "b.lora_A.x.weight", "lora_unet_a.lora_up.weight", "unet.r", "("]


def mutated(value, generator):
    """One thing changed, anywhere inside."""
    if not value or not isinstance(value, dict | list) or generator.random() < 0.1:
        return generator.choice(ODD)
    value = copy.copy(value)
    place = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (chance := generator.random()) < 0.1:
        del value[place]
    elif chance < 0.25 and isinstance(value, dict):
        value[generator.choice(KEYS)] = value.pop(place)
    else:
        value[place] = mutated(value[place], generator)
    return value


def damaged(data, generator):
    at = generator.randrange(len(data))
    return data[:at] + generator.randbytes(generator.randrange(3)) + generator.choice([b"", data[at + 1 :]])


def test_fuzzed_files_load_whole_or_are_refused(tmp_path):
    generator = random.Random(0)
    header, body = split(save(TENSORS | {"a.alpha": torch.tensor(4.0)}))
    plain = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": True, "use_dora": False, "bias": "none"}
    plain |= {"rank_pattern": {"b": 2}, "alpha_pattern": {"a": 4}, "init_lora_weights": True}
    outcomes = {"loaded": 0, "refused": 0}
    for _ in range(3000):
        config = plain | generator.choice([{}, {"target_parameters": ["a.w", "v"]}])
        data, text = join(header, body), json.dumps(config).encode()
        match generator.randrange(6):
            case 0:
                data = damaged(data, generator)
            case 1:
                text = damaged(text, generator)
            case 2:
                data = join(mutated(header, generator), body)
            case 3:
                rows = mutated([row(targets=[["w", 1, 2.0]])], generator)
                data = save(TENSORS, layout_header(rows))
            case _:
                text = json.dumps(mutated(mutated(config, generator), generator)).encode()
        for name, content in ((FILE, data), (CONFIG, text)):
            (tmp_path / name).unlink(missing_ok=True)
            (tmp_path / name).write_bytes(content)
        try:
            adapter = lora.Adapter.load(tmp_path)
        except lora.AdapterError as error:
            message = str(error)
        else:
            assert from_bytes(*to_bytes(adapter), adapter.digest).ranks == adapter.ranks
            outcomes["loaded"] += 1
            continue
        assert 0 < len(message) < 2000
        outcomes["refused"] += 1
    assert min(outcomes.values()) > 200
