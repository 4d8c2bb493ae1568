"""A third party's plug-ins get what the built-ins get, and the recipes get nothing more."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from PIL import Image
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.config.document import Document
from raytune_ft.config.job import load_job
from raytune_ft.config.schema import job_schema
from raytune_ft.core.errors import InputError
from raytune_ft.envs.episodes import Episode
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.launch.archive import write_archive
from raytune_ft.launch.job_files import find_files
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from tests.rewards.helpers import scores

ROOT = Path(__file__).parents[2]
POINTS = """
[raytune_ft.environments]
ladder = acme_plugs.things:Ladder
[raytune_ft.rewards]
polite = acme_plugs.things:Polite
guarded = acme_plugs.things:Guarded
shouts = acme_plugs.things:shouts
broken = acme_plugs.broken:Reward
[raytune_ft.stages]
tally = acme_plugs.things:Tally
[raytune_ft.commands]
greet = acme_plugs.things:greet
crash = acme_plugs.broken:app
"""
CLIMB = {"kind": "grpo", "env": "ladder", "data": {"episodes": 2}, "rewards": {"up": "env_return"}}


def install(site, version="1.0", points=POINTS):
    (package := site / "acme_plugs").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    shutil.copy(Path(__file__).with_name("third_party.py"), package / "things.py")
    (package / "broken.py").write_text('"""Never works."""\nimport a_library_that_is_missing\n')
    (facts := site / f"acme_plugs-{version}.dist-info").mkdir()
    (facts / "METADATA").write_text(f"Metadata-Version: 2.1\nName: acme-plugs\nVersion: {version}\n")
    (facts / "entry_points.txt").write_text(points)
    return site


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "site"
    for name in [name for name in sys.modules if name.startswith("acme_plugs")]:
        del sys.modules[name]


def job_file(model="owner/model", **stages):
    Path("job.yaml").write_text(json.dumps({"name": "it", "model": model, "stages": stages}))
    return Path("job.yaml").absolute()


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def python(code, *path):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    ran = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (CLIMB | {"env": "ladde"}, "did you mean 'ladder'"),
        (CLIMB | {"env": {"use": "ladder", "rung": 2}}, "did you mean 'rungs'"),
        (CLIMB | {"env": {"use": "ladder", "rungs": 0}}, "env.rungs: .*greater than 0"),
        (CLIMB | {"env": {"use": "ladder", "tasks": ["tal"]}}, "did you mean 'tall'"),
        (CLIMB | {"data": {"driver": "climer"}}, "did you mean 'climber'"),
        (CLIMB | {"rewards": {"a": "polit"}}, "did you mean 'polite'"),
        (CLIMB | {"rewards": {"a": {"use": "polite", "wrd": "x"}}}, "did you mean 'word'"),
        (CLIMB | {"rewards": {"a": {"use": "guarded", "phrase": "x"}}}, "change when they are stored"),
        (CLIMB | {"rewards": {"a": "broken"}}, "package acme-plugs.*a_library_that_is_missing.*line 2"),
        ({"kind": "taly"}, "did you mean 'tally'"),
        ({"kind": "tally", "startat": 1}, "did you mean 'start_at'"),
    ],
)
def test_mistakes_are_found_with_the_job_file(stage, message):
    with pytest.raises(InputError, match=f"job.yaml.*{message}"):
        load_job(job_file(it=stage))


def test_the_schema_has_their_names_and_options():
    def fits(stage):
        return schema.is_valid({"model": "owner/model", "stages": {"it": stage}})

    schema = Draft7Validator(job_schema())
    assert fits(CLIMB | {"rewards": {"a": {"use": "polite", "word": "x"}, "b": {"use": "shouts", "marks": 2}}})
    assert fits({"kind": "tally", "start_at": 1}) and not fits({"kind": "tally", "start_at": "one"})
    assert not fits(CLIMB | {"env": {"use": "ladder", "rung": 2}})
    assert not fits(CLIMB | {"rewards": {"a": {"use": "polite", "word": 1}}})


def test_rewards_score_and_their_cheats_are_audited():
    assert scores("polite", ["go", "go, kindly"], word="kindly") == [0, 1]
    assert scores("shouts", ["go!", "go!!"], marks=2) == [0, 1]
    with pytest.raises(InputError, match="needs an entry point"):
        scores("acme_plugs.things:Polite", ["go"])
    Path("rows.jsonl").write_text('{"prompt": "Ask me to sit."}\n')
    failed = command(
        "rewards", "audit", job_file(it={"kind": "grpo", "data": "rows.jsonl", "rewards": {"a": "polite"}})
    )
    assert failed.exit_code == 1 and "'the word alone' ties" in " ".join(failed.output.split())
    passed = command("rewards", "audit", job_file(it=CLIMB))
    assert passed.exit_code == 0 and "always down" in passed.output


def test_the_key_follows_version_and_options_but_no_secret(tiny_llama, tmp_path, monkeypatch):
    def keys(word="please", start_at=0, api_key="first-4711", **env):
        Path("rows.jsonl").write_text('{"prompt": "Hi."}\n')
        asks = {"kind": "grpo", "data": "rows.jsonl", "from": "model"}
        stages = {
            "env": CLIMB | {"env": {"use": "ladder", "api_key": api_key, **env}},
            "reward": asks | {"rewards": {"a": {"use": "polite", "word": word}}},
            "function": asks | {"rewards": {"a": "shouts"}},
            "stage": {"kind": "tally", "from": "model", "start_at": start_at, "api_key": api_key},
            "ours": asks | {"rewards": {"a": "code_quality"}},
        }
        job = load_job(job_file(tiny_llama, **stages))
        assert api_key not in job.to_yaml() and job.stages["stage"].api_key == api_key
        assert Episode(job.stages["env"].env, "short", 0)._environment.options.api_key == api_key
        return {name: task.key for name, task in plan_tasks(job, RunStore(tmp_path / "run")).items()}

    def changed(**settings):
        return {name for name, key in keys(**settings).items() if key != usual[name]}

    usual = keys()
    assert changed(rungs=3, threads=4, api_key="second-4711") == set()
    assert changed(rungs=4, word="kindly", start_at=1) == {"env", "reward", "stage"}
    monkeypatch.syspath_prepend(install(tmp_path / "newer", "1.1"))
    assert changed() == {"env", "reward", "function", "stage"}
    assert EnvSpec(use="ladder", threads=4).concurrency == 4


def test_no_package_takes_over_a_name(tmp_path, monkeypatch):
    points = "[raytune_ft.rewards]\nlength = acme_plugs.things:Polite\n"
    monkeypatch.syspath_prepend(install(tmp_path / "rude", points=points))
    with pytest.raises(InputError, match="'length' is registered by raytune-ft and by acme-plugs"):
        load_job(job_file(it=CLIMB | {"rewards": {"a": "length"}}))


def test_commands_are_listed_without_being_imported(site):
    assert command("greet", "Ada").output == "hello Ada\n"
    with pytest.raises(InputError, match="'crash', of the package acme-plugs"):
        command("crash")
    code = """
