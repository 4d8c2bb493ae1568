"""Many rows on several cores, and single rows that are far too long."""

import multiprocessing
import os

import pytest

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.processes import map_in_processes, usable_cores
from raytune_ft.data import intake, long_texts
from raytune_ft.data.chat import Renderer
from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import as_sources
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, user


def chat(number):
    if number % 10 == 9:
        return {"messages": [user("long " * 20), assistant("a")] if number % 20 == 9 else [{"role": "cook"}]}
    return {"messages": [user(f"q{number} </s>"), assistant(f"a{number % 7}")] * (1 + number % 2)}


@pytest.fixture
def on_cores(monkeypatch, tmp_path):
    def on_cores(cores, *arguments, **more):
        monkeypatch.setenv("RAYTUNE_FT_CACHE", str(tmp_path / f"cache{cores}"))
        monkeypatch.setattr(intake, "usable_cores", lambda: cores)
        return prepare(*arguments, **more)

    monkeypatch.setattr(intake, "_CHUNK_ROWS", 4)
    return on_cores


def test_several_cores_give_the_same_files_and_tell_the_progress(write, on_cores):
    sources = as_sources({"path": write("a.jsonl", list(map(chat, range(100)))), "skip_bad_rows": True})
    arguments, told = ("sft", sources, letters(BRIEF), Rendering(max_length=60), 0.2), []
    one = on_cores(1, *arguments)
    three = on_cores(3, *arguments, on_rows=lambda *now: told.append((*now, len(multiprocessing.active_children()))))
    assert one.report.dropped == {"longer than max_length": 5, "bad row": 5}
    for file in one.folder.iterdir():
        assert file.read_bytes() == (three.folder / file.name).read_bytes()
    assert (told[0], told[-1]) == (("tokenising", 4, 100, 0), ("tokenising", 96, 100, 3))
    assert not multiprocessing.active_children()


def test_a_row_that_another_process_refuses_is_named(write, on_cores):
    rows = [chat(0)] * 50 + [{"messages": [user("\ud83d"), assistant("a")]}]
    with pytest.raises(InputError, match="line 51: the text holds half of a character"):
        on_cores(2, "sft", as_sources(write("a.jsonl", rows)), letters(BRIEF), Rendering())
    assert not multiprocessing.active_children()


def test_a_killed_process_is_an_error_and_a_workers_share_is_kept(monkeypatch):
    with pytest.raises(RunError, match="a process was killed"):
        list(map_in_processes(os._exit, [1], 2))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert usable_cores() == 1


@pytest.mark.parametrize("overlong", ["drop", "cut"])
@pytest.mark.parametrize("long", ["prompt", "completion", "text"])
def test_only_the_ends_of_a_huge_row_are_tokenised(prepared, monkeypatch, tmp_path, overlong, long):
    text = "".join(f"{number} " for number in range(10_000))
    rows = [
        {"prompt": "p", "completion": "c"},
        {"text": text} if long == "text" else {"prompt": "p", "completion": "c"},
    ]
    rows[1][long] = text
    whole = prepared("sft", rows, letters(BRIEF), max_length=50, overlong=overlong)

    sizes, encode = [], Renderer.encode
    monkeypatch.setattr(Renderer, "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts))
    monkeypatch.setattr(long_texts, "_SLICE", 500)
    monkeypatch.setenv("RAYTUNE_FT_CACHE", str(tmp_path))
    ends = prepared("sft", rows, letters(BRIEF), max_length=50, overlong=overlong)
    assert sum(sizes) < len(text) / 5
    assert (ends.report, ends.train.to_list()) == (whole.report, whole.train.to_list())


def test_the_length_of_a_huge_row_is_said_to_be_an_estimate(prepared):
    with pytest.raises(InputError, match=r"line 1, has about (299,9|300,0)\d\d\. "):
        prepared("sft", [{"prompt": "ab " * 100_000, "completion": "c"}], max_length=50)
