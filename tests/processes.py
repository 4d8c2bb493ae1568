"""Finds the processes that a test started, orphans too, by a variable that they inherit."""

from contextlib import suppress

import psutil


def marked(variable, mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == mark:
                found.append(process)
    return found
