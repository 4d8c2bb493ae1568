import math
from types import SimpleNamespace

import pytest
from PIL import Image
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.episodes import replay
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvEval
from raytune_ft.evaluation.episodes import evaluate_episodes, without_replays
from raytune_ft.recipes.rover.environment import Rover
from raytune_ft.recipes.rover.options import RoverOptions
from raytune_ft.recipes.rover.world import make_world
from tests.envs.helpers import PLUGINS
from tests.report.runs import POLICIES, driven
from tests.rewards.helpers import ROVER


def play(*arguments):
    return CliRunner().invoke(app, ["rover", "play", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize("policy", POLICIES)
def test_replays_give_the_scores_of_their_episodes(policy):
    result = driven(policy)
    scores = [score for task in result["tasks"].values() for score in task["scores"]]
    assert [replay(ROVER, episode).score for episode in result["replays"]["policy"]] == scores
    assert without_replays({"driving": result}) == {"driving": driven(policy, replays=False)}


def test_a_path_runs_from_the_start_to_the_target():
    trace = replay(ROVER, driven("copying")["replays"]["policy"][0])
    assert trace.snapshots[0].place == (0, 0) and math.dist(trace.snapshots[-1].place, make_world("easy", 1).target) < 2


def test_only_two_episodes_a_task_are_kept_and_only_where_they_can_be_drawn():
    pool = InProcessPool(Simulators)
    kept = evaluate_episodes(
        POLICIES["mute"], pool, EnvEval(env={"use": "rover", "tasks": ["hard"]}, episodes=5), replays=True
    )
    assert [episode["seed"] for episode in kept["replays"]["policy"]] == [1, 4]
    assert "replays" not in evaluate_episodes(
        POLICIES["mute"], pool, EnvEval(env=f"{PLUGINS}:Counting", episodes=1), replays=True
    )


def test_a_task_that_the_settings_leave_out_can_still_be_played(tmp_path):
    assert "hard, seed 1" in play("--driver", "rule", "--set", "tasks=[hard]", "--out", tmp_path / "a.svg")
    assert "easy" in play("--driver", "rule", "--set", "tasks=[hard]", "--task", "easy", "--out", tmp_path / "a.svg")


def test_a_scripted_driver_is_saved_as_a_picture_or_with_a_frame_for_each_step(tmp_path):
    episode = driven("mute")["replays"]["scripted"][1]
    steps = len(episode["answers"])
    for name in ("a.png", "a.SVG", "a.gif"):
        said = play("--driver", "rule", "--task", "easy", "--seed", 4, "--out", tmp_path / name)
        assert f"easy, seed 4: arrived in {steps} steps; score {episode['score']:.3f}" in said
    assert Image.open(tmp_path / "a.png").format == "PNG"
    assert "scripted (rule) on easy, seed 4" in (tmp_path / "a.SVG").read_text()
    assert Image.open(tmp_path / "a.gif").n_frames == steps + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a MODEL or --driver"),
        (["model", "--driver", "rule"], "either a MODEL or --driver"),
        (["--driver", "bset"], "did you mean 'best'"),
        (["--driver", "rule", "--task", "eazy"], "did you mean 'easy'"),
        (["--driver", "rule", "--out", "a.mp4"], "should end in .png, .svg or .gif"),
        (["--driver", "rule", "--out", "absent/a.png"], "no folder absent"),
        (["--driver", "rule", "--set", "url=http://127.0.0.1:1"], "only the built-in rover"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        play(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_a_frames_caption_reads_the_action_in_the_environments_own_form():
    rover = Rover(RoverOptions(answers="words"))
    rover.reset("easy", 1)
    frame = SimpleNamespace(shown=[rover.snapshot()], frame=1, answers=["left"])
    assert "Thrust" in rover.caption(frame)
