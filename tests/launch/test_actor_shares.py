"""Which actor of a pool gets which item."""

from types import SimpleNamespace

from raytune_ft.launch.actors import ActorPool


class Echo(ActorPool):
    """Each item's result is the item and its actor."""

    def _send(self, copy, method, items):
        return None

    def _collect(self, copy, method, items, pending):
        return [(item, copy) for item in items]


POOL = Echo("simulators", (None,) * 3, 1.0, None)


def test_an_episode_stays_on_its_actor_while_others_end():
    for lanes in ([0, 1, 2, 3, 4], [1, 2, 4], [4]):
        found = POOL.submit("advance", [SimpleNamespace(lane=lane) for lane in lanes]).result()
        assert [(item.lane, copy) for item, copy in found] == [(lane, lane % 3) for lane in lanes]


def test_other_items_are_shared_evenly_and_small_calls_take_turns():
    items, copies = zip(*POOL.submit("score", range(6)).result(), strict=True)
    assert (items, sorted(copies)) == ((0, 1, 2, 3, 4, 5), [0, 0, 1, 1, 2, 2])
    assert {POOL.submit("score", ["one"]).result()[0][1] for _ in range(3)} == {0, 1, 2}
