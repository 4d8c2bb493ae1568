"""The Python API, which the commands call too. Each function imports what it needs, so that importing this is quick."""

from raytune_ft.api.jobs import check, run, status, sweep
from raytune_ft.api.models import compare, evaluate, predict

__all__ = ["check", "compare", "evaluate", "predict", "run", "status", "sweep"]
