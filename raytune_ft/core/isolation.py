"""Keeps what a call of the Python API changes in its process from outlasting the call."""

import faulthandler
import inspect
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from raytune_ft.core import commits
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.signals import StopSignals

# TRL imports the trackers wherever they are installed, used or not.
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
_PLUG_IN = "raytune_ft_plugin_"  # starts the module name of a plug-in's file
_one_at_a_time = threading.RLock()  # a process has one environment, and one connection to Ray


@contextmanager
def isolated() -> Iterator[StopSignals]:
    """A signal ends the block cleanly, and then goes to the caller's own handler."""
    _refuse_while_importing_a_plug_in()
    signals = StopSignals()
    try:
        with _one_at_a_time, signals.caught(), contents_kept(os.environ), _logging_kept(), _plug_ins_forgotten():
            os.environ.update({name: value for name, value in NO_TELEMETRY.items() if name not in os.environ})
            with ExitStack() as stack:
                stack.enter_context(contents_kept(commits.known))
                if not faulthandler.is_enabled():  # Ray enables it
                    stack.callback(faulthandler.disable)
                yield signals
            return
    except Interrupted as stop:
        if signals.received is None:
            raise
        number = stop.signal_number
    signal.raise_signal(number)
    raise KeyboardInterrupt  # the handler returned, but the call has no result


def _refuse_while_importing_a_plug_in() -> None:
    """A script that is also the job's plug-in would start its run again in every process that imports it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "<module>" and str(frame.f_globals.get("__name__")).startswith(_PLUG_IN):
            raise InputError(
                f"line {frame.f_lineno} calls raytune_ft, and the job imports this file as a plug-in; "
                'put the call under `if __name__ == "__main__":`'
            )


@contextmanager
def contents_kept(variables: "dict[str, str] | os._Environ[str]") -> Iterator[None]:
    before = dict(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del variables[name]
        variables.update({name: value for name, value in before.items() if variables.get(name) != value})


@contextmanager
def _logging_kept() -> Iterator[None]:
    """Ray, Optuna and the trackers configure loggers as if the process were theirs."""
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    loggers = [logger for logger in known if isinstance(logger, logging.Logger)]
    before = {logger: (logger.level, logger.propagate, logger.disabled, list(logger.handlers)) for logger in loggers}
    try:
        yield
    finally:
        for logger, (level, propagate, disabled, handlers) in before.items():
            logger.propagate, logger.disabled, logger.handlers = propagate, disabled, handlers
            if logger.level != level:  # setting it walks every logger
                logger.setLevel(level)


@contextmanager
def _plug_ins_forgotten() -> Iterator[None]:
    """With the modules beside them. Otherwise the next call would key an edited file, and run its earlier code."""
    path, known = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        new = {name: sys.modules.get(name) for name in set(sys.modules) - known}
        files = {name: Path(text) for name, module in new.items() if (text := _file_of(module))}
        folders = {file.parent for name, file in files.items() if name.startswith(_PLUG_IN)}
        for name, file in files.items():
            top = name.partition(".")[0]
            is_beside = any(file.with_suffix("").is_relative_to(folder / top) for folder in folders)
            if name.startswith(_PLUG_IN) or (is_beside and top != "raytune_ft"):
                del sys.modules[name]
        sys.path[:] = [place for place in sys.path if place in path or Path(place) not in folders]


def _file_of(module: object) -> str | None:
    """Not by attribute: a lazy module would import itself."""
    return inspect.getattr_static(module, "__file__", None) if inspect.ismodule(module) else None
