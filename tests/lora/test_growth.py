"""Work grows in step with an adapter's layers. It is counted in calls, which do not depend on the machine."""

import cProfile
import random
import re

import pytest
import torch
from peft.utils.other import get_pattern_key

import lora
from lora.formats.config import Patterns


def calls(function):
    re.purge()
    with cProfile.Profile() as profile:
        function()
    return sum(entry.callcount for entry in profile.getstats())


def assert_linear(prepare):
    """`prepare(layers)` returns the work to be counted."""
    prepare(8)()  # imports and caches
    small, large = calls(prepare(100)), calls(prepare(800))
    assert large < 9 * small


def name(number):
    return f"blocks.{number // 20}.experts.{number % 20}.to_q"


def factors(ranks):
    tensors = {}
    for path, rank in ranks.items():
        tensors |= {f"{path}.lora_A.weight": torch.ones(rank, 4), f"{path}.lora_B.weight": torch.ones(4, rank)}
    return tensors


def mixed(layers):
    return {name(number): 2 + number % 3 for number in range(layers)}


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda path: f"^{re.escape(path)}",
        lambda path: f".*{re.escape(path)}$",
    ],
    ids=["name", "escaped", "wildcard"],
)
def test_a_pattern_for_each_layer(spell):
    def prepare(layers):
        ranks = mixed(layers)
        tensors = factors(ranks)
        config = {
            "r": 1,
            "rank_pattern": {f"{spell(path)}$": rank for path, rank in ranks.items()},  # not from re's cache
            "alpha_pattern": {spell(path): rank * number for number, (path, rank) in enumerate(ranks.items())},
        }

        def read():
            scales = lora.Adapter.from_state_dict(tensors, config).scales
            assert scales == {path: number for number, path in enumerate(ranks)}

        return read

    assert_linear(prepare)


def test_a_target_parameter_for_each_layer():
    def prepare(layers):
        ranks = mixed(layers)
        config = {"r": 1, "target_parameters": [f"{path}.weight" for path in ranks]}

        def read():
            assert lora.Adapter.from_state_dict(factors(ranks), config).ranks == dict.fromkeys(ranks, 1)

        return read

    assert_linear(prepare)


@pytest.mark.parametrize("method", ["save", "save_diffusers"])
def test_saving_and_loading_mixed_ranks(tmp_path, method):
    def prepare(layers):
        adapter = lora.Adapter.from_state_dict(factors(mixed(layers)), {"lora_alpha": 6}, component="transformer")

        def there_and_back():
            getattr(adapter, method)(tmp_path)
            assert lora.Adapter.load(tmp_path).digest == adapter.digest

        return there_and_back

    assert_linear(prepare)


def test_refusing_a_foreign_adapter():
    def prepare(layers):
        manager = lora.Manager(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers))))
        adapter = lora.Adapter.from_state_dict(factors(mixed(layers)))

        def refuse():
            with pytest.raises(lora.AdapterError, match=f"{layers} of the adapter's {layers} layers"):
                manager.plan(adapter)

        return refuse

    assert_linear(prepare)


PIECES = [
    *("a", "b", "ab", "1", "12", "A", "_", ".", ".", r"\.", r"\.", ".*", ".+", ".?", r"\d+", r"\w", "[ab]", "[^a]"),
    *("[.]", "a?", "b*", "1{2}", "a{0}", r"\x61", "(a|b1)", "(a.b|12|)", "(?:a.1)", "(ab)?", "(?i:a)", "(?i:A.b)"),
    *("(?!a)", "(?=ab)", "(?<=b)", "(?>a)", "|", "^", "$", r"\b", r"(a)(?:\3)", "(?x: a b )"),
]


def test_the_first_match_is_pefts():
    generator, matched = random.Random(0), 0
    for number in range(400):
        pieces = PIECES if number % 2 else ["a", "b", "ab", "1", "_", ".", r"\.", "^", ".*", "$"]
        keys = ["".join(generator.choices(pieces, k=generator.randint(1, 4))) for _ in range(8)]
        index = Patterns("the test", keys)
        for _ in range(40):
            path = "".join(generator.choices(["a", "b", "ab", "1", "12", "A", "_", ".", "."], k=5))
            path = path[generator.randrange(4) :]
            found = index.first(path)
            assert (path if found is None else found) == get_pattern_key(keys, path), (keys, path)
            matched += found is not None
    assert 2000 < matched < 14000


def test_a_name_that_does_not_match_itself_as_a_regex_still_counts():
    config = {"lora_alpha": 2, "alpha_pattern": {"a+b": 6}}
    assert get_pattern_key(config["alpha_pattern"], "a+b") == "a+b"
    assert lora.Adapter.from_state_dict(factors({"a+b": 2, "c": 2}), config).scales == {"a+b": 3, "c": 1}


def scales(*keys, layers=("to_q",)):
    config = {"alpha_pattern": dict.fromkeys(keys, 6)}
    return lora.Adapter.from_state_dict(factors(dict.fromkeys(layers, 2)), config).scales


def test_regexes_that_are_not_names_have_a_limit():
    keys = [f"[a]{number}" for number in range(999)]
    assert scales(*keys, r"\w+") == {"to_q": 3}
    with pytest.raises(lora.AdapterError, match=r"alpha_pattern has more regexes than the limit of 1,000"):
        scales(*keys, "[b]", r"\w+")


def test_a_regex_that_stalls_peft_is_matched_all_the_same():
    path = "single_transformer_blocks.10.attn.to_q"
    assert scales(r"(\w+\.?)+_blocks", layers=[path, "a.b_blocks"]) == {path: 1, "a.b_blocks": 3}


@pytest.mark.parametrize(("length", "layers"), [(60, 1), (18, 3000)], ids=["on one layer", "on all together"])
def test_a_regex_that_takes_too_long_is_refused(monkeypatch, length, layers):
    monkeypatch.setattr("lora.formats.config._SECONDS", 0.1)
    with pytest.raises(lora.AdapterError, match=r"alpha_pattern has a regex that takes too long to match, '\(a"):
        scales("(a|aa)+", layers=[f"{'a' * length}_{number}" for number in range(layers)])


@pytest.mark.parametrize("key", ["a{999999999}", "((a{999}){999}){999}", "(" * 40 + "a" + ")+" * 40])
def test_a_regex_is_refused_before_its_repeats_are_written_out(key):
    with pytest.raises(lora.AdapterError, match="with their repeats written out"):
        scales(key)
