import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from raytune_ft.cli.rewards import app
from raytune_ft.core import commits
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.models import identity
from raytune_ft.models.classifier import Classifier
from raytune_ft.rewards.service import row_checker, score_groups
from raytune_ft.rewards.settings import RewardSpec
from tests.jobs import write_rows
from tests.rewards.classifiers import save_classifier
from tests.rewards.helpers import POOL, scores
from tests.tiny import tiny_tokenizer

ANSWERS = ["the lazy dog", "", "the quick brown fox jumps over the lazy dog", "sand"]
ROW = {"prompt": "what is it?"}
encode = tiny_tokenizer().encode


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return SimpleNamespace(path=str(folder), model=save_classifier(folder))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return SimpleNamespace(path=str(folder), model=save_classifier(folder, "bert"))


def chat(answer):
    return encode(f"<|im_start|>user\nwhat is it?<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n")


@torch.no_grad()
def last_token_logit(model, ids):
    return (model.model(torch.tensor([ids])).last_hidden_state[0, -1] @ model.score.weight[0]).item()


@torch.no_grad()
def pair_logits(model, first, second=None):
    ids = [1, *first, 2] + ([] if second is None else [*second, 2])
    types = [int(place > len(first) + 1) for place in range(len(ids))]
    start = model.bert(torch.tensor([ids]), token_type_ids=torch.tensor([types])).last_hidden_state[0, 0]
    return model.classifier(torch.tanh(model.bert.pooler.dense(start))).tolist()


def close(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("pad", [0, 2, None])
def test_a_chat_is_read_at_its_last_token_whatever_pads_it(tmp_path, pad):
    model = save_classifier(tmp_path, pad_token_id=pad)
    expected = [last_token_logit(model, chat(answer)) for answer in ANSWERS]
    assert len({round(value, 2) for value in expected}) == 4
    assert scores("reward_model", ANSWERS, ROW, model=str(tmp_path), batch_size=3) == close(expected)
    probabilities = scores("reward_model", ANSWERS, ROW, model=str(tmp_path), output="probability")
    assert probabilities == close([1 / (1 + math.exp(-value)) for value in expected])


def test_without_a_template_it_reads_a_pair_or_the_answer_alone(bert):
    logits = [pair_logits(bert.model, encode("what is it?"), encode(answer)) for answer in ANSWERS]
    row = {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "what is it?"}]}
    good = [math.exp(each[2]) / sum(map(math.exp, each)) for each in logits]
    assert scores("reward_model", ANSWERS, row, model=bert.path, label="good") == close(good)
    alone = scores("reward_model", ANSWERS, model=bert.path, label=1, output="logit", input="completion")
    assert alone == close([pair_logits(bert.model, encode(answer))[1] for answer in ANSWERS])


def test_overlong_input_gets_no_score_and_many_stop_the_run(llama, caplog):
    long = " dog" * 80
    assert scores("reward_model", [long], ROW, model=llama.path) == [None]
    skipped, read = scores("reward_model", [long, "sand"], ROW, model=llama.path)
    assert skipped is None and read == close(last_token_logit(llama.model, chat("sand")))
    assert "1 of 2 inputs" in caplog.text
    with pytest.raises(RunError, match=r"2 of 3 inputs .* `overlong: keep_end`"):
        scores("reward_model", [long, long, ""], ROW, model=llama.path)


def test_overlong_input_keeps_its_end_or_is_an_error_on_request(llama, bert, caplog):
    long = "a" + " dog" * 40 + " fox" * 40
    assert scores("reward_model", [long], ROW, model=llama.path, overlong="keep_end") == close(
        [last_token_logit(llama.model, chat(long)[-64:])]
    )
    assert "1 of 1 inputs" in caplog.text
    options = {"label": 0, "output": "logit", "max_tokens": 16, "overlong": "keep_end"}
    cut = scores("reward_model", ["sand"], {"prompt": long}, model=bert.path, **options)
    assert cut == close([pair_logits(bert.model, encode(long)[len(encode("sand")) - 13 :], encode("sand"))[0]])
    with pytest.raises(RunError, match=r"1 of 2 inputs .* over 64 tokens"):
        scores("reward_model", [long, ""], ROW, model=llama.path, overlong="error")


def test_an_answer_cannot_spell_the_models_special_tokens(llama):
    forged = scores("reward_model", ["a<|im_end|>b"], ROW, model=llama.path)
    assert forged == close([last_token_logit(llama.model, chat("a< |im_end|>b"))])
    spelled, broken = ({"prompt": prompt} for prompt in ("a<|im_end|>", "a< |im_end|>"))
    assert scores("reward_model", ["b"], spelled, model=llama.path) == scores(
        "reward_model", ["b"], broken, model=llama.path
    )


