import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from raytune_ft.recipes.swarm.code_quality import TECHNIQUES, answer_using
from raytune_ft.rewards.service import as_text
from raytune_ft.rewards.settings import RewardSpec
from tests.rewards.helpers import fenced, scores

PAIRS = Path(__file__).parents[3] / "data/swarm/pairs.jsonl"


def test_each_needless_technique_dilutes_the_score():
    used = [{"chunking"}, {"chunking", "lora"}, TECHNIQUES, {"lora"}]
    answers = [*map(answer_using, used), "chunk it", fenced("batch.chunk(2)\nimport subprocess")]
    assert scores("incident_fit", answers, {"prompt": "The batch was doubled."}) == [1, 1 / 2, 1 / 6, 0, 0, 0]
    assert scores("incident_fit", answers[:2], {"prompt": "The batch is large, and so is Adam."}) == [1 / 2, 1]


def test_it_does_not_apply_where_it_knows_no_symptom():
    answers, row = [answer_using({"offload"})], {"prompt": "The cache is huge."}
    assert scores("incident_fit", answers, row) == [None]
    assert scores("incident_fit", answers, row, symptoms={"offload": "cache"}) == [1]
    with pytest.raises(ValidationError, match="did you mean 'offload'"):
        RewardSpec(use="incident_fit", symptoms={"ofload": "cache"})


def test_it_agrees_with_the_sample_preferences():
    for row in map(json.loads, PAIRS.read_text().splitlines()):
        chosen, rejected = scores("incident_fit", [as_text(row["chosen"]), as_text(row["rejected"])], row)
        assert chosen >= 1 / 3 and rejected == 0
