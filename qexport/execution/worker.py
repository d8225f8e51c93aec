"""The child's side of a job: read it from standard input, answer on standard output."""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass

from qexport.cache.code import sources
from qexport.cache.versions import differences, fingerprint
from qexport.cache.watch import changed
from qexport.errors import QexportError, explain
from qexport.execution.events import Meter, Span
from qexport.execution.task import WarmUp

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Outcome:
    value: object = None
    error: QexportError | None = None


def main() -> None:
    started = time.time() - time.process_time()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(sys.argv[1]):
            return  # the parent died before that took effect
    faulthandler.enable()
    # Libraries print to descriptor 1, so the answers move elsewhere and 1 joins the log.
    channel, sending = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def send(message: object) -> None:
        with sending:
            pickle.dump(message, channel)
            channel.flush()

    try:
        gc.set_threshold(200_000)  # importing torch makes a million objects, and no garbage
        if differing := differences(pickle.load(sys.stdin.buffer), fingerprint(sources())):
            raise changed(f"The installed code ({differing})")
        job = pickle.load(sys.stdin.buffer)
        send(Span(job.stage, started, time.time(), time.process_time(), 0))
        meter = Meter(send, in_child=True)
        if isinstance(job, WarmUp):
            with meter.stage(job.stage):
                job.run(meter)
            os.close(int(sys.argv[2]))
            job = pickle.load(sys.stdin.buffer)
        if sys.platform == "linux" and not job.native:
            # Reuse freed tensors' pages; glibc's default returns and faults them in for every op.
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        outcome = Outcome(job.run(meter))
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(error=explain(error))
    send(outcome)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # the native libraries take seconds to unload, and sometimes crash doing it
