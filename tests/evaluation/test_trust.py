"""A model folder from elsewhere runs nothing that its origin.json names."""

import shutil

import pytest

import raytune_ft
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json, write_json
from raytune_ft.core.isolation import isolated
from raytune_ft.pipeline.predictor import Predictor
from tests.rollouts.api import scripted_api

MARKS = "open(__file__ + '.ran', 'w').close()\n\ndef thing(completions, **_):\n    return [1.0]\n"


@pytest.fixture
def copied(triage, tmp_path):
    """Makes a copy of the model outside its run, with other settings in its origin.json."""
    (tmp_path / "theirs.py").write_text(MARKS)

    def copy(**settings):
        folder = shutil.copytree(triage.folder.model, tmp_path / "model")
        origin = read_json(folder / "origin.json")
        origin["stage"]["settings"] |= settings
        write_json(folder / "origin.json", origin)
        return folder

    return copy


def test_only_harmless_rewards_apply_without_the_flag(copied, triage, tmp_path, capsys):
    rows = {"data": triage.folder.held_out_rows, "settings": {"limit": 1}}
    with scripted_api(lambda messages: "Score: 5") as api:
        judge = {"use": "judge", "url": api.url, "model": "any", "rubric": "Is it right?"}
        rewards = {"correct": {"use": "exact_answer"}, "judge": judge, "own": {"use": f"{tmp_path}/theirs.py:thing"}}
        model = copied(eval={"rewards": rewards})
        assert raytune_ft.evaluate(model, **rows).rewards.keys() == {"correct"}
        assert "the reward judge and the reward own" in capsys.readouterr().err
        assert not api.requests and not (tmp_path / "theirs.py.ran").exists()
        assert raytune_ft.evaluate(model, **rows, trust_remote_code=True).rewards["own"] == 1 and api.requests


@pytest.mark.parametrize("named", ["reward", "tools", "predict", "kind", "adapter"])
def test_what_it_would_need_is_refused(copied, triage, tmp_path, named):
    code, rows = f"{tmp_path}/theirs.py:thing", triage.path.with_name("tickets.csv")
    settings = {
        "reward": {"eval": {"rewards": {"own": {"use": code}}}},
        "kind": {"kind": code},
        "adapter": {"eval": {"env": {"use": "gymnasium", "id": "CartPole-v1", "adapter": code}}},
    }
    model = copied(**settings.get(named, {"tools": [{"use": code}]}))
    with pytest.raises(InputError, match="--trust-remote-code"):
        if named == "adapter":
            raytune_ft.evaluate(model, env="gymnasium")
        elif named == "predict":
            raytune_ft.predict(model, rows, out=tmp_path / "out.csv")
        else:
            raytune_ft.compare(model, model, data=rows)
    assert not (tmp_path / "theirs.py.ran").exists()


def test_predictions_are_made_anew_once_a_tool_has_changed(copied, tmp_path):
    def key(result):
        (tmp_path / "desk.py").write_text(f'def look() -> str:\n    """Looks."""\n    return "{result}"\n')
        with isolated():
            return Predictor(str(model), trust_remote_code=True).key()

    model = copied(tools=[{"use": f"{tmp_path}/desk.py:look"}])
    assert key("one") == key("one") != key("another")
