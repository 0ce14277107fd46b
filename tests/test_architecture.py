"""docs/architecture.md names the files that the code really has and enters."""

import re
import sys
import threading

import pytest

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.pages import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
PATH = re.compile(r"`(\w+/[\w/.-]*)`")


def test_every_path_exists():
    paths = PATH.findall(PAGE)
    assert len(paths) > 100
    assert not [path for path in paths if not (ROOT / path).exists()]


def files_entered(work):
    entered = set()

    def note(frame, *_):
        entered.add(frame.f_code.co_filename)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return entered


@pytest.mark.parametrize("heading", ["Following a push", "Following a request"])
def test_a_walk_names_only_files_that_its_call_enters(heading):
    trainer = tiny.make("sd35")
    trainer_for(trainer, seed=0, r=4)
    with engines.engine("sd35") as engine:

        def push():
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=1))

        entered = files_entered(push)
        if heading == "Following a request":
            entered = files_entered(lambda: engine.generate(engines.request("sd35", steps=2, group_size=1)))
    section = PAGE.partition(f"## {heading}")[2].partition("\n## ")[0]
    named = PATH.findall("".join(re.findall(r"^\| \d+ \|.*", section, re.MULTILINE)))
    assert len(named) > 10
    assert not [path for path in named if str(ROOT / path) not in entered]


def test_the_modules_that_users_families_import_stay_where_they_are():
    """The guide tells users to start from a copy of the DDPM family, whose released imports these are."""
    from rollout.families.denoisers import Denoisers
    from rollout.families.family import Family, Settings  # noqa: F401
    from rollout.families.sizes import image_size, pair  # noqa: F401
    from rollout.request import Request
    from rollout.sampling.schedule import Schedule
    from rollout.sampling.spec import Conditioning  # noqa: F401

    assert (Denoisers, Family, Request, Schedule) == (
        rollout.Denoisers,
        rollout.Family,
        rollout.Request,
        rollout.Schedule,
    )