import sys
from raytune_ft.cli.main import app
app(["--help"], standalone_mode=False)
assert not [name for name in sys.modules if name.startswith(("acme_plugs", "raytune_ft.recipes", "torch", "numpy"))]
"""
    shown = python(code, ROOT, site)
    assert re.search(r"crash +Never works\.", shown) and re.search(r"rover +The rover simulator\.", shown)


def test_play_prints_the_steps_or_draws_them():
    arguments = ("play", "--env", "ladder", "--driver", "climber", "--set", "rungs=2")
    assert command(*arguments).output.splitlines() == [
        "system: Climb.",
        "user: On rung 0.",
        "answer (reward 1): up",
        "user: On rung 1.",
        "answer (reward 1): up",
        "short, seed 1: arrived in 2 steps; score 2.000",
    ]
    for name in ("a.svg", "a.gif"):
        command(*arguments, "--task", "tall", "--out", name)
    assert "the top rung" in Path("a.svg").read_text() and Image.open("a.gif").n_frames == 5


def test_the_archive_alone_gives_a_node_the_plug_ins_that_the_job_uses(site, tmp_path):
    def packed(**stages):
        place, _ = write_archive(tmp_path / "job.zip", find_files(Document.read(job_file(**stages))))
        return zipfile.ZipFile(tmp_path / "job.zip"), place

    assert not [name for name in packed(it=CLIMB | {"env": "rover"})[0].namelist() if "acme" in name]
    archive, place = packed(theirs=CLIMB, ours=CLIMB | {"env": "rover", "rewards": {"a": "code_quality"}})
    archive.extractall(node := tmp_path / "node")
    code = f"""
import raytune_ft
from pathlib import Path
from raytune_ft.config.job import load_job
stages = load_job(Path({str(node / place)!r})).stages
print(raytune_ft.__file__, stages["theirs"].env.fingerprint())
"""
    stale = install(tmp_path / "stale", "0.1", points="")
    expected = [str(node / "raytune_ft/__init__.py"), EnvSpec(use="ladder").fingerprint()]
    assert python(code, node, stale).split() == expected
    (site / "acme_plugs" / "fast.so").write_bytes(b"compiled for this machine")
    assert not [name for name in packed(it=CLIMB)[0].namelist() if "acme" in name]


def test_nothing_below_the_recipes_names_one():
    package, names = ROOT / "raytune_ft", re.compile(r"rover|swarm|code_quality|incident_fit|code_facts", re.IGNORECASE)
    files = [file for file in package.rglob("*") if file.suffix in (".py", ".html", ".css", ".json")]
    below = [file for file in files if not file.is_relative_to(package / "recipes")]
    naming = [file.relative_to(package).as_posix() for file in below if names.search(file.read_text())]
    assert naming == ["pipeline/format_1/keys.py"]  # its frozen lists of what format 1 knew
