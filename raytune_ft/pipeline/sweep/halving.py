"""Successive halving: which of the trials that are paused at a rung go on, and which stop.

A trial that ran on while it was merely the best so far would mostly be overtaken later. So it waits until no trial
that is still to come could push it out. The verdicts then don't depend on how many trials run at once, or on resumes.
"""

import math
from typing import Literal

from raytune_ft.pipeline.sweep.ledger import Ledger, Trial

RUNG_SHARES = (1 / 16, 1 / 4)
GRACE_STEPS = 16  # Adam's first steps overshoot most at the best learning rates, which until then look poor
_REDUCTION = 3  # one trial in this many goes on from each rung
_BATCH = 8  # a trial doesn't wait for later batches, so a long sweep has finished trials all along


def verdict(ledger: Ledger, trial: Trial, planned: float) -> Literal["pending", "paused", "stopped"]:
    """The paused trial's next state. `planned` is the number of trials that the sweep will have."""
    rung, size = trial.last_rung, int(min(planned, (trial.number // _BATCH + 1) * _BATCH))
    places = math.ceil(size / _REDUCTION**rung)
    rivals = [other for other in ledger.trials[:size] if other is not trial and other.state != "failed"]
    to_come = max(0, size - len(ledger.trials)) + sum(
        not other.has_ended and other.last_rung < rung for other in rivals
    )
    rivals = [other for other in rivals if str(rung) in other.rungs]
    if rung < len(ledger.rung_shares):
        ahead = sum(ledger.cost(other, rung) < ledger.cost(trial, rung) for other in rivals)
        return "stopped" if ahead >= places else "pending" if ahead + to_come < places else "paused"

    # From the last rung a trial stops only once those ahead have finished, since they may yet diverge or overfit.
    rivals = [other for other in rivals if other.state != "stopped" and not _has_fallen_behind(ledger, other, trial)]
    better = [other for other in rivals if ledger.cost(other, rung) < ledger.cost(trial, rung)]
    tied = [
        other for other in rivals if other.rungs[str(rung)] == trial.rungs[str(rung)] and other.number < trial.number
    ]
    limits = ((better, places), (better + tied, max(places + 1, size // 2)))  # at most half go on by a tie
    if any(sum(other.state == "done" for other in others) >= most for others, most in limits):
        return "stopped"
    return "pending" if all(len(others) + to_come < most for others, most in limits) else "paused"


def _has_fallen_behind(ledger: Ledger, leader: Trial, trial: Trial) -> bool:
    """Whether it ended worse than the paused trial is already."""
    is_comparable = leader.value is not None and ledger.rung_metric in (None, ledger.metric)
    return is_comparable and ledger.cost(leader) > ledger.cost(trial, trial.last_rung)
