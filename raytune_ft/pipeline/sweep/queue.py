"""Which trial runs next, within the sweep's budgets, and what is kept of one that has ended."""

from raytune_ft.core.errors import InputError
from raytune_ft.pipeline.sweep import halving
from raytune_ft.pipeline.sweep.ledger import Ledger, State, Trial, is_maximized
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.sweep.search import Suggest, next_params
from raytune_ft.stage.base import Rungs
from raytune_ft.stage.folder import StageFolder

_OTHER_ROWS = (
    "its validation rows are not those of trial 0, since an earlier stage trained on other prompts. "
    "Give the stage a `validation:` file whose prompts no stage trains on"
)


class TrialQueue:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan, self._sweep = plan, plan.sweep
        key, metric = plan.key, plan.sweep.metric
        fresh = Ledger(key, plan.stage, metric, is_maximized(metric), plan.sweep.rung_metric)
        fresh.rung_shares, fresh.grace_steps = halving.RUNG_SHARES, halving.GRACE_STEPS
        self.ledger = Ledger.load(plan.store.path, key) or fresh
        self.ledger.stage = plan.stage
        self._planned = max(plan.sweep.trial_budget, len(self.ledger.trials))
        self._bare: set[str | None] = set()  # trials' keys whose checkpoints are known to be gone
        nothing_worked = self.ledger.best is None  # perhaps for a cause outside the job, which is mended by now
        any_cut_short = any(
            StageFolder(path).cut_short_after() is not None for path in plan.store.path.glob("stages/*")
        )
        for trial in self.ledger.trials:
            has_time_again = trial.out_of_time and not self.is_out_of_time
            if trial.state == "running" or has_time_again or (nothing_worked and trial.state == "failed"):
                trial.state, trial.note, trial.out_of_time = "pending", None, False
            elif trial.state == "done" and any_cut_short and self._trains_on(trial):
                trial.state, trial.value = "pending", None

    @property
    def is_out_of_time(self) -> bool:
        """Never before one trial has run to its end, or there could be no winner."""
        minutes = self._sweep.minutes
        ended = self.ledger.best or sum(trial.state == "failed" for trial in self.ledger.trials) > 1
        return bool(minutes and ended and self.ledger.seconds >= minutes * 60)

    @property
    def has_work(self) -> bool:
        return self._next() is not None

    def rungs(self, pause_at: int | None = None) -> Rungs:
        shares = tuple(self.ledger.rung_shares) if self._sweep.early_stopping else ()
        return Rungs(shares, self._plan.is_episodic(self._plan.rung_metric), pause_at, self.ledger.grace_steps)

    def pauses(self, trial: Trial) -> range:
        """The rungs ahead at which it waits for a verdict. Trial 0 has none, since the winner is compared with it."""
        count = len(self.rungs().shares) if self._plan.can_pause and not trial.is_own else 0
        return range(trial.last_rung + 1, count + 1)

    def start_next(self, suggest: Suggest | None = None) -> Trial | None:
        while trial := self._next(suggest):
            self._plan.require_unchanged(self.ledger)
            if trial.number == len(self.ledger.trials):
                self.ledger.trials.append(trial)
            try:
                trial.key = self._plan.chain(self._plan.job_of(trial))[-1].key
            except InputError as error:  # each value was valid alone
                self.finish(trial, "failed", None, str(error))
                continue
            trial.state, self.ledger.confirmation = "running", None
            self.save()
            return trial
        return None

    def note_rungs(self, trial: Trial, values: dict[str, float]) -> None:
        if values:
            trial.rungs = trial.rungs | values
            self.save()

    def finish(
        self, trial: Trial, state: State, value: float | None, note: str | None, *, out_of_time: bool = False
    ) -> None:
        if state in ("paused", "done") and self._holds_out_other_rows(trial):
            state, value, note = "failed", None, _OTHER_ROWS
        trial.state, trial.value, trial.out_of_time = state, value, out_of_time
        trial.note = "the sweep's time ran out" if out_of_time else note
        if trial.key:
            trial.steps = self.folder(trial).last_step().get("step", 0)
        self._judge_paused()
        self.save()
        self._remove_losers_checkpoints()

    def folder(self, trial: Trial) -> StageFolder:
        assert trial.key is not None
        return self._plan.store.stage_folder(self._plan.stage, trial.key)

    def save(self) -> None:
        self.ledger.save(self._plan.store.path)

    def _next(self, suggest: Suggest | None = None) -> Trial | None:
        trials = self.ledger.trials
        if self.is_out_of_time:
            return None
        if self._judge_paused():
            self.save()
            self._remove_losers_checkpoints()
        if waiting := [trial for trial in trials if trial.state == "pending"]:
            return waiting[0]
        if not trials:
            return Trial(0, self._plan.own_params())
        if len(trials) >= self._planned:
            return None
        if params := next_params(self._sweep, self.ledger, self._plan.job().seed, suggest):
            return Trial(len(trials), params)
        self._planned = len(trials)  # so nobody waits for more
        return self._next()

    def _judge_paused(self) -> bool:
        """Whether any of them now goes on or stops."""
        paused = [trial for trial in self.ledger.trials if trial.state == "paused"]
        for trial in paused:
            trial.state = (
                halving.verdict(self.ledger, trial, self._planned) if self._sweep.early_stopping else "pending"
            )
        return any(trial.state != "paused" for trial in paused)

    def _holds_out_other_rows(self, trial: Trial) -> bool:
        """Than trial 0. No prompt is held out that an earlier stage trained on, and the space may change those."""
        own = self.ledger.trials[0]
        if not own.key or all(map(self._plan.is_episodic, (self._sweep.metric, self._plan.rung_metric))):
            return False
        files = [self.folder(each).held_out_rows for each in (own, trial)]
        return all(file.exists() for file in files) and files[0].read_bytes() != files[1].read_bytes()

    def _trains_on(self, trial: Trial) -> bool:
        """Whether its stage, or an earlier one, was ended by a time limit that has been raised since."""
        return self._plan.chain(self._plan.job_of(trial))[-1].key != trial.key

    def _may_go_on(self, trial: Trial, ledger: Ledger) -> bool:
        if trial.state == "done":
            return trial is ledger.best or self.folder(trial).cut_short_after() is not None
        is_retried = trial.state == "failed" and ledger.best is None
        return not trial.has_ended or trial.out_of_time or is_retried

    def _remove_losers_checkpoints(self) -> None:
        """Another sweep in the folder can have a trial with the same key."""
        if self._sweep.keep_checkpoints:
            return
        run = self._plan.store.path
        others = (Ledger.load(run, file.stem) for file in run.glob("sweeps/*.json") if file.stem != self.ledger.key)
        ledgers = [self.ledger, *filter(None, others)]
        needed = {t.key for ledger in ledgers for t in ledger.trials if t.key and self._may_go_on(t, ledger)}
        self._bare -= needed
        for trial in self.ledger.trials:
            if trial.key and trial.key not in needed | self._bare:
                self._bare.add(trial.key)
                self._plan.store.storage.remove(self.folder(trial).checkpoints)
