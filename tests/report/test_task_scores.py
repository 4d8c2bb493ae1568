from tests.report.runs import Folder, Page, answered

QUEUES = ["billing", "shipping", "account", "billing"] * 10


def given(wrong):
    return [wrong.get(at, queue) for at, queue in enumerate(QUEUES)]


def test_the_page_follows_the_score_from_the_base_model_to_the_export(tmp_path):
    base, first = given(dict.fromkeys(range(2, 22), "Hello")), given({2: "Hello", 3: "account"})
    second, shipped = given({0: "shipping", 3: "account"}), given({0: "shipping", 3: "account", 5: "?"})
    run = Folder(tmp_path)
    run.scored_stage("warm", before=answered(QUEUES, base), after=answered(QUEUES, first))
    run.scored_stage("more", before=answered(QUEUES, first), after=answered(QUEUES, second))
    run.scored_stage("ship", "export", after=answered(QUEUES, shipped), settings={"gguf": "q4_0"})
    page = Page(tmp_path)
    assert "“correct”: 50% before, 95% after, 92% in the q4_0 GGUF file." in page["header"]
    assert "From the base model to the end of stage more. Better: +45.0 points" in page["header"]
    assert "mended 19 rows and broke 1." in page["header"]
    assert "base model 50% 35% to 65% 0 after warm 95%" in page["task"]
    assert "account 10 100% billing 1 18 1 90% shipping 10 100%" in page["task"]
    for words in (
        "Mended: 19 rows, of which 5",
        "Broken: 1 row line 0",
        "Still wrong: 1 row line 3",
        "file: 1 row line 5",
    ):
        assert words in page["task"]


def test_scores_on_other_rows_or_by_another_reward_stand_apart(tmp_path):
    run, right, wrong = Folder(tmp_path), answered(QUEUES, QUEUES), answered(QUEUES, ["no"] * 40)
    run.scored_stage("short", before=wrong[:4], after=right[:4])
    run.scored_stage("lenient", before=right, after=right, reward={"use": "regex"})
    run.scored_stage("strict", before=wrong, after=right)
    page = Page(tmp_path)
    assert "0% before, 100% after. From the end of stage lenient to the end of stage strict" in page["header"]
    assert "The rows of short" in page["task"]


def test_a_damaged_answer_file_costs_only_its_section(tmp_path):
    right = answered(QUEUES, QUEUES)
    (Folder(tmp_path).scored_stage("one", before=right, after=right) / "answers-after.jsonl").write_text("{]\n")
    assert "answers-after.jsonl is damaged" in Page(tmp_path)["header"]
