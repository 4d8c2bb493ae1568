import pytest

from raytune_ft.config.job import Resources
from raytune_ft.core.errors import InputError
from raytune_ft.launch.placement import place

LAPTOP, BOX = [{"CPU": 8}], [{"CPU": 16, "GPU": 2}]


@pytest.mark.parametrize(
    ("nodes", "asked", "runs", "expected"),
    [
        (LAPTOP, {}, 1, ("cpu", 8, 0, 1)),
        (LAPTOP, {"workers": 3}, 1, ("cpu", 2, 0, 4)),
        (LAPTOP, {}, 2, ("cpu", 4, 0, 2)),
        (BOX, {}, 1, ("cuda", 4, 1, 2)),
        (BOX, {"gpus": 0.25}, 1, ("cuda", 2, 0.25, 8)),
        (BOX, {"gpus": 0.4}, 1, ("cuda", 4, 0.4, 4)),
        (BOX, {"device": "cpu"}, 1, ("cpu", 16, 0, 1)),
        ([{"CPU": 0}, {"CPU": 4}, {"CPU": 2}], {"workers": 2}, 1, ("cpu", 2, 0, 3)),
        ([{}, {"CPU": 32}, {"CPU": 2, "GPU": 1}, *BOX], {"workers": 3}, 1, ("cuda", 2, 1, 3)),
        ([{"CPU": 0, "GPU": 1}, *BOX], {}, 1, ("cuda", 4, 1, 2)),
        ([{"CPU": 8, "GPU": 1.75}], {"gpus": 0.75}, 1, ("cuda", 4, 0.75, 2)),
    ],
)
def test_workers_get_what_there_is(nodes, asked, runs, expected):
    found = place(Resources(**asked), nodes, is_private=False, runs=runs)
    assert (found.device, found.cpus, found.gpus, found.room) == expected


@pytest.mark.parametrize(
    ("nodes", "asked", "cause"),
    [
        (LAPTOP, {"workers": 9}, r"9 worker\(s\) with 1 CPU\(s\) each, but this machine has 8"),
        (LAPTOP, {"gpus": 1}, r"1 GPU\(s\), but this machine has 0"),
        (LAPTOP, {"device": "cuda"}, "but this machine has 0"),
        (BOX, {"workers": 3}, r"3 GPU\(s\), but this machine has 2"),
        (BOX, {"gpus": 2}, "raise resources.workers"),
        ([{"CPU": 2}, {"CPU": 2}], {"cpus": 3}, "on 2 nodes"),
        ([{"CPU": 8}, {"GPU": 1}], {}, r"1 with 8 CPU\(s\); 1 with 0 CPU\(s\) and 1 GPU"),
        (BOX, {"gpus": 0.5, "workers": 2}, "share a card"),
    ],
)
def test_what_could_never_be_scheduled_is_refused(nodes, asked, cause):
    with pytest.raises(InputError, match=cause):
        place(Resources(**asked), nodes, is_private=True)
