"""Work grows in step with an adapter's layers. It is counted in calls, which do not depend on the machine."""

import cProfile
import random
import re

import pytest
import torch
from peft.utils.other import get_pattern_key

import lora
from lora.formats import patterns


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
        lambda path: path.replace("to_q", "to_[qk]"),
        lambda path: path.replace("blocks", r"\w+"),
        lambda path: f"(other_{path}|{path})",
    ],
    ids=["name", "escaped", "wildcard", "set", "word", "choice"],
)
@pytest.mark.slow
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
        adapter = lora.Adapter.from_state_dict(factors(mixed(layers)), {"lora_alpha": 6}, component="unet")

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
    for _ in range(400):
        keys = ["".join(generator.choices(PIECES, k=generator.randint(1, 4))) for _ in range(8)]
        index = patterns.Patterns("the test", keys)
        for _ in range(40):
            path = "".join(generator.choices(["a", "b", "ab", "1", "12", "A", "_", ".", ".", "\n"], k=5))
            path = path[generator.randrange(4) :]
            found = index.first(path)
            assert (path if found is None else found) == get_pattern_key(keys, path), (keys, path)
            matched += found is not None
    assert 2000 < matched < 14000


def test_a_name_that_does_not_match_itself_as_a_regex_still_counts():
    config = {"lora_alpha": 2, "alpha_pattern": {"a+b": 6}}
    assert get_pattern_key(config["alpha_pattern"], "a+b") == "a+b"
    assert lora.Adapter.from_state_dict(factors({"a+b": 2, "c": 2}), config).scales == {"a+b": 3, "c": 1}


def test_regexes_that_cannot_be_indexed_have_a_limit():
    def scales(count):
        config = {"alpha_pattern": {rf"\d{{{number + 1}}}": 1 for number in range(count)} | {r"\w+": 6}}
        return lora.Adapter.from_state_dict(factors({"to_q": 2}), config).scales

    assert scales(1000) == {"to_q": 3}
    with pytest.raises(lora.AdapterError, match=r"alpha_pattern .* to_q than the limit of 1,000"):
        scales(1001)
