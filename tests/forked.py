"""Compiles in a fork of a process that has done the imports, which are half of a tiny compile."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from qexport.execution.events import Meter

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", __name__, "qexport.stages.compile", "qexport.qnn.compiler", "qexport.qnn.emulator"]
)


def _events(job):
    events = []
    job.run(Meter(events.append, in_child=True))
    return events


def _silence():
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def events_of(job):
    """Runs a job. If it fails the result is None, and a real child should say why."""
    with ProcessPoolExecutor(1, _CONTEXT, initializer=_silence) as fork:
        done = fork.submit(_events, job)
        return None if done.exception() else done.result()
