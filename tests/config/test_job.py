import pytest

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError
from raytune_ft.training import trl_names

JOB = """\
name: demo
model: owner/model
speed: off
stages:
  warmup:
    kind: sft
    data: rows.jsonl
    train:
      learning_rate: 1e-3
      max_steps: 24
  drive:
    kind: grpo
    env: rover
    lora: null
    rewards:
      format: action_format
  ship: {kind: export}
  again: {kind: sft, data: rows.jsonl}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')

    def load(*overrides, old="", new="", encoding="utf-8"):
        assert old in JOB
        (tmp_path / "job.yaml").write_bytes(JOB.replace(old, new, 1).encode(encoding))
        return load_job(tmp_path / "job.yaml", overrides)

    return load


def test_values_are_read_as_people_mean_them(load, tmp_path):
    job = load("stages.warmup.train.save_strategy=no")
    assert job.speed == "off"
    assert job.stages["warmup"].train.for_trl == {"learning_rate": 0.001, "max_steps": 24, "save_strategy": "no"}
    assert job.stages["warmup"].data[0].path == str(tmp_path / "rows.jsonl")


def test_stages_take_the_jobs_lora_and_the_last_trained_model(load):
    stages = load("lora.r=8").stages
    assert (stages["warmup"].lora.r, stages["drive"].lora) == (8, None)
    assert [stage.parent for stage in stages.values()] == ["model", "warmup", "drive", "drive"]
    assert load("stages.again.from=warmup").stages["again"].parent == "warmup"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_give_the_same_job(load, encoding):
    assert load(encoding=encoding, old="\n", new="\r\n") == load()


def test_overrides_reach_into_short_forms(load):
    job = load(
        "model.quantize=nf4",
        "lora.alpha=64",
        "stages.warmup.data.limit=5",
        "stages.warmup.lora.r=2",
        "stages.drive.rewards.format.weight=0.5",
        "stages.drive.env.tasks=[easy]",
    )
    warmup, drive = job.stages["warmup"], job.stages["drive"]
    assert (job.model.path, job.model.quantize, warmup.data[0].limit) == ("owner/model", "nf4", 5)
    assert (warmup.lora.r, warmup.lora.alpha) == (2, 64)
    assert (drive.rewards["format"].weight, drive.data.env.tasks) == (0.5, ["easy"])


def test_an_override_leaves_an_alias_elsewhere_alone(tmp_path):
    (tmp_path / "j.yaml").write_text(
        "model: a/b\nstages:\n  a: &a {kind: sft, data: {env: rover}, train: {max_steps: 2}}\n  b: {<<: *a}\n"
    )
    stages = load_job(tmp_path / "j.yaml", ["stages.a.train.max_steps=5"]).stages
    assert [stage.train.get("max_steps") for stage in stages.values()] == [5, 2]


def test_dropped_trl_names_still_work(load):
    names = ["max_seq_length=64", "warmup_ratio=0.1", "gradient_checkpointing=true", "group_by_length=true"]
    train = load(*(f"stages.warmup.train.{name}" for name in names)).stages["warmup"].train
    assert (train.max_length, train.warmup_ratio) == (64, 0.1)
    assert (train.get("activation_checkpointing"), train.get("train_sampling_strategy")) == (True, "group_by_length")


def test_the_resolved_job_is_the_same_job(load, tmp_path):
    job = load("stages.warmup.train.run_name='1e-3'", "stages.warmup.validation=0.1")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/job.yaml").write_text(job.to_yaml())
    again = load_job(tmp_path / "elsewhere/job.yaml")
    assert again.model_dump() == job.model_dump()
    assert [stage.identity(1) for stage in again.stages.values()] == [s.identity(1) for s in job.stages.values()]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("speed", "sped", 3, "unknown key 'sped'; did you mean 'speed'?"),
        ("learning_rate", "learning_rat", 9, "did you mean 'learning_rate'?"),
        ("1e-3", "fast", 9, "should be a number, not 'fast'"),
        ("1e-3", "-1", 9, "should be 0 or more"),
        ("max_steps: 24", "max_steps: 0", 10, "should be above 0"),
        ("max_steps: 24", "max_steps: 2.5", 10, "should be a whole number"),
        ("max_steps: 24", "lr_scheduler_type: cosin", 10, "did you mean 'cosine'?"),
        ("max_steps: 24", "learning_rate: 1", 10, "'learning_rate' is given twice"),
        ("max_steps: 24", "output_dir: x", 10, "choose it with --out"),
        ("max_steps: 24", "validation: 0.1", 10, "belongs to the stage itself"),
        ("max_steps: 24", "batch_size: 4\n      gradient_accumulation_steps: 2", 10, "can't stand beside"),
        ("kind: sft", "kind: stf", 6, "did you mean 'sft'?"),
        ("rows.jsonl", "row.jsonl", 7, "no such file"),
        ("    data: rows.jsonl\n", "", 5, "stages.warmup.data: is required"),
        ("    env: rover", "    env: rover\n    from: ship", 14, "'ship' is not an earlier training stage"),
        ("    lora: null", "    lora: {rank: 4}", 14, "unknown key 'rank'"),
        ("    lora: null", "    train: {batch_size: 12}", 14, "multiple of num_generations (8)"),
        ("action_format", "action_fromat", 16, "did you mean 'action_format'?"),
        ("name: demo", "name: ../up", 1, "names the run's folder"),
        ("  again:", "  a/b:", 18, "a stage's name is"),
        ("owner/model", "./missing", 2, "no such file or folder"),
        ("speed: off", "speed: [off", 4, "not valid YAML"),
        ("speed: off", "version: 2", 3, "version: should be 1"),
    ],
)
def test_a_mistake_names_its_line_and_cause(load, old, new, line, cause):
    with pytest.raises(InputError) as caught:
        load(old=old, new=new)
    [message] = str(caught.value).splitlines()
    assert f"job.yaml, line {line}: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed", "should look like"),
        ("seed=many", "should be a valid integer"),
        ("seed.x=1", "should be a valid integer"),
        ("name.x=1", "which has no 'x'"),
        ("stages.warmpu.train.max_steps=1", "did you mean 'warmup'?"),
        ("stages.warmup.train.max_step=1", "did you mean 'max_steps'?"),
    ],
)
def test_a_bad_override_is_named(load, text, cause):
    with pytest.raises(InputError) as caught:
        load(text)
    assert f"override '{text}'" in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize("text", ["", "- a\n", "a: &a [*a]\n", "a: !!python/object:os.system x\n", "\x00\x01"])
def test_a_file_that_is_no_job_is_refused(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=r"job\.yaml"):
        load_job(tmp_path / "job.yaml")


def test_the_stored_names_are_those_of_the_installed_trl():
    installed = trl_names.installed()
    for config, own in installed.items():
        expected = {name: kinds.split() for name, kinds in (installed[trl_names.SHARED] | own).items()}
        assert trl_names.accepted(config) == expected
