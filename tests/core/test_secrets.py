"""Which settings are secrets, and what stands in their place."""

import json
import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.masking import mask_file, masked
from raytune_ft.core.secrets import resolved, revealed, with_references, without_secrets

VALUE = "t0p-S3cret-4711"


def reward(**options):
    return {"stages": {"tune": {"kind": "grpo", "rewards": {"judge": {"use": "judge.py:score", **options}}}}}


@pytest.mark.parametrize(
    "options",
    [
        *({name: VALUE} for name in ("api_key", "apiKey", "token", "hf_token", "judge_token", "openai_key", "secret")),
        {"password": "cat", "client_secret": VALUE},
        {"password": 4711},
        {"api_keys": [VALUE, "other"]},
        {"headers": {"Authorization": f"Bearer {VALUE}", "X-Api-Key": VALUE}},
        {"credentials": {"judge": VALUE}},
        {"client": {"options": [{"password": VALUE}]}},
        {"url": f"https://me:{VALUE}@judge.example/v1"},
        {"url": f"https://{VALUE}@judge.example/v1"},
        {"database": f"postgresql://me:p@{VALUE}@judge.example/scores"},
        {"url": f"https://judge.example/v1?model=big&key={VALUE}"},
        {"anything": "sk-" + "4711abcd" * 3},
    ],
)
def test_a_literal_becomes_a_reference_that_gives_it_back(options):
    written = reward(**options)
    loaded = with_references(written)
    assert "4711" not in json.dumps([loaded, without_secrets(written)])
    assert resolved(loaded) == written
    assert with_references(loaded) == loaded
    assert without_secrets(loaded) == without_secrets(written)


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 128, "eos_token": "endoftext1", "stop_token": "###END###", "tokens": ["abc123", "def456"]},
        {"token": "<answer>", "secret": "apple", "pass": 3, "auth": False, "api_key": None},
        {"answer_key": "ABCD1ABCD2", "key": "gsm8k_answer", "text_key": "expectedAnswer"},
        {"api_key_env": "JUDGE_KEY", "credentials": "keys/judge.json", "tokenizer": "org/model-7b"},
        {"url": "https://judge.example:8443/v1?model=big-2&mail=me@judge.example"},
    ],
)
def test_a_setting_that_can_change_the_result_stays_in_the_key(options):
    assert with_references(reward(**options)) == without_secrets(reward(**options)) == reward(**options)


def test_only_what_is_handed_to_a_plug_in_is_touched():
    rewards = {"password": "exact_answer", "form": {"use": "json_schema", "schema": {"const": {"password": VALUE}}}}
    job = {"stages": {"api_key": {"kind": "grpo", "system": f"Log in at https://me:{VALUE}@x/", "rewards": rewards}}}
    assert with_references(job) == job


def test_secrets_at_one_place_of_two_jobs_are_kept_apart_and_one_secret_has_one_name():
    first, second = with_references(reward(api_key="one")), with_references(reward(api_key="two"))
    assert (resolved(first), resolved(second)) == (reward(api_key="one"), reward(api_key="two"))
    twice = with_references([{"use": "a.py:Env", "token": VALUE}] * 2)
    assert twice[0] == twice[1]


def test_a_key_holds_the_same_for_a_literal_a_reference_and_the_next_secret():
    spellings = [(VALUE, VALUE), ("${env:A}", "${env:B}"), ("r0tated-key-99", "r0tated")]
    hidden = [without_secrets({"api_key": key, "url": f"https://me:{word}@a/v1"}) for key, word in spellings]
    assert hidden == [{"api_key": "<secret>", "url": "https://<secret>@a/v1"}] * 3


def test_an_unset_variable_stays_or_is_named(monkeypatch):
    monkeypatch.setenv("JUDGE", VALUE)
    options = {"headers": ["Bearer ${env:JUDGE}", "${env:NOT_SET}", "$${env:JUDGE}"]}
    assert revealed(options) == {"headers": [f"Bearer {VALUE}", "${env:NOT_SET}", "${env:JUDGE}"]}
    with pytest.raises(InputError, match=r"headers\.1 needs the environment variable NOT_SET, which is not set"):
        resolved(options)


@given(
    st.dictionaries(st.sampled_from(["api_key", "token", "url", "note"]), st.text("ab1:/@?=&$ {}é\n") | st.integers())
)
def test_a_plug_in_gets_exactly_what_was_written(options):
    options = {name: f"https://{value}" if name == "url" else value for name, value in options.items()}
    with mock.patch.dict(os.environ):
        assert resolved(with_references(reward(**options))) == reward(**options)


def test_messages_and_logs_are_masked(monkeypatch, tmp_path):
    monkeypatch.setenv("JUDGE", "Bearer a/b+c-4711")
    monkeypatch.setenv("HF_TOKEN", VALUE)
    monkeypatch.setenv("DB_PASSWORD", "default")
    resolved("${env:JUDGE}")
    assert str(RunError(f"a/b+c-4711, a%2Fb%2Bc-4711, {VALUE}, default")) == "<JUDGE>, <JUDGE>, <HF_TOKEN>, default"
    assert (
        masked("GET https://a:b@host/x?n=1&api_key=c failed")
        == "GET https://<secret>@host/x?n=1&api_key=<secret> failed"
    )
    with (tmp_path / "log").open("a", buffering=1) as log:
        log.write(f"é {VALUE}\n")
        mask_file(tmp_path / "log")
        log.write("more\n")
    assert (tmp_path / "log").read_text() == f"é {'*' * len(VALUE)}\nmore\n"
