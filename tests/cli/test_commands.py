import json
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from rollout.cli import outputs, prompts
from rollout.cli.main import main
from tests.support import engines, tiny
from tests.support.adapters import adapter_for, net, with_peft
from tests.support.needs import require_module


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name):
    tiny.make(name).save_pretrained("model")
    engines.adapter(name).save("adapter")


def generate(*options):
    return main(["generate", "model", "--device=cpu", "--steps=2", "--output=out", *options])


def test_compare_writes_base_and_adapter_from_the_same_seed(tmp_path, capsys):
    saved("sd35")
    assert (
        generate(
            *engines.PROMPTS,
            "--adapter=adapter",
            "--scale=3",
            "--compare",
            "--batch-size=2",
            "--seed=4",
            "--offload=model",
        )
        == 0
    )
    assert "4/4" in capsys.readouterr().err
    engine = engines.engine("sd35", 0)
    for label, adapter in (("base", None), ("adapter", "policy")):
        ask = engines.rollout.Request(engines.PROMPTS, steps=2, seed=[4, 5], eta=0, adapter=adapter, lora_scale=3)
        assert np.array_equal(Image.open(f"out/0001-0-{label}.png"), engine.generate(ask).media[1])
    assert Image.open("out/compare.png").size == (274, 328)
    assert json.loads((tmp_path / "out/index.jsonl").read_text().splitlines()[-1])["prompt"] == engines.PROMPTS[1]


def pictures_in(folder):
    index = [json.loads(line) for line in Path(folder, "index.jsonl").read_text().splitlines()]
    return index, [Path(folder, entry["file"]).read_bytes() for entry in index]


@pytest.fixture
def in_memory(monkeypatch):
    """Makes "model" a tiny pipeline, and returns the sizes of its denoiser's batches."""

    def use(name):
        sizes = []

        def load(*_):
            pipeline = tiny.make(name)
            pipeline.unet.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
            return pipeline

        monkeypatch.setattr("rollout.backends.diffusers.executor.load_pipeline", load)
        return sizes

    return use


def test_the_index_makes_each_picture_again(in_memory):
    in_memory("sd")
    assert generate("a cat", "--samples=2", "a dog", "--batch-size=3", "--negative-prompt=blur", "--seed=7") == 0
    index, made = pictures_in("out")
    assert [(one["prompt"], one["seed"]) for one in index] == [("a cat", 7), ("a cat", 8), ("a dog", 9), ("a dog", 10)]
    assert len(set(made)) == 4
    assert generate("--prompts-file=out/index.jsonl", "--output=all") == 0
    assert generate("--seed=10", "--negative-prompt=blur", "--output=last", "a dog") == 0
    assert (pictures_in("all")[1], pictures_in("last")[1]) == (made, made[-1:])


def test_samples_with_no_prompt_share_batches_and_have_seeds_of_their_own(in_memory):
    sizes = in_memory("ddpm")
    assert generate("--samples=8", "--batch-size=3") == 0
    assert max(sizes) == 3
    assert generate("--seed=5", "--output=one") == 0
    assert pictures_in("one")[1] == pictures_in("out")[1][5:6]
    assert generate("--prompts-file=out/index.jsonl", "--output=again") == 0
    assert pictures_in("again")[1] == pictures_in("out")[1]


def test_an_input_whose_name_ends_in_image_is_a_file(monkeypatch):
    pipeline = diffusers.FluxInpaintPipeline(**tiny.make("flux").components)
    monkeypatch.setattr("rollout.backends.diffusers.executor.load_pipeline", lambda *_: pipeline)
    tiny.image(0, 16, 16).save("in.png")
    for shade in (0, 255):
        Image.new("L", (16, 16), shade).save("mask.png")
        inputs = ["--input=mask_image=mask.png", "--input=max_sequence_length=8", "--input=strength=1"]
        assert generate("a cat", "--image=in.png", *inputs, "--height=16", "--width=16", f"--output={shade}") == 0
    assert pictures_in("0")[1] != pictures_in("255")[1]


def test_generate_replaces_no_picture(in_memory, capsys):
    usual = ["generate", "./model", "--device=cpu", "--steps=2"]
    assert main(usual) == 1  # there is no model, and the folder stays free
    in_memory("ddpm")
    assert main(usual) == 0
    first = pictures_in("lorasync-output")
    assert main([*usual, "--seed=1"]) == 0
    assert main([*usual, "--seed=2", "--output=lorasync-output"]) == 1
    assert "lorasync-output has the files of another run" in capsys.readouterr().err
    assert pictures_in("lorasync-output") == first != pictures_in("lorasync-output-2")
    Path("lorasync-output/index.jsonl").unlink()
    assert main([*usual, "--seed=2", "--output=lorasync-output"]) == 1


