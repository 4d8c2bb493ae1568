import copy
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from raytune_ft.config.document import Document, parse_override
from raytune_ft.config.job import Job, load_job, override, read_job
from raytune_ft.config.schema import job_schema
from raytune_ft.core.errors import InputError

JOBS = Path(__file__).parents[2] / "jobs"
SHIPPED = sorted(JOBS.glob("*.yaml"))
SCHEMA = Draft7Validator(job_schema())
# Their keys are the user's to choose, or a library's.
OPEN_MAPPINGS = {"stages", "rewards", "space", "lr_scheduler_kwargs", "template_options"}


def test_it_is_a_schema():
    Draft7Validator.check_schema(job_schema())


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_a_shipped_job_is_valid_as_written_and_as_stored(file):
    SCHEMA.validate(Document.read(file).values)
    SCHEMA.validate(load_job(file).model_dump(mode="json", by_alias=True))


def mappings(value, keys=()):
    if isinstance(value, dict):
        yield keys, value
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from mappings(item, (*keys, key))


@pytest.mark.parametrize("name", ["rover-sweep", "tactics", "knowledge-small", "rover-gpu"])
def test_a_misspelt_key_is_invalid_wherever_it_stands(name):
    job = copy.deepcopy(Document.read(JOBS / f"{name}.yaml").values)
    for keys, mapping in list(mappings(job)):
        if not keys or keys[-1] not in OPEN_MAPPINGS:
            mapping["learning_rat"] = 1
            assert not SCHEMA.is_valid(job), keys
            del mapping["learning_rat"]


def changed(text):
    return override(read_job(JOBS / "rover.yaml"), *parse_override(text), source=text)


@pytest.mark.parametrize(
    "text",
    [
        "model={path: a/b, dtype: bf16, quantize: nf4}",
        "lora=null",
        "lora.targets=all-linear",
        "speed=false",
        "stages.warmup.data=[../data/swarm/sft.jsonl, {path: ../data/orpo/pairs.jsonl, columns: {options: [1, 2]}}]",
        "stages.warmup.validation=0.1",
        "stages.warmup.train={max_seq_length: 64, group_by_length: true, gradient_checkpointing: true}",
        "stages.warmup.train.report_to=[wandb, tensorboard]",
        "stages.drive.from=model",
        "stages.drive.validation={episodes: 2}",
        "stages.drive.env={use: rover, tasks: [easy], suggest_steering: false}",
        "stages.drive.rewards={a: env_return, b: {use: json_schema, schema: {type: object}, weight: 2}}",
        "stages.drive.rewards.own={use: 'json:dumps', anything: 1}",
        "stages.drive.train.scale_rewards=false",
        "stages.ship={kind: export, gguf: Q4_K_M, dtype: bf16, verify: false, push: me/mine}",
    ],
)
def test_what_a_job_accepts_the_schema_does(text):
    changed(text).parse(Job)
    SCHEMA.validate(changed(text).values)


@pytest.mark.parametrize(
    "text",
    [
        "stages={}",
        "stages.warmup.kind=stf",
        "stages.warmup.validation=1.5",
        "stages.warmup.train.packing=true",
        "stages.warmup.train.num_generations=4",
        "stages.warmup.train.optim=adamw",
        "stages.warmup.train.learning_rate=high",
        "stages.warmup={kind: dpo, data: {env: rover}}",
        "stages.drive={kind: grpo, rewards: {a: length}}",
        "stages.drive.env=rovr",
        "stages.drive.env.suggest=false",
        "stages.drive.rewards.format=action_formt",
        "stages.drive.rewards.format={use: regex}",
        "stages.ship.gguf=q3",
        "sweep={metric: eval.score, space: {seed: {uniform: [1, 2, 3]}}}",
    ],
)
def test_what_a_job_refuses_the_schema_does(text):
    with pytest.raises(InputError):
        changed(text).parse(Job)
    assert not SCHEMA.is_valid(changed(text).values)
