"""The manual's examples are jobs that load, and its links lead somewhere.

Each `yaml` block is a job, or a fragment that its keys place: of the job, of a stage, of a data source, or named stages
or rewards. A block whose first line is a comment that names a file under clusters/, or says "not a job", is left out.
"""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest
from jsonschema import Draft7Validator
from markdown_it import MarkdownIt

from raytune_ft.config.document import Document
from raytune_ft.config.job import Job
from raytune_ft.config.kinds import KINDS
from raytune_ft.config.schema import job_schema
from raytune_ft.core.errors import InputError
from raytune_ft.data.sources import Source

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "data/README.md", *ROOT.glob("clusters/*.md")]
SCHEMA = Draft7Validator(job_schema())
ROWS = {"data": "rows.jsonl"}
MISSING = re.compile(r"(?:no such file(?: or folder)?:|no data files at) ([^;\n]+)|(\S+) could not be read")
ANY_PLUG_IN = """
import raytune_ft

class Anything(raytune_ft.Stage, extra="allow"):
    def run(self, context): ...

def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Anything
"""


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


EXAMPLES = {
    f"{page.name}:{token.map[0] + 1}": token.content
    for page in PAGES
    for token in tokens_of(page)
    if token.type == "fence" and token.info.strip() in ("yaml", "yml")
    if not re.match(r"#.*(clusters/|not a job)", token.content)
}


def jobs_around(shown):
    """The whole jobs that an example could be a part of."""

    def all_have(key):
        return all(isinstance(value, dict) and isinstance(value.get(key), str) for value in shown.values())

    if shown.keys() & Job.model_fields.keys() and not shown.keys() & {"kind", "data", "train"}:
        parts = [shown]
    elif all_have("kind"):
        parts = [{"stages": shown}]
    else:
        if shown.keys() <= Source.model_fields.keys():
            shown = {"data": {"path": "rows.jsonl"} | shown}
        elif all_have("use") and "env" not in shown:
            shown = {"rewards": shown}
        grpo = {"env": "rover", "rewards": {"score": "episode_score" if "whole_episodes" in shown else "length"}}
        needs = {"grpo": grpo, "export": {}}
        kinds = [shown["kind"]] if "kind" in shown else KINDS
        parts = [{"stages": {"it": {"kind": kind} | needs.get(kind, ROWS) | shown}} for kind in kinds]
    usual = {
        "name": "it",
        "model": "owner/model",
        "resources": {"workers": 2},
        "stages": {"it": {"kind": "sft"} | ROWS},
    }
    return [usual | part for part in parts]


def load_making_up_files(job, folder):
    """Returns what is wrong with it, apart from files that the reader would have."""
    for _ in range(20):
        try:
            Document(folder / "jobs/job.yaml", job).parse(Job)
        except InputError as error:
            missing = MISSING.search(str(error))
            file = missing and Path((missing[1] or missing[2]).replace("*", "x")).resolve()
            if not file or not file.is_relative_to(folder) or file.exists():
                return str(error)
            file = file if file.suffix else file / "rows.jsonl"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(ANY_PLUG_IN if file.suffix == ".py" else "{}")
        else:
            return "; ".join(f"not in the schema: {error.json_path}" for error in SCHEMA.iter_errors(job))
    return "it names too many files"


def faults_of(text, folder):
    (folder / "jobs").mkdir()
    (folder / "example.yaml").write_text(text)
    faults = [load_making_up_files(job, folder) for job in jobs_around(Document.read(folder / "example.yaml").values)]
    return "\n".join(faults) if all(faults) else None


@pytest.mark.parametrize("place", EXAMPLES)
def test_an_example_loads(tmp_path, place):
    assert faults_of(EXAMPLES[place], tmp_path) is None


@pytest.mark.parametrize("text", ["train: {learning_rat: 1}", "modle: a/b", "a: {use: lenght}", "data: {pth: a.csv}"])
def test_a_wrong_example_would_be_found(tmp_path, text):
    assert "unknown" in faults_of(text, tmp_path)


def anchors_of(page):
    tokens = tokens_of(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in inline)):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link