def test_runs_that_start_together_have_a_folder_each():
    with outputs.new_run(None) as (one, _), outputs.new_run(None) as (other, _):
        assert (one.name, other.name) == ("lorasync-output", "lorasync-output-2")


def test_check_keeps_earlier_reports(monkeypatch):
    tiny.make("ddpm").save_pretrained("model")
    monkeypatch.setattr("rollout.cli.check.attempt", mock.Mock(side_effect=KeyboardInterrupt))
    Path("lorasync-check.json").write_text("the second")
    Path("lorasync-check-1.json").write_text("the first")
    assert main(["check", "model", "--device=cpu", "--dtype=float32"]) == 130
    assert [Path(f"lorasync-check-{number}.json").read_text() for number in (1, 2)] == ["the first", "the second"]
    assert "checks" in json.loads(Path("lorasync-check.json").read_text())


def test_the_demo_replaces_no_adapter_that_is_not_its_own(capsys):
    Path("adapter").mkdir()
    assert main(["demo", "--output=.", "--model=./none"]) == 1
    assert "its adapter would be lost" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "negative"),
    [
        ("p.jsonl", '{"prompt": "a cat", "negative_prompt": ""}\n"a dog"', ""),
        ("p.csv", 'prompt,negative_prompt,seed\na cat," ",\na dog,,1\n', " "),
    ],
)
def test_a_blank_negative_prompt_is_used_as_typed(in_memory, name, text, negative):
    in_memory("sd")
    Path(name).write_text(text)
    assert generate(f"--prompts-file={name}", "--negative-prompt=blur") == 0
    assert generate("a cat", f"--negative-prompt={negative}", "--output=typed") == 0
    index, made = pictures_in("out")
    assert ([one["negative_prompt"] for one in index], made[:1]) == ([negative, "blur"], pictures_in("typed")[1])


def test_video_is_written_as_mp4():
    av = require_module("av")
    saved("wan")
    assert generate("waves", "--height=32", "--width=48", "--input=num_frames=5", "--negative-prompt=blur") == 0
    with av.open("out/0000-0.mp4") as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(32, 48)] * 5


def test_a_videos_sound_is_in_its_mp4(monkeypatch):
    av = require_module("av")
    monkeypatch.setattr("rollout.backends.diffusers.executor.load_pipeline", lambda *_: tiny.make("ltx2"))
    assert generate("waves", "--height=64", "--width=64", "--input=num_frames=5", "--input=max_sequence_length=8") == 0
    with av.open("out/0000-0.mp4") as video:
        frames = list(video.decode(audio=0))
    assert {(frame.sample_rate, frame.layout.name) for frame in frames} == {(48000, "stereo")}
    assert any(frame.to_ndarray().any() for frame in frames)


def test_editing_from_a_csv_file(tmp_path, monkeypatch, small_edits):
    monkeypatch.setattr("rollout.backends.diffusers.executor.load_pipeline", lambda *_: tiny.make("qwen_edit_plus"))
    engines.adapter("qwen_edit_plus").save("adapter")
    for number in range(2):
        engines.image(number).save(f"{number}.png")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/rows.csv").write_text("instruction,source\nbrighter,0.png\nmerge them,0.png|1.png\n")
    columns = ["--prompt-column=instruction", "--image-column=source", "--image-folder=."]
    assert generate("--prompts-file=set/rows.csv", *columns, "--adapter=adapter", "--compare") == 0
    assert prompts.read(Path("out/index.jsonl"))[0][-1].images == (tmp_path / "0.png", tmp_path / "1.png")
    sheet = Image.open("out/compare.png")
    assert sheet.width == 4 * (192 + 6) + 6  # two inputs, base and adapter
    assert sheet.getpixel((6, 40)) == engines.image(0).getpixel((0, 0))


def test_options_choose_among_a_files_columns():
    for name in "abc":
        engines.image(0).save(f"{name}.png")
    (path := Path("p.csv")).write_text("Edit Text,caption,image,Second,first,seed\nmerge,a cat,c.png,b.png,a.png,x\n")
    columns = prompts.Columns("edit_text", ("first", "second"), ("seed",))
    row = prompts.Row("merge", None, (Path("a.png"), Path("b.png")))
    assert prompts.read(path, columns) == ([row], ["caption", "image"])
    with pytest.raises(ValueError, match="line 2: it has no frist, which --image-column names"):
        prompts.read(path, columns._replace(images=("frist",)))
    path.write_text("file_name,caption\n1.jpg,a cat\n")
    assert prompts.read(path, prompts.Columns(ignored=("file_name",))) == ([prompts.Row("a cat")], [])


