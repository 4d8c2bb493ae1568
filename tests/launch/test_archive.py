"""What a submitted job takes with it. Each archive is unpacked elsewhere, and read with the originals gone."""

import json
import os
import random
import re
import shlex
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from raytune_ft.config.job import load_job, read_job
from raytune_ft.config.profile import ClusterProfile
from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError
from raytune_ft.core.masking import masked
from raytune_ft.launch import archive
from raytune_ft.launch.submission import SubmitOptions, prepare
from raytune_ft.models.identity import adapter_base
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.stage.trained_prompts import add_trained_prompts, read_trained_prompts
from tests.jobs import sums, write_job, write_rows


@pytest.fixture
def project(tmp_path):
    for name in ("jobs", "data", "far"):
        (tmp_path / "my project [1]" / name).mkdir(parents=True)
    write_rows(tmp_path / "my project [1]/data/rows.jsonl", sums(4))
    return tmp_path / "my project [1]"


@pytest.fixture
def sent(tmp_path):
    def sent(job_file, *overrides, options=None, **profile):
        profile = ClusterProfile(**{"address": "http://127.0.0.1:8265", "storage": "/shared/runs"} | profile)
        return prepare(
            read_job(job_file, overrides), profile, options or SubmitOptions(), tmp_path / "job.zip", columns=120
        )

    return sent


def unpacked(submission, folder):
    with zipfile.ZipFile(submission.runtime_env["working_dir"]) as packed:
        packed.extractall(folder)
    return folder / shlex.split(submission.entrypoint)[5]


def keys(job):
    return {name: task.key for name, task in plan_tasks(job, RunStore(Path("/nowhere"))).items()}


def sft(data="../data/rows.jsonl", **settings):
    return {"it": {"kind": "sft", "data": data, **settings}}


def test_files_travel_from_wherever_they_lie_and_every_stage_keeps_its_key(tmp_path, project, tiny_llama, sent):
    far = project / "far"
    model = shutil.copytree(tiny_llama, far / "model")
    (model / "optimizer.pt").write_text("unwanted")
    shutil.copy(model / "tokenizer.json", far / "words.json")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (far / "chat.jinja").write_text("{{ messages }}")
    (far / "answer.json").write_text('{"type": "object"}')
    for name in ("parts/a.jsonl", "parts/b.jsonl", "split/train.jsonl", "split/test.jsonl", "real.jsonl"):
        (far / name).parent.mkdir(exist_ok=True)
        write_rows(far / name, sums(len(name)))
    (project / "jobs/link.jsonl").symlink_to(far / "real.jsonl")
    (project / "jobs/it").write_text("unwanted, though `from: it` looks like its name")
    (project / ".gitignore").write_text("*.jsonl")
    (project / "jobs/mine.py").write_text("from beside_mine import deep\ndef score(completions, note): return deep.N")
    (project / "jobs/beside_mine").mkdir()
    (project / "jobs/beside_mine/deep.py").write_text("import importlib\nN = importlib.import_module('far_below').N")
    (project / "jobs/beside_mine/by_name.py").touch()
    (project / "jobs/far_below.py").write_text("N = 7")
    (project / "jobs/private.py").write_text("unwanted")
    (far / "count.py").write_text("from raytune_ft import Stage\nclass Count(Stage):\n    def run(self, context): ...")
    data = ["../data/rows.jsonl", {"path": "../far/parts/*.jsonl"}, {"path": str(far / "split"), "split": "train"}]
    rewards = {
        "mine": {"use": "mine:score", "note": str(far / "real.jsonl")},  # an option is the plug-in's own business
        "json": {"use": "json_schema", "schema": str(far / "answer.json")},
    }
    stages = sft(data, validation="link.jsonl") | {
        "tune": {"kind": "grpo", "from": "it", "data": "../data/rows.jsonl", "rewards": rewards},
        "count": {"kind": f"{far}/count.py:Count"},
    }
    spec = {"path": str(model), "tokenizer": "../far/words.json", "chat_template": str(far / "chat.jinja")}
    job_file = write_job(project / "jobs", spec, stages)
    override = f"stages.tune.validation={far}/parts/a.jsonl"
    expected = keys(load_job(job_file, [override]))

    submission = sent(job_file, override)
    first = (tmp_path / "job.zip").read_bytes()
    os.utime(far / "real.jsonl", (1e9, 1e9))
    sent(job_file, override)
    assert (tmp_path / "job.zip").read_bytes() == first

    shutil.rmtree(project)
    job = load_job(unpacked(submission, there := tmp_path / "there"))
    assert keys(job) == expected
    assert plugins.load(job.stages["tune"].rewards["mine"].use)([], "") == 7
    shipped = {file.name for file in (there / "files").rglob("*")}
    assert {"tool_use.jinja", "by_name.py"} <= shipped
    assert not shipped & {"optimizer.pt", "test.jsonl", "it", "private.py"}
    assert (there / "raytune_ft/training/trl_names.json").is_file()
    assert not list((there / "raytune_ft").rglob("*.pyc"))


