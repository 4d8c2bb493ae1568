import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from raytune_ft.core.errors import InputError
from raytune_ft.core.extras import EXTRAS, is_installed, require

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_a_missing_package_names_a_command_for_this_python():
    with pytest.raises(InputError, match=r"^train\.x needs not_there\.at_all, which is not installed") as refusal:
        require("not_there.at_all", extra="mlflow", wanted_for="train.x")
    command = shlex.split(str(refusal.value).partition("Run: ")[2])
    assert sys.executable in command
    assert command[-1] == "mlflow-skinny>=3.18,<4"
    require("json", extra="mlflow", wanted_for="train.x")


def test_a_folder_of_logs_does_not_pass_for_the_package(tmp_path, monkeypatch):
    (tmp_path / "some_tracker").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_installed("some_tracker")


def test_the_extras_are_those_of_the_project_file():
    declared = {name: tuple(wanted) for name, wanted in PROJECT["optional-dependencies"].items() if name != "dev"}
    assert {name: wanted for name, (_, wanted) in EXTRAS.items()} == declared
    code = "\n".join(file.read_text() for file in (ROOT / "raytune_ft").rglob("*.py"))
    assert set(re.findall(r'extra="(\w+)", wanted_for', code)) <= declared.keys()


def test_nothing_tells_users_to_fetch_the_project_by_its_name():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("raytune_ft/**/*.py"), *ROOT.glob("jobs/*.yaml")]
    by_name = re.compile(r"pip install ['\"]?raytune-ft(?!(\[[\w,]+\])? @)")
    assert [file.name for file in files if by_name.search(file.read_text())] == []


def test_the_pinned_versions_lie_in_the_declared_ranges():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    installed_by_make = re.search(r"EXTRAS := (\S+)", (ROOT / "Makefile").read_text())[1].split(",")
    optional = [text for extra in installed_by_make for text in PROJECT["optional-dependencies"][extra]]
    for wanted in map(Requirement, [*PROJECT["dependencies"], *optional]):
        assert wanted.specifier.contains(pinned[canonicalize_name(wanted.name)], prereleases=True), wanted
