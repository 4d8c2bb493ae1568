import shutil
import subprocess
import sys

import pytest
from pydantic import ValidationError

from raytune_ft.core.errors import InputError
from raytune_ft.envs.episodes import Episode, describe
from raytune_ft.envs.settings import EnvData, EnvEval, EnvSpec
from tests.envs.helpers import PLUGINS, blamed_keys


def first_prompt(**options):
    return Episode(EnvSpec(use="rover", **options), "easy", 1).turn.prompt


@pytest.mark.parametrize(
    "env", ["rover", {"use": "rover", "tasks": ["hard"]}, {"use": f"{PLUGINS}:Counting", "prize": 2}]
)
@pytest.mark.parametrize("settings", [EnvData, EnvEval])
def test_a_dump_validates_again(settings, env):
    made = settings(env=env)
    assert settings.model_validate(made.model_dump(mode="json")) == made


@pytest.mark.parametrize(
    ("given", "where", "message"),
    [
        ({"env": "rovr"}, ("env", "use"), "did you mean 'rover'"),
        ({"env": "gone.py:Thing"}, ("env", "use"), "no such file"),
        ({"env": {"use": "rover", "tasks": ["esy"]}}, ("env", "tasks"), "did you mean 'easy'"),
        ({"env": {"use": "rover", "sugest_steering": False}}, ("env", "sugest_steering"), "'suggest_steering'"),
        ({"env": {"use": "rover", "user_prompt": "{sped}"}}, ("env", "user_prompt"), "did you mean 'speed'"),
        ({"env": {"use": "rover", "user_prompt": "{speed.real}"}}, ("env", "user_prompt"), "unknown field"),
        ({"env": {"use": "rover", "user_prompt": "{task:.1f}"}}, ("env", "user_prompt"), "format code"),
        ({"env": {"use": "rover", "user_prompt": "{steering}", "suggest_steering": False}}, ("env",), "is off"),
        ({"env": {"use": "rover", "url": "localhost:80"}}, ("env", "url"), "http://host:port"),
        ({"env": "rover", "driver": "slopy"}, ("driver",), "did you mean 'sloppy'"),
    ],
)
def test_a_mistake_is_reported_at_its_key(given, where, message):
    with pytest.raises(ValidationError, match=message) as raised:
        EnvData.model_validate(given)
    assert blamed_keys(raised.value) == where


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"use": f"{PLUGINS}:Counting", "price": 2}, "'price'"),
        ({"use": f"{PLUGINS}:Scripted", "tasks": ["down"]}, "no task 'down'"),
        ({"use": "fractions:Fraction"}, "no reset and no step"),
    ],
)
def test_a_plug_in_is_checked_when_it_is_loaded(given, message):
    with pytest.raises(InputError, match=message):
        describe(EnvSpec.model_validate(given))


def test_a_file_can_declare_its_options_too():
    ladder = f"{PLUGINS.parents[1]}/recipes/third_party.py:Ladder"
    assert Episode(EnvSpec(use=ladder, rungs=1), "short", 0).step("up").arrived
    with pytest.raises(InputError, match="did you mean 'rungs'"):
        describe(EnvSpec(use=ladder, rung=1))


def test_the_fingerprint_follows_content_and_options(tmp_path):
    copy = shutil.copy(PLUGINS, tmp_path / "copy.py")
    original, moved = EnvSpec(use=f"{PLUGINS}:Counting"), EnvSpec(use=f"{copy}:Counting")
    assert original.fingerprint() == moved.fingerprint() != EnvSpec(use=moved.use, prize=2).fingerprint()
    copy.write_text(copy.read_text().replace("100", "10"))
    assert original.fingerprint() != moved.fingerprint()
    assert EnvSpec(use="rover").fingerprint() == EnvSpec(use="rover", timeout=60).fingerprint()


def test_the_prompt_shows_speed_and_can_hide_the_suggestion():
    shown, hidden = first_prompt()[1]["content"], first_prompt(suggest_steering=False)[1]["content"]
    assert "Speed: 0.0 m/s" in hidden and "steering" not in hidden
    assert shown.startswith(f'{hidden}\nSuggested "steering": ')


def test_users_supply_their_own_prompt():
    prompt = first_prompt(system_prompt='Say {"a": 1}', user_prompt="{task} {step}/{limit} {battery:.2f}")
    assert [message["content"] for message in prompt] == ['Say {"a": 1}', "easy 0/200 1.00"]
    assert [message["role"] for message in first_prompt(system_prompt="")] == ["user"]


def test_settings_and_services_import_nothing_heavy():
    modules = "raytune_ft.rewards.audit, raytune_ft.envs.rows, raytune_ft.evaluation.episodes, raytune_ft.cli.rewards"
    heavy = "{'torch', 'numpy', 'ray', 'transformers', 'httpx', 'fastapi', 'jsonschema'}"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert not {heavy} & set(sys.modules)"], check=True)