ROWS = [prompts.Row("a café, at dusk", "blur", (), 3), prompts.Row('a "red" fox')]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("p.csv", 'prompt,negative_prompt,seed\n"a café, at dusk",blur,3\n"a ""red"" fox",,\n', "utf-8"),
        (
            "p.csv",
            'My prompts\r\n\r\nSeed; Prompt ;Negative Prompt;\r\n3.0;a café, at dusk;blur;\r\n;;;\r\n;a "red" fox\r\n',
            "utf-8-sig",
        ),
        ("p.CSV", 'prompt\tnegative_prompt\tseed\ra café, at dusk\tblur\t3\ra "red" fox', "utf-16"),
        (
            "p.jsonl",
            '{"prompt": "a café, at dusk", "negative_prompt": "blur", "seed": 3}\n\n"a \\"red\\" fox"',
            "utf-8",
        ),
        (
            "p.json",
            '[\n{"prompt": "a café, at dusk",\n"negative_prompt": "blur", "seed": 3},\n"a \\"red\\" fox"]',
            "utf-16-le",
        ),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert prompts.read(tmp_path / name) == (ROWS, [])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.tsv", "prompt\na cat, sitting; calm\n", ["a cat, sitting; calm"]),
        ("p.csv", "text\na cat\ntext\na dog\n", ["a cat", "text", "a dog"]),
        ("p.csv", "sep=;\nid;caption;size, px\n1;a cat, sitting;64\n", ["a cat, sitting"]),
        ("p.csv", "\n\tcaption\n0\ta cat\n", ["a cat"]),
        ("p.csv", 'prompt,"my\nnotes"\na cat,\nprompt,"my\nnotes"\na dog,\n', ["a cat", "a dog"]),
        ("p.csv", "prompt\na cat\nprompt\na dog\n", ["a cat", "a dog"]),
        ("p.csv", "Table 1\nprompt\na cat\n", ["a cat"]),
        ("p.csv", "Table 1\ncaption,images\na cat,\n", ["a cat"]),
        ("p.csv", "Prompts\nprompt;seed\na cat;1\n", ["a cat"]),
        ("p.csv", "Prompts;;\nprompt;seed;\na cat;1;\n", ["a cat"]),
        ("p.csv", "Prompts; batch 2,\nprompt,seed\na cat,1\n", ["a cat"]),
        ("p.csv", "Prompts, batch 2;\nprompt;seed\na cat;1\n", ["a cat"]),
        ("p.csv", 'prompt,seed,"notes; misc"\na cat,1,keep\n', ["a cat"]),
        ("p.csv", '"id\nno";prompt\n1;a cat\n', ["a cat"]),
        ("p.tsv", "prompt\nlogo, text, caption\na shell, prompt\n", ["logo, text, caption", "a shell, prompt"]),
        ("p.tsv", 'Prompt\tNote\n"OPEN" on a door\t"a" or "b"\na "red" fox\t\n', ['"OPEN" on a door', 'a "red" fox']),
        ("p.tsv", 'prompt\tseed\n"""OPEN"" on\n""a"" door"\t1\n', ['"OPEN" on\n"a" door']),
        ("p.csv", "\ufeffprompt,seed\na cat,1\n\ufeffprompt,seed\ntotal eclipse,2\n", ["a cat", "total eclipse"]),
    ],
)
def test_a_table_gives_every_row_under_its_header(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert [row.prompt for row in prompts.read(tmp_path / name)[0]] == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.csv", b"prompt,seed\nfine,1\n\na cat, sitting,2\n", "line 4: more cells than columns"),
        ("p.csv", b'prompt,seed\n"two\nlines",1\nnext,soon\n', "line 4: the seed must be a whole number"),
        ("p.csv", b'prompt\nfine\n"open\nnext\n', "line 3: unexpected end of data"),
        ("p.csv", b"prompt,image\nedit,gone.png\n", "line 2: cannot read the image"),
        ("p.csv", b"words\na cat\n", "column named prompt"),
        (
            "p.csv",
            b"words,kind\na cat,photo\na sign,text\na dog,photo\n",
            "first row that can be a header has no column",
        ),
        ("p.csv", b"a cat\ntext\na dog\n", "line 2: this may be the header or a prompt"),
        ("p.csv", b"a cat\ntext, in neon\na dog\n", "line 2: this may be the header or a prompt"),
        ("p.csv", b"a cat\na fox\nprompt\na dog\n", "line 3: this may be the header or a prompt"),
        ("p.csv", b"prompt,prompt\na cat,a dog\n", "line 2: prompt gives the prompt a second time"),
        ("p.jsonl", b'{"prompt": "a"}\n{"promt": "b"}\n', "line 2: it has no prompt"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": null, "seed": 1}\n', "line 2: it has no prompt"),
        ("p.jsonl", b'{"prompt": null, "seed": 1}\n{"prompt": "a"}\n', "line 2: the first row has no prompt"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": \n', "line 2: not one JSON object"),
        ("p.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("p.txt", b"\n \n", "has no prompts"),
        ("p.csv", b"prompt,seed\na cat,1\nTotal,1\n", "line 3: 'Total' may be a row of totals"),
        ("p.csv", b"prompt,source\nbrighter,in/1.JPG\n", "line 2: 'source' may be its input image"),
        ("p.jsonl", b'{"prompt": "brighter", "input_image": 17}', "pass --image-column 'input_image'"),
        ("p.jsonl", b'{"prompt": "brighter", "file": ["1.png"]}', "pass --image-column 'file'"),
        ("p.jsonl", b'"a cat"\n"a fox \\ud83e"\n', "line 2: '\\ud83e' in 'a fox \\ud83e' is half of an emoji"),
        ("p.json", b'[\n"a cat",\n3]', "entry 2: expected an object"),
        ("p.tsv", b'prompt\tseed\n"open\t1\na nail of 2"\t2\n', "line 2: a quoted cell seems to take in"),
        ("p.txt", b"seed\tprompt\n1\ta cat\n", "line 1: this may be a header or JSON"),
        ("p.txt", b'{"prompt": "a cat"}\n', "line 1: this may be a header or JSON"),
        ("p.txt", b"a cat\n```\n", "line 2: this is a Markdown code fence"),
        ("p.txt", b"a cat\na dog\0\n", "line 2: it has a NUL"),
        ("p.parquet", b"PAR1\x15\xc8", "it is a .parquet file; export its prompts as .csv"),
    ],
)
def test_a_bad_row_is_reported_before_the_model_loads(tmp_path, capsys, name, data, message):
    (tmp_path / name).write_bytes(data)
    assert generate(f"--prompts-file={name}") == 1  # there is no model
    assert message in capsys.readouterr().err


def test_a_typed_prompt_may_begin_with_a_dash_and_must_be_whole_characters(capsys):
    assert generate("--", "-a fox \udcf0") == 1
    assert "in '-a fox \\udcf0' is half of" in capsys.readouterr().err


def test_inspect_shows_what_binds_where(capsys):
    saved("flux")
    assert main(["inspect", "adapter", "--model=model"]) == 0
    printed = capsys.readouterr().out
    for expected in (
        "dialect  peft",
        "ranks    4 (14 of them)",
        "scales   1.5 (",
        engines.adapter("flux").digest,
        "All 14 layers bind",
    ):
        assert expected in printed
    assert "-> transformer.single_transformer_blocks.1.attn.to_v" in printed
    adapter_for(net()).save("foreign")
    assert main(["inspect", "foreign", "--model=model"]) == 1
    assert "first: the model has no such layer" in capsys.readouterr().err


def test_inspect_labels_what_is_not_plain_and_what_is_passed_over(capsys):
    saved("flux")
    shapes = {
        "x_embedder.lokr_w1": (2, 2),
        "x_embedder.lokr_w2": (8, 8),
        "proj_out.lora_A.weight": (2, 16),
        "proj_out.lora_B.weight": (16, 2),
        "proj_out.lora_magnitude_vector": (16,),
    }
    tensors = {key: torch.ones(shape) for key, shape in shapes.items()} | {"nothing.diff": torch.zeros(4)}
    save_file({f"transformer.{key}": tensor for key, tensor in tensors.items()}, "mixed.safetensors")
    assert main(["inspect", "mixed.safetensors", "--model=model"]) == 0
    printed = capsys.readouterr().out
    for expected in ("(LoKr)  -> transformer.x_embedder", "(DoRA)", "(dense change)  -> passed over", "2 of 3 layers"):
        assert expected in printed


def test_inspect_picks_an_adapter_by_name(capsys):
    trainer = with_peft(net(), ["first"])
    trainer.add_adapter("old", peft.LoraConfig(r=3, target_modules=["first"]))
    trainer.save_pretrained("two")
    assert main(["inspect", "two", "--adapter-name=old"]) == 0
    assert "ranks    3 (" in capsys.readouterr().out
