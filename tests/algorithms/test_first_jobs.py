"""`init --data` for the kinds in docs/stages.md."""

import pytest
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from tests.algorithms.recipes import checked, pairs, prompts, thumbs
from tests.jobs import write_rows

SUMS = [row | {"answer": str(2 * n)} for n, row in enumerate(prompts(12))]


@pytest.mark.parametrize(
    ("rows", "flags", "kinds"),
    [
        (thumbs(12), [], ["kto"]),
        ([row | {"label": int(row["label"])} for row in thumbs(12)], [], ["kto"]),
        ([{"question": row["prompt"], "label": n % 2} for n, row in enumerate(prompts(12))], [], ["sft"]),
        (pairs(12), ["--kind", "reward"], ["reward"]),
        (prompts(12), ["--teacher", "MODEL"], ["distill"]),
        (prompts(12), ["--teacher", "MODEL", "--kind", "generate"], ["generate", "sft"]),
        (SUMS, ["--kind", "generate"], ["generate", "sft"]),
    ],
)
def test_the_job_that_init_writes_passes_check(tmp_path, tiny_llama, rows, flags, kinds):
    given = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--model", "MODEL", *flags]
    result = CliRunner().invoke(app, ["init", str(tmp_path), *(tiny_llama if one == "MODEL" else one for one in given)])
    assert result.exit_code == 0, result.exception
    assert [report["kind"] for report in checked(tmp_path / "rows.yaml").values()] == kinds
