"""GRPO on episodes that the policy plays, and what it keeps of them."""

import json

import pytest
from safetensors.torch import load_file

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_rows
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.rollouts.samplers import answer_text
from raytune_ft.stage.origin import read_origin
from tests.jobs import logged, run_here, write_job
from tests.tiny import tiny_tokenizer

PLUGINS = """
import json, pathlib
from raytune_ft import Turn

class Vowels:
    '''Only reset and step. It pays at the very end, for the vowels in all three answers.'''
    def reset(self, task, seed):
        self.said = []
        return self.turn(seed % 7)
    def step(self, answer):
        self.said.append(answer)
        return self.turn(len(answer))
    def turn(self, number):
        done = len(self.said) == 3
        score = sum(map("".join(self.said).count, "aeiou")) if done else None
        return Turn([{"role": "user", "content": f"{len(self.said)} {number}"}], done=done, score=score)

def spy(prompts, completions, trainer_state, **columns):
    completions = [messages[0]["content"] for messages in completions]
    with open(pathlib.Path(__file__).with_name("seen.jsonl"), "a") as file:
        for at, text in enumerate(completions):
            row = {name: columns[name][at] for name in ("state", "episode") if name in columns}
            print(json.dumps(row | {"step": trainer_state.global_step, "prompt": prompts[at], "text": text}), file=file)
    return [sum(map(text.count, "aeiou")) for text in completions]
"""
OWN_STATES = {"own_states": {"share": 0.75, "episodes": 2, "refresh_steps": 4}, "rewards": {"spy": "mine.py:spy"}}
WHOLE_EPISODES = {
    "whole_episodes": {"steps": 2},
    "rewards": {"outcome": "episode_score", "spy": {"use": "mine.py:spy", "weight": 0}},
}


@pytest.fixture
def job(tmp_path, tiny_llama):
    def job(stage, **train):
        (tmp_path / "mine.py").write_text(PLUGINS)
        usual = {"max_steps": 6, "batch_size": 8, "num_generations": 2, "max_completion_length": 4}
        train = usual | {"learning_rate": 1e-2} | train
        return write_job(tmp_path, tiny_llama, {"s": {"kind": "grpo", "env": "mine.py:Vowels", "train": train} | stage})

    return job


def seen(job_file, step):
    return [row for row in read_rows(job_file.with_name("seen.jsonl")) if row["step"] == step]


def test_own_states_take_their_share_and_are_refreshed(job):
    file = job(OWN_STATES)
    folder = run_here(file)["s"]
    played_in = [row["step"] for row in read_rows(folder.metrics) if "episodes/score" in row]
    assert played_in == [1, 5]
    assert folder.result()["fast_path_reason"] is None

    def worlds(step, places):
        return {row["state"]["seed"] for row in seen(file, step)[places]}

    own = [worlds(step, slice(6)) for step in range(6)]
    assert len(set.union(*own[:4])) == len(set.union(*own[4:])) == 2
    assert not set.union(*own[:4]) & set.union(*own[4:])
    assert not any(worlds(step, slice(6, 8)) & set.union(*own) for step in range(6))
    deep = [row for step in range(6) for row in seen(file, step) if row["state"]["answers"]]
    assert {len(row["state"]["answers"]) for row in deep} == {1, 2}
    for row in deep:  # the prompt is the one that its state gives
        answers = row["state"]["answers"]
        assert row["prompt"][0]["content"] == f"{len(answers)} {len(answers[-1])}"


def test_each_step_is_credited_with_its_episodes_outcome(job):
    file = job(WHOLE_EPISODES | {"whole_episodes": {"steps": 3}}, batch_size=12, max_steps=1)
    folder = run_here(file)["s"]
    rows, scores = seen(file, 0), []
    assert len({row["state"]["seed"] for row in rows}) == 2
    for world in (rows[:6], rows[6:]):
        assert len({row["state"]["seed"] for row in world}) == 1
        for episode in (world[0::2], world[1::2]):  # a group holds one step of each
            texts = [row["text"] for row in episode]
            assert [row["state"]["answers"] for row in episode] == [texts[:0], texts[:1], texts[:2]]
            scores.append(sum(map("".join(texts).count, "aeiou")))
            assert [row["episode"] for row in episode] == [{"score": scores[-1], "arrived": False, "steps": 3}] * 3
    assert len(set(scores)) > 1
    assert logged(folder, "reward") == logged(folder, "episodes/score") == [pytest.approx(sum(scores) / 4)]
    assert logged(folder, "rewards/outcome/advantage_share") == [1]


def test_whole_episodes_teach_an_environment_of_two_methods(job):
    train = {"max_steps": 16, "batch_size": 64, "num_generations": 32, "max_completion_length": 1}
    folder = run_here(job(WHOLE_EPISODES, lr_scheduler_type="constant", **train), "lora=null")["s"]
    scores = logged(folder, "episodes/score")
    assert min(scores[-3:]) > 2 * max(scores[:2]), scores


