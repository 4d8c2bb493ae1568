import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.data.building import Builder
from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import as_sources
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, shown, user

LENGTHS = [
    {"prompt": "ab", "completion": "c"},
    {"prompt": "abcdefgh", "completion": "xy"},
    {"prompt": "a", "completion": "too long"},
    {"text": "abcdefghij"},
]


def documents(count, name="d"):
    return [{"text": f"{name}{number:02}"} for number in range(count)]


def texts(dataset, tokenizer=None):
    return [(tokenizer or letters()).decode(ids) for ids in dataset["input_ids"]]


@pytest.fixture
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("RAYTUNE_FT_CACHE", str(tmp_path / "cache"))
    calls, build = [], Builder.build
    monkeypatch.setattr(Builder, "build", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


def test_every_cut_and_drop_is_reported(prepared, capfd):
    tokenizer = letters(bos=True)
    result = prepared(
        "sft", [*LENGTHS, LENGTHS[0], {"prompt": "a", "completion": " "}], tokenizer, max_length=7, overlong="cut"
    )
    assert shown(result.train, tokenizer) == ["<s>ab«c</s>»", "<s>fgh«xy</s>»", "«<s>abcdef»", "<s>ab«c</s>»"]
    report = json.loads(json.dumps(result.report.to_json()))
    assert report["dropped"] == {"completion longer than max_length": 1, "empty completion": 1}
    assert report["truncated"] == {"prompt lost its start": 1, "text lost its end": 1}
    assert (report["rows"], report["examples"], report["duplicates"]) == (4, 4, 1)
    assert (report["tokens"], report["loss_tokens"]) == (5 + 7 + 7 + 5, 2 + 3 + 6 + 2)
    assert report["lengths"] == {"min": 5, "median": 5, "p95": 7, "max": 7}
    assert (report["samples"][0]["text"], report["samples"][0]["trained"]) == ("<s>abc</s>", "c</s>")
    assert capfd.readouterr() == ("", "")


def test_overlong_drop_cuts_nothing(prepared):
    report = prepared("sft", LENGTHS, max_length=7, overlong="drop").report
    assert (report.rows, report.dropped, report.truncated) == (1, {"longer than max_length": 3}, {})


def test_a_long_conversation_loses_whole_turns(prepared):
    row = {"messages": [user("Q"), assistant("A"), user("Q"), assistant("A")]}
    result = prepared("sft", [row], letters(BRIEF), max_length=12, overlong="cut")
    assert shown(result.train, letters()) == ["<u>Q</s>\n<a>«A</s>»"]
    assert result.report.truncated == {"conversation lost turns": 1}


@pytest.mark.parametrize(("limits", "prompt"), [({"max_length": 7}, "def"), ({"max_prompt_length": 2}, "ef")])
def test_a_pair_shares_one_cut_prompt(prepared, limits, prompt):
    rows = [{"prompt": "abcdef", "chosen": "x", "rejected": "yyy"}, {"prompt": "a", "chosen": "x", "rejected": "x"}]
    result = prepared("preference", rows, overlong="cut", **limits)
    assert [sample.text for sample in result.report.samples] == [prompt + "x</s>", prompt + "yyy</s>"]
    assert result.report.truncated == {"prompt lost its start": 1}
    assert result.report.dropped == {"chosen and rejected are the same": 1}


def test_prompts_are_cut_and_counted(prepared):
    result = prepared("prompts", [{"prompt": "abcdef"}, {"prompt": "ab"}], max_prompt_length=3, overlong="cut")
    assert [letters().decode(ids) for ids in result.train["prompt_ids"]] == ["def", "ab"]
    assert result.report.truncated == {"prompt lost its start": 1}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "it is empty"),
        (LENGTHS[2:3], "1 dropped: completion longer than max_length; max_length is 5"),
        ([{"messages": [user("Q")]}], "1 dropped: no trained tokens"),
    ],
)
def test_having_no_rows_says_why(prepared, rows, message):
    with pytest.raises(InputError, match=f"rows.jsonl: no rows to train on .*{message}"):
        prepared("sft", rows, max_length=5, overlong="cut")


def test_each_source_has_its_own_repeat_and_none_is_lost_without_one(write):
    sources = [
        {"path": write("a.jsonl", documents(4, "a")), "repeat": 2.5},
        {"path": write("b.jsonl", documents(9, "b")), "repeat": 0.5, "limit": 4},
        write("c.jsonl", documents(3, "c")),
    ]
    result = prepare("sft", as_sources(sources), letters(), Rendering())
    copies = Counter(texts(result.train))
    by_source = {name: sorted(count for text, count in copies.items() if text[0] == name) for name in "abc"}
    assert by_source == {"a": [2, 2, 3, 3], "b": [1, 1], "c": [1, 1, 1]}
    report = result.report
    assert (report.rows, report.dropped, report.examples) == (9, {"left out by a repeat below 1": 2}, 15)
    assert [sample.text[0] for sample in report.samples] == ["a", "b", "c"]


