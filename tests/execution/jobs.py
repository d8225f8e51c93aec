"""Jobs for the tests of child processes. A child imports this module, so it is kept light."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from qexport import host
from qexport.errors import InputError
from qexport.execution.task import Job


@dataclass(frozen=True, kw_only=True)
class Hold(Job):
    stage = "compile"
    folder: Path
    name: str

    def run(self, meter):
        (self.folder / f"started-{self.name}").touch()
        while not (self.folder / "release").exists():
            time.sleep(0.01)
        return self.name


class Crash(Job):
    stage = "compile"

    def run(self, meter):
        print("token hf_abcdefghijklmnopqrstuvwxyz0123 and s3cret-value", flush=True)
        signal.raise_signal(signal.SIGSEGV)


class Threads(Job):
    stage = "compile"

    def run(self, meter):
        return int(os.environ["OMP_NUM_THREADS"]), host.threads()


@dataclass(frozen=True, kw_only=True)
class Identify(Job):
    stage = "evaluate"
    fault: str = ""

    def run(self, meter):
        assert sys.stdin.read() == ""  # a library that asks a question does not wait for ever
        if self.fault:
            raise InputError(self.fault)
        return os.getpid()
