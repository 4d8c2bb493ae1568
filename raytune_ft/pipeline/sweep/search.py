"""What to try next. It follows from the trials so far alone, so a sweep that is run again goes on where it was."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from raytune_ft.config.sweep import Range, Sweep
from raytune_ft.pipeline.sweep.ledger import Trial

Params = dict[str, Any]
_RANDOM_TRIALS_FIRST = 4  # Optuna's own 10 would use up a small sweep
_DRAWS = 200


def next_params(sweep: Sweep, trials: Sequence[Trial], seed: int, *, maximize: bool) -> Params | None:
    """Values that no trial has had; None where the space holds no more."""
    tried = [trial.params for trial in trials]
    drawn = {path: values for path, values in sweep.space.items() if path not in sweep.gridded}
    first_point = sum(not trial.is_own for trial in trials) if drawn else 0
    for draw in range(_DRAWS if drawn else min(sweep.grid_size, len(tried) + 1)):
        sampler_seed = hash((seed, len(trials), draw)) % 2**32
        learns = sweep.searcher == "optuna" and draw < 3  # where it keeps to what was tried, chance takes over
        params = _grid_point(sweep, first_point + (draw // 10 if drawn else draw))
        params |= _draw(drawn, trials if learns else (), sampler_seed, maximize)
        if params not in tried:
            return {path: params[path] for path in sweep.space}
    return None


def _grid_point(sweep: Sweep, index: int) -> Params:
    point = {}
    for path, values in reversed(sweep.gridded.items()):
        index, place = divmod(index, len(values))
        point[path] = values[place]
    return point


def _draw(space: dict[str, Range], history: Sequence[Trial], seed: int, maximize: bool) -> Params:
    if not space:
        return {}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {path: _distribution(values) for path, values in space.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS_FIRST, seed=seed)
    study = optuna.create_study(direction="maximize" if maximize else "minimize", sampler=sampler)
    for trial in history:
        told = {path: _encoded(values, trial.params.get(path)) for path, values in space.items()}
        if None not in told.values() and trial.state in ("done", "stopped", "failed"):
            # A pruned trial ranks below every finished one, and lower the sooner it ended; so does one that diverged.
            study.add_trial(
                optuna.trial.create_trial(
                    state=TrialState.COMPLETE if trial.state == "done" else TrialState.PRUNED,
                    value=trial.value if trial.state == "done" else None,
                    intermediate_values={int(rung): value for rung, value in trial.rungs.items()},
                    params=told,
                    distributions=distributions,
                )
            )
    asked = study.ask(distributions).params
    return {path: _decoded(space[path], asked[path]) for path in space}


def _distribution(values: Range) -> BaseDistribution:
    if values.is_listed:  # by place, since Optuna takes no lists or mappings as choices
        return CategoricalDistribution(range(len(values.values)))
    if values.integer:
        return IntDistribution(*values.integer)
    return FloatDistribution(*values.values, log=values.kind == "loguniform")


def _encoded(values: Range, value: Any) -> Any:
    """None for a value outside the range, as the job's own may be."""
    if values.is_listed:
        return values.values.index(value) if value in values.values else None
    is_number = isinstance(value, int if values.integer else int | float)
    return value if is_number and values.values[0] <= value <= values.values[1] else None


def _decoded(values: Range, drawn: Any) -> Any:
    if values.is_listed:
        return values.values[drawn]
    low, high = values.values
    short = float(f"{drawn:.3g}")  # so that the table shows the very value that was used
    return short if not values.integer and low <= short <= high and high - low > abs(drawn) / 10 else drawn