def test_a_job_that_needs_no_change_travels_as_it_was_written(tmp_path, project, sent):
    (job_file := project / "jobs/mine.yaml").write_text("# mine\nmodel: a/b\nstages:\n  it: {kind: sft, data: ../data}")
    (project / "far/table.csv").write_text("a,b")
    submission = sent(job_file, options=SubmitOptions("run", "s3://bucket/it's?region=x&a=b", "it", [project / "far"]))
    copy = unpacked(submission, tmp_path / "there")
    assert (copy.name, copy.read_text()) == ("mine.yaml", job_file.read_text())
    assert (copy.parent / "../far/table.csv").read_text() == "a,b"
    assert shlex.split(submission.entrypoint)[6:] == ["--out=s3://bucket/it's?region=x&a=b", "--stage=it"]


def test_the_files_that_only_a_sweep_names_travel_too(tmp_path, project, tiny_llama, sent):
    choices = ["../data/rows.jsonl", write_rows(project / "far/other.jsonl", sums(9))]
    sweep = {"metric": "eval.loss", "space": {"stages.it.data": {"choice": choices}}}
    job_file = write_job(project / "jobs", tiny_llama, sft(validation="../data/rows.jsonl"), sweep=sweep)
    submission = sent(job_file, options=SubmitOptions("sweep"))
    shutil.rmtree(project)
    plan = SweepPlan.of(read_job(unpacked(submission, tmp_path / "there")))
    assert plan.sweep.space["stages.it.data"].values == ("../data/rows.jsonl", "./../far/other.jsonl")


def test_an_adapter_takes_its_local_base_along(tmp_path, project, tiny_llama, sent):
    (adapter := project / "far/adapter").mkdir()
    base = shutil.copytree(tiny_llama, project / "base")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    submission = sent(write_job(project / "jobs", str(adapter), sft()))
    shutil.rmtree(project)
    job = load_job(unpacked(submission, tmp_path / "there"))
    assert (adapter_base(job.model).folder / "model.safetensors").is_file()


def test_a_reward_model_and_an_environments_adapter_travel(tmp_path, project, tiny_llama, sent):
    judge = shutil.copytree(tiny_llama, project / "far/judge")
    (project / "far/words.py").write_text("class Words: ...")
    env = {"use": "gymnasium", "id": "CartPole-v1", "adapter": f"{project}/far/words.py:Words"}
    stage = {"kind": "grpo", "env": env, "rewards": {"judge": {"use": "reward_model", "model": str(judge)}}}
    submission = sent(write_job(project / "jobs", "a/b", {"it": stage}))
    shutil.rmtree(project)
    stage = load_job(unpacked(submission, tmp_path / "there")).stages["it"]
    assert plugins.load(stage.env.options["adapter"]).__name__ == "Words"
    assert (stage.rewards["judge"].built_in().model.folder / "model.safetensors").is_file()


def test_what_the_cluster_has_is_not_sent_and_need_not_be_here(tmp_path, project, sent):
    job_file = write_job(project / "jobs", "/shared/runs/earlier/model", sft(validation="/mnt/sets/*.jsonl"))
    submission = sent(job_file, shared_paths=["/mnt/sets", str(project / "data")])
    values = read_job(unpacked(submission, tmp_path / "there")).values
    assert values["model"] == "/shared/runs/earlier/model"
    assert values["stages"] == sft(str(project / "data/rows.jsonl"), validation="/mnt/sets/*.jsonl")
    assert not list((tmp_path / "there").rglob("*.jsonl"))
    with pytest.raises(InputError, match=r"line \d+: stages.it.validation.*no data files at /mnt/sets"):
        sent(job_file)


def test_an_upload_over_rays_limit_names_what_is_too_large(project, sent, monkeypatch):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    assert archive.UPLOAD_LIMIT == DASHBOARD_CLIENT_MAX_SIZE
    monkeypatch.setattr(archive, "UPLOAD_LIMIT", 3 << 20)
    (project / "data/repeats.txt").write_text("a" * (4 << 20))
    (project / "data/noise.txt").write_bytes(random.Random(0).randbytes(4 << 20))
    sent(write_job(project / "jobs", "a/b", sft("../data/repeats.txt")))  # the limit is on what is sent
    with pytest.raises(InputError, match=re.escape("takes 3 MiB, compressed:\n  ../data/noise.txt: 4.0 MiB\nPut")):
        sent(write_job(project / "jobs", "a/b", sft("../data/noise.txt", validation="../data/rows.jsonl")))


