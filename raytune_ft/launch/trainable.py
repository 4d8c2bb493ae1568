"""How a trial's evaluations reach Ray Tune, and from there TensorBoard."""

import time
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback

from raytune_ft.launch.control_channel import ControlChannel

_POLL_SECONDS = 0.25  # no worker waits for this, and CPU workers need the cores


class StageTrial(tune.Trainable):
    """A trial's actor. It reports the evaluations that the driver passes on from the trial's Ray Train workers.

    The workers belong to the driver, so they outlive a trial, and an actor that Tune drops can't strand them.
    """

    def setup(self, config: dict[str, Any], channel: ControlChannel) -> None:
        self._channel = channel

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        channel = self._channel.below(self.trial_id)
        while not (waiting := channel.all("result")):
            time.sleep(_POLL_SECONDS)
        result: dict[str, Any] = min(waiting, key=lambda each: each["training_iteration"])
        channel.below(str(result["training_iteration"])).clear()
        if "error" in result:
            raise RuntimeError(result["error"])
        return result


class TensorBoardLogger(TBXLoggerCallback):
    """Leaves the HParams view to find its columns in all the trials.

    Tune's own logger has each trial declare them, and TensorBoard believes the first that it reads. That may be one
    which left a setting at its default, or was stopped before it had the final metric.
    """

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        from tensorboardX import FileWriter, summary

        settings, trial.evaluated_params = trial.evaluated_params, {}
        super().log_trial_end(trial, failed)
        trial.evaluated_params = settings
        _, start, end = summary.hparams(settings, {})
        writer = FileWriter(trial.local_path, filename_suffix=".hparams")
        writer.add_summary(start)
        writer.add_summary(end)
        writer.close()
