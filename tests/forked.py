"""Compiles in a fork of a process that has done the imports, which are half of a tiny compile."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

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


def run(job):
    """Returns the job's finished future, whose result is its events. A crash fails the test."""
    with ProcessPoolExecutor(1, _CONTEXT, initializer=_silence) as fork:
        done = fork.submit(_events, job)
    if isinstance(done.exception(), BrokenProcessPool):
        pytest.fail(f"The {job.stage} process crashed.")
    return done