def test_a_held_out_fraction_shares_no_row_with_training(prepared):
    def split(seed):
        return prepared("sft", documents(20) * 2, validation=0.25, source={"repeat": 3}, seed=seed)

    result = split(1)
    assert (len(result.train), len(result.validation)) == (90, 10)
    assert not set(texts(result.train)) & set(texts(result.validation))
    assert (result.report.rows, result.report.held_out, result.report.duplicates) == (40, 10, 20)
    assert texts(split(2).validation) == texts(result.validation)
    assert len(prepared("sft", documents(2), validation=0.01).validation) == 1
    assert len(prepared("sft", documents(2), validation=0.99).train) == 1


def test_rows_that_are_also_in_validation_are_found_across_formats(prepared, write):
    validation = as_sources(write("held.csv", "id,Text\n1,d01\n2,other\n3,\n"))
    report = prepared("sft", documents(3), validation=validation).report
    assert (report.also_in_validation, report.rows) == (1, 2)
    assert (report.validation["rows"], report.validation["dropped"]) == (2, {"empty text": 1})


def test_rows_in_memory():
    rows = [{"prompt": [user("Q1"), assistant("A1"), user("Q2")], "completion": [assistant("A2")]}]
    result = prepare("sft", rows, letters(BRIEF), Rendering(), validation=[{"text": "held"}])
    assert shown(result.train, letters()) == ["<u>Q1</s>\n<a>A1</s>\n<u>Q2</s>\n<a>«A2</s>»"]
    assert texts(result.validation) == ["held</s>"]


@pytest.mark.parametrize("bos", ["<s>", ""])
def test_cpt_packs_shuffled_documents_with_or_without_a_bos(prepared, bos):
    result = prepared("cpt", documents(11), letters(bos=bool(bos)), max_length=7)
    found = "".join(texts(result.train)).split("</s>")[:-1]
    assert found != sorted(found) == [bos + row["text"] for row in documents(11)]
    assert [len(ids) for ids in result.train["input_ids"]] == ([7] * 7 + [6] if bos else [7] * 6 + [2])
    assert result.train.cache_files, "the sequences should be mapped from disk"


def test_cpt_stops_at_its_budget_and_counts_what_it_left(prepared):
    report = prepared("cpt", documents(10), max_length=5, max_tokens=10).report
    assert (report.tokens, report.examples, report.rows) == (10, 2, 3)
    assert (report.dropped, report.truncated) == ({"beyond max_tokens": 7}, {"document cut at max_tokens": 1})


def test_a_corpus_shorter_than_one_sequence_still_trains_and_says_so(prepared):
    result = prepared("cpt", documents(1), max_length=64, max_tokens=1000)
    assert texts(result.train) == ["d00</s>"]
    assert result.report.warnings == ["the data has 4 tokens, fewer than max_tokens (1,000)"]


def test_the_cache_follows_content_seed_tokenizer_and_template(prepared, builds):
    first = texts(prepared("cpt", documents(9)).train)
    assert texts(prepared("cpt", documents(9)).train) == first and len(builds) == 1
    assert "e00" in texts(prepared("cpt", documents(9, "e")).train)[0]  # same name, same size
    assert texts(prepared("cpt", documents(9), seed=1).train) != first
    assert prepared("cpt", documents(9), letters(merges=(("d", "0"),))).report.tokens == 27
    changed = letters(BRIEF.replace("\n", "!"))
    assert (
        len({prepared("sft", LENGTHS, tokenizer).report.samples[0].text for tokenizer in (letters(BRIEF), changed)})
        == 2
    )


def test_a_tokenizer_that_was_used_meanwhile_still_hits_the_cache(prepared, builds):
    prepared("sft", LENGTHS)
    letters()("some text", truncation=True, max_length=2)
    prepared("sft", LENGTHS)
    assert len(builds) == 1


def test_a_cache_that_was_cut_short_is_made_again(prepared, builds):
    file = Path(prepared("sft", LENGTHS).train.cache_files[0]["filename"])
    start = file.read_bytes()[:300]
    file.unlink()
    file.write_bytes(start)
    assert len(prepared("sft", LENGTHS).train) == 4 and len(builds) == 2


def test_workers_that_prepare_at_once_build_once(write, builds):
    sources, together = as_sources(write("a.jsonl", documents(99))), threading.Barrier(3)

    def work(_):
        tokenizer = letters.__wrapped__()
        together.wait()
        return texts(prepare("sft", sources, tokenizer, Rendering()).train)

    with ThreadPoolExecutor(3) as pool:
        one, two, three = pool.map(work, range(3))
    assert one == two == three and len(one) == 99 and len(builds) == 1


def test_trls_collators_take_the_columns_as_they_are(prepared):
    from trl.trainer.dpo_trainer import DataCollatorForPreference
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    pairs = prepared("preference", [{"prompt": "ab", "chosen": "c", "rejected": "de"}]).train
    assert DataCollatorForPreference(0)(list(pairs))["completion_mask"].tolist() == [[0, 0, 1, 1, 0], [0, 0, 1, 1, 1]]
    labels = DataCollatorForLanguageModeling(0)(list(prepared("sft", LENGTHS[:2]).train))["labels"]
    assert (labels != -100).sum(1).tolist() == [2, 3]