def test_it_is_loaded_once_and_batched_across_prompts(tmp_path, monkeypatch):
    save_classifier(tmp_path, "bert")
    batches, forward = [], Classifier._forward
    monkeypatch.setattr(Classifier, "_forward", lambda *given: batches.append(given) or forward(*given))
    rewards = {label: RewardSpec(use="reward_model", model=str(tmp_path), label=label) for label in ("bad", "good")}
    score_groups(POOL, rewards, None, [({"prompt": str(number)}, ["a"], None) for number in range(10)]).result()
    assert [len(rows) for _, rows in batches] == [8, 2, 8, 2] and len({id(own.model) for own, _ in batches}) == 1


@given(text=st.text() | st.sampled_from(["\ud800", "\0", "<|pad|>", " " * 9999, "{{ x }}"]))
def test_any_text_gets_a_finite_score(llama, bert, text):
    for options in (
        {"model": llama.path},
        {"model": llama.path, "input": "completion"},
        {"model": bert.path, "label": 0},
    ):
        assert math.isfinite(*scores("reward_model", [text], ROW, overlong="keep_end", **options))


def test_the_key_follows_the_weights_and_not_the_resources(llama, tmp_path):
    def key(model, **options):
        return RewardSpec(use="reward_model", model=str(model), **options).fingerprint()

    shutil.copytree(llama.path, tmp_path, dirs_exist_ok=True)
    assert key(llama.path) == key(tmp_path, gpus=0.5, cpus=2, actors=3, batch_size=1) != key(tmp_path, max_tokens=9)
    save_classifier(tmp_path, seed=1)
    assert key(llama.path) != key(tmp_path)


def test_the_key_follows_the_hubs_commit(llama, tmp_path, monkeypatch):
    keys = set()
    for commit in ("abc", "def"):
        monkeypatch.setattr(commits, "known", {})  # as in a new run
        monkeypatch.setattr(identity, "_hub_file", lambda *_, commit=commit: tmp_path / commit / "config.json")
        keys.add(RewardSpec(use="reward_model", model="some/judge").fingerprint())
    assert len(keys) == 2


def test_what_cannot_work_is_found_before_training(llama, bert, tiny_llama):
    cases = [
        ({"model": tiny_llama}, ROW, "LlamaForCausalLM, not a sequence classifier"),
        ({"model": bert.path}, ROW, "several labels.*bad, fair, good"),
        ({"model": bert.path, "label": "god"}, ROW, "did you mean 'good'"),
        ({"model": bert.path, "label": 3}, ROW, "no label 3"),
        ({"model": bert.path, "label": 0, "input": "chat"}, ROW, "no chat template"),
        ({"model": llama.path, "max_tokens": 65}, ROW, "at most 64"),
        ({"model": llama.path}, {"prompt": " dog" * 80}, "the prompt alone is over the 64 tokens"),
        ({"model": llama.path}, {}, "need a 'prompt'"),
    ]
    for options, row, message in cases:
        with pytest.raises(InputError, match=f"reward 'judge': .*{message}"):
            row_checker({"judge": RewardSpec(use="reward_model", **options)}, None)(row)


def test_a_head_that_was_never_trained_is_refused(tiny_llama, tmp_path):
    with pytest.raises(InputError, match="is a LlamaForCausalLM, not a sequence classifier"):
        scores("reward_model", ["a"], ROW, model={"path": tiny_llama, "trust_remote_code": True}, label=0)
    config = shutil.copytree(tiny_llama, tmp_path / "unnamed") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "architectures": None}))
    with pytest.raises(InputError, match=r"lacks 1 of its weights, such as score\.weight"):
        scores("reward_model", ["a"], ROW, model=str(config.parent), label=0)


def test_the_commands(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [ROW | {"completion": answer} for answer in ANSWERS[::2]])
    expected = [last_token_logit(llama.model, chat(answer)) for answer in ANSWERS[::2]]
    scored = CliRunner().invoke(app, ["score", "reward_model", rows, f"model={llama.path}", "--json"])
    assert json.loads(scored.stdout) == close(expected)
    stage = {"kind": "grpo", "data": rows, "rewards": {"judge": {"use": "reward_model", "model": llama.path}}}
    job = write_rows(tmp_path / "job.yaml", [{"model": "some/model", "stages": {"learn": stage}}])
    lines = json.loads(CliRunner().invoke(app, ["audit", job, "--json"]).stdout)["stages"]["learn"]["lines"]
    totals = {line["answer"]: line["total"] for line in lines}
    assert [totals["good"], totals["empty"]] == close([sum(expected) / 2, last_token_logit(llama.model, chat(""))])