@pytest.mark.parametrize(
    ("overrides", "given", "message"),
    [
        (["stages.it.train.learning_rat=1"], {}, "did you mean 'learning_rate'"),
        (["stages.it.data=missing.jsonl"], {}, "no such file or folder"),
        ([], {"storage": None}, "no `storage`, so the results would lie in the job's temporary folder"),
        ([], {"options": SubmitOptions(out="runs/mine")}, "--out runs/mine would lie in the job's temporary folder"),
        ([], {"options": SubmitOptions(out="s3://me:hunter2@bucket/run")}, "URI holds a password"),
        ([], {"options": SubmitOptions("sweep")}, "has no `sweep:` section"),
        ([], {"options": SubmitOptions(stage="its")}, "no stage 'its'; did you mean 'it'"),
        ([], {"options": SubmitOptions(include=[Path("missing")])}, "--include missing: no such file"),
        ([], {"pass_env": ["NOT_SET_ANYWHERE"]}, "pass_env lists NOT_SET_ANYWHERE"),
    ],
)
def test_a_mistake_is_found_before_anything_is_packed(tmp_path, project, sent, overrides, given, message):
    with pytest.raises(InputError, match=message):
        sent(write_job(project / "jobs", "a/b", sft()), *overrides, **given)
    assert not (tmp_path / "job.zip").exists()


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """What the hub tells a stranger: all is public but what is named gated or private."""
    for name in [name for name in os.environ if name.startswith(("HF_TOKEN", "HF_END", "AWS_", "WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_TOKEN", "value of hf_token")

    def repo_info(self, name, *, token, **_):
        assert token is False
        if "private" in name:
            raise OSError("401")
        return SimpleNamespace(private=False, gated="gated" in name and "manual")

    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", repo_info)
    monkeypatch.setattr("raytune_ft.models.identity._hub_file", lambda *_: Path("config.json"))


def judged(**options):
    rewards = {"judge": {"use": "judge.py:score", **options}}
    return {"it": {"kind": "grpo", "data": "../data/rows.jsonl", "rewards": rewards}}


def packed_text(submission):
    with zipfile.ZipFile(submission.runtime_env["working_dir"]) as packed:
        return b"".join(packed.read(name) for name in packed.namelist() if name.startswith("files/"))


def test_only_the_tokens_that_the_job_has_a_use_for_follow_it(tmp_path, project, sent, monkeypatch):
    for name in ("WANDB_API_KEY", "WANDB_DIR", "MLFLOW_TRACKING_TOKEN", "AWS_SECRET_ACCESS_KEY", "JUDGE_KEY"):
        monkeypatch.setenv(name, f"value of {name.lower()}")
    job_file = write_job(project / "jobs", "a/gated", sft())
    assert sent(job_file).passed == ("HF_TOKEN",)
    assert sent(job_file, pass_env=["JUDGE_KEY"]).passed == ("JUDGE_KEY",)
    submission = sent(job_file, "stages.it.train.report_to=wandb", storage="s3://bucket/runs")
    assert submission.passed == ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY")
    variables = submission.runtime_env["env_vars"]
    assert masked("120: value of hf_token, s3://bucket/runs", variables) == "120: <HF_TOKEN>, s3://bucket/runs"
    assert "value of" not in repr(submission) + submission.entrypoint
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert sent(job_file, "stages.it.train.report_to=wandb").passed == ("HF_TOKEN", "WANDB_MODE")


@pytest.mark.parametrize(
    ("override", "is_needed"),
    [
        ("seed=1", False),
        ("model=a/public", False),
        ("model=/shared/runs/earlier/model", False),
        ("stages.it.data=a/public", False),
        ("stages.ship={kind: export}", False),
        ("model=a/private", True),
        ("model=../far", True),
        ("model.tokenizer=a/gated", True),
        ("stages.it.validation=a/private", True),
        ("stages.it.rewards.judge={use: reward_model, model: a/gated}", True),
        ("stages.ship={kind: export, push: me/model}", True),
        ("sweep.space.model={choice: [a/public, a/gated]}", True),
    ],
)
def test_the_hubs_token_follows_only_for_a_push_or_what_is_not_public(project, tiny_llama, sent, override, is_needed):
    (project / "jobs/judge.py").write_text("def score(completions): ...")
    (project / "far/adapter_config.json").write_text('{"base_model_name_or_path": "a/gated"}')
    sweep = {"metric": "eval.loss", "space": {"seed": {"grid": [1]}}}
    submission = sent(
        write_job(project / "jobs", tiny_llama, judged(), sweep=sweep), override, options=SubmitOptions("sweep")
    )
    assert ("HF_TOKEN" in submission.runtime_env["env_vars"]) == is_needed


def test_a_plug_ins_secrets_travel_beside_the_archive(tmp_path, project, sent, monkeypatch):
    (project / "jobs/judge.py").write_text("def score(completions, api_key, url): ...")
    job_file = write_job(project / "jobs", "a/b", judged(api_key="spelled-out-4711", url="${env:JUDGE_URL}"))
    with pytest.raises(InputError, match="needs the environment variable JUDGE_URL, which your shell doesn't have"):
        sent(job_file)
    assert sent(job_file, pass_env=[]).passed == ("RAYTUNE_FT_SECRET_IT_JUDGE_API_KEY",)  # the nodes have the other

    monkeypatch.setenv("JUDGE_URL", "https://judge.example/4711")
    submission = sent(job_file)
    assert b"4711" not in packed_text(submission)
    with mock.patch.dict(os.environ, submission.runtime_env["env_vars"], clear=True):
        options = load_job(unpacked(submission, tmp_path / "there")).stages["it"].rewards["judge"].options
    assert options == {"api_key": "spelled-out-4711", "url": "https://judge.example/4711"}


def test_secrets_in_comments_folders_and_an_older_models_origin_stay_here(project, tiny_llama, sent):
    (project / "jobs/judge.py").write_text("def score(completions, api_key): ...")
    model = shutil.copytree(tiny_llama, project / "model")
    (model / "origin.json").write_text(json.dumps({"stage": {"settings": judged(api_key="in-origin-4711")["it"]}}))
    write_job(project / "far", "a/b", judged(api_key="in-another-job-4711"))
    for name in (".env", "prod.env", "credentials.json", "id_rsa", "table.csv", "secret_words.csv"):
        (project / "far" / name).write_text("a,b" if name.endswith(".csv") else "in-a-file-4711")
    job_file = write_job(project / "jobs", str(model), sft())
    job_file.write_text(job_file.read_text() + "# api_key: in-a-comment-4711\n")
    submission = sent(job_file, options=SubmitOptions(include=[project / "far"]))
    assert b"-4711" not in packed_text(submission)
    assert [file.name for file in submission.kept_back] == ["credentials.json", "id_rsa", "job.yaml", "prod.env"]
    named = sent(job_file, options=SubmitOptions(include=[project / "far", project / "far/prod.env"]))
    assert b"in-a-file-4711" in packed_text(named)
    assert len(named.kept_back) == 3


def test_rays_own_packing_of_a_module_leaves_out_its_env_file(tmp_path, project, sent):
    from ray._private.runtime_env.packaging import _zip_files

    for name in (".env", "mine.py"):
        (project / "far" / name).touch()
    submission = sent(write_job(project / "jobs", "a/b", sft()), runtime_env={"py_modules": [str(project / "far")]})
    excludes = submission.runtime_env["excludes"]
    _zip_files(str(project / "far"), excludes, str(tmp_path / "module.zip"), include_gitignore=False)
    assert zipfile.ZipFile(tmp_path / "module.zip").namelist() == ["mine.py"]


def test_no_token_crosses_the_network_in_plain_http_unasked(project, sent):
    job_file, address = write_job(project / "jobs", "a/gated", sft()), "http://head.example:8265"  # nothing is sent
    with pytest.raises(InputError, match=r"would show HF_TOKEN to the network.*`pass_env: \[HF_TOKEN\]`"):
        sent(job_file, address=address)
    assert sent(job_file, address=address, pass_env=["HF_TOKEN"]).passed == ("HF_TOKEN",)
    assert sent(job_file, "model=a/public", address=address).passed == ()


def test_a_model_takes_along_which_prompts_it_was_trained_on(tmp_path, project, tiny_llama, sent):
    add_trained_prompts(model := shutil.copytree(tiny_llama, project / "earlier"), (7).to_bytes(8, "little"))
    submission = sent(write_job(project / "jobs", str(model), sft()))
    shutil.rmtree(project)
    assert read_trained_prompts(load_job(unpacked(submission, tmp_path / "there")).model.folder).tolist() == [7]