@pytest.mark.parametrize("stage", [OWN_STATES, WHOLE_EPISODES], ids=["own states", "whole episodes"])
def test_a_resumed_run_and_the_plain_path_train_alike(job, tmp_path, stage):
    file = job(stage | {"eval": {"env": "mine.py:Vowels", "episodes": 1, "max_answer_tokens": 4}}, eval_steps=2)

    def past_step_one():
        return any(map(read_rows, tmp_path.glob("run/stages/*/metrics.jsonl")))

    with pytest.raises(Interrupted):
        run_here(file, stop_requested=past_step_one)
    resumed, plain = run_here(file)["s"], run_here(file, "speed=off", out=tmp_path / "plain")["s"]
    assert resumed.progress()["resumed_from"] == 2
    assert logged(resumed, "reward") == logged(plain, "reward")
    assert logged(resumed, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=2e-3)
    assert [row["step"] for row in read_rows(resumed.evaluations)] == [0, 2, 4, 6]
    for name in ("warnings", "best"):
        assert resumed.result()[name] == plain.result()[name]


def test_the_best_model_is_kept_and_a_gamed_reward_is_named(job, tmp_path):
    """The reward asks for vowels, and the held-out episodes for none."""
    file = job({"rewards": {"spy": "mine.py:spy"}}, max_steps=12, eval_steps=1, batch_size=16, num_generations=8)
    (tmp_path / "other.py").write_text(PLUGINS.replace("score = sum(", "score = 99 - sum("))
    overrides = ["lora=null", "stages.s.eval={env: 'other.py:Vowels', episodes: 2, max_answer_tokens: 4}"]
    folder = run_here(file, *overrides)["s"]
    result, scores = folder.result(), {row["step"]: row["eval.score"] for row in read_rows(folder.evaluations)[1:]}
    best = result["best"]
    assert best["value"] == max(scores.values()) == scores[best["step"]] > scores[12]
    assert read_origin(folder.best_model)["stage"]["steps"] == best["step"]
    kept, last = (load_file(f"{result[name]}/model.safetensors") for name in ("best_model", "model"))
    assert kept.keys() == last.keys()
    assert not kept["lm_head.weight"].equal(last["lm_head.weight"])
    assert any("the reward rose" in warning and "score fell" in warning for warning in result["warnings"])
    assert json.loads((folder.best_model / "config.json").read_text())["use_cache"]


def test_a_last_model_that_is_best_is_kept_once(job):
    stage = {"rewards": {"spy": "mine.py:spy"}, "validation": {"episodes": 4}}
    folder = run_here(job(stage, max_steps=2, learning_rate=0.0))["s"]
    result = folder.result()
    assert (result["best"]["step"], result["best"]["figure"], result["best_model"]) == (2, "reward", result["model"])
    assert not folder.best_model.exists()


@pytest.mark.parametrize(
    ("stage", "problem"),
    [
        ({"rewards": {"outcome": "episode_score"}}, "needs the stage's `whole_episodes`"),
        (WHOLE_EPISODES | {"own_states": {}}, "can't stand beside whole_episodes"),
        (WHOLE_EPISODES | {"rewards": {"progress": "env_return"}}, "use episode_score"),
        (WHOLE_EPISODES | {"rewards": {"format": "action_format"}}, "none of these sees how an episode ends"),
        (WHOLE_EPISODES | {"validation": {"episodes": 2}}, "use `eval`"),
        (
            WHOLE_EPISODES | {"whole_episodes": {"steps": 3}},
            r"multiple of num_generations × whole_episodes.steps \(6\)",
        ),
    ],
)
def test_settings_that_could_not_learn_are_refused(job, stage, problem):
    with pytest.raises(InputError, match=rf"job\.yaml.*\d+.*{problem}"):
        load_job(job(stage))


def test_an_end_of_turn_token_that_is_not_special_is_no_part_of_the_answer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<over>"])
    ids = tokenizer.encode("the dog<over>", add_special_tokens=False)
    assert answer_text(tokenizer, ids, []) == "the dog<over>" and answer_text(tokenizer, ids, ids[-1:]) == "the dog"


@pytest.mark.parametrize(
    ("sampled", "asked", "used"), [(200, {}, 200), (4, {}, 80), (200, {"max_answer_tokens": 80}, 80)]
)
def test_its_own_evaluation_has_room_for_the_answers_it_trains(job, sampled, asked, used):
    file = job(OWN_STATES | {"eval": {"env": "mine.py:Vowels"} | asked}, max_completion_length=sampled)
    task = plan_tasks(loaded := load_job(file), RunStore(file.parent / "run"))["s"]
    assert loaded.stages["s"].for_task(task).eval.max_answer_tokens == used
