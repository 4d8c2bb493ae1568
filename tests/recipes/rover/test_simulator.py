import json
import math
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from raytune_ft.recipes.rover.actions import Action
from raytune_ft.recipes.rover.simulator import ARRIVED, Simulator, grade, verdict
from raytune_ft.recipes.rover.world import TASKS, Ground, World, make_world, ring_of_posts, wrap

# Episodes recorded from the public Planetary Rover Navigation simulator (Gurram-Bhaskar, MIT licence).
TRACES = [json.loads(line) for line in Path(__file__).with_name("traces.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: f"{trace['task']}-{trace['end']}")
def test_replays_the_public_simulator(trace):
    cells = {(i, j): Ground(terrain, height) for i, j, terrain, height in trace["cells"]}
    task, posts = TASKS[trace["task"]], tuple(map(tuple, trace["posts"]))
    rover = Simulator(World(task, trace["target"], trace["traction"], posts, lambda *at: cells.get(at, Ground())))
    for step in trace["steps"]:
        assert rover.end is None
        reward = rover.move(Action(*step["action"]))
        expected = [step[name] for name in ("x", "y", "heading", "battery", "reward")]
        assert [rover.x, rover.y, rover.heading, rover.battery, reward] == pytest.approx(expected, abs=1e-6)
    assert (rover.end, rover.collisions) == (trace["end"], trace["collisions"])
    assert rover.score() == pytest.approx(trace["score"], abs=1e-3)
    proximity = 1 if rover.end == ARRIVED else 1 - rover.closest / rover.start_distance
    result = grade(task, proximity, 1 - rover.steps / task.limit, rover.battery, rover.collisions)
    assert verdict(task, rover.end, proximity, rover.collisions, result) == trace["verdict"]


def test_the_ring_stands_where_the_public_simulator_puts_it():
    for trace in (trace for trace in TRACES if trace["task"] == "medium"):
        assert list(ring_of_posts(trace["target"])) == [pytest.approx(post, abs=1e-6) for post in trace["posts"]]


def test_terrain_does_not_depend_on_the_path():
    cells = [(i, j) for i in range(15, 35) for j in range(15, 35)]
    one, other = make_world.__wrapped__("easy", 5), make_world.__wrapped__("easy", 5)
    assert [one.cell(*at) for at in cells] == [other.cell(*at) for at in reversed(cells)][::-1]


def test_worlds_have_the_stated_distribution():
    worlds = [make_world("hard", seed) for seed in range(400)]
    distances = [math.hypot(*world.target) for world in worlds]
    assert 30 <= min(distances) < 31 and 67 < max(distances) <= 68
    assert fmean(world.target[0] > 0 for world in worlds) == pytest.approx(0.5, abs=0.07)
    assert all(0.9 <= world.traction <= 1.1 for world in worlds)
    terrain = Counter(world.cell(i, 25).terrain for world in worlds for i in range(20))
    assert [terrain[kind] / 8000 for kind in range(4)] == pytest.approx([0.9, 0.08, 0.02, 0], abs=0.01)


def test_angles_wrap_to_a_half_open_interval():
    assert [wrap(math.pi), wrap(-math.pi), wrap(4)] == pytest.approx([math.pi, math.pi, 4 - math.tau])
