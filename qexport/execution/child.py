"""Runs a job in a child process, whose noise goes to a log and whose crash is a message.

All heavy work is done this way. The parent never imports torch or Qualcomm's libraries, and a
job's memory is given back when its child ends.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import qexport
from qexport.cache.code import sources
from qexport.cache.versions import fingerprint
from qexport.errors import CompilerError, InputError, QexportError
from qexport.execution import host, worker
from qexport.execution.events import Listener
from qexport.execution.redact import redact
from qexport.execution.task import Job, Result, WarmUp
from qexport.execution.worker import Outcome
from qexport.qnn.failures import diagnose

_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",  # model/products.py uses it where torch has one thread too
    "GOMP_SPINCOUNT": "20000",  # idle threads that spin for long starve each other on a busy host
}


class Child:
    def __init__(
        self, log: Path, unset: Collection[str] = (), warm_up: WarmUp | None = None
    ) -> None:
        """`unset` names environment variables that the child is not to inherit."""
        self._log_file = log
        inherited = {name: value for name, value in os.environ.items() if name not in unset}
        threads = str(host.threads())
        defaults = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, **_ENVIRONMENT}
        # The child must be this very qexport, installed or not, whatever its working directory has.
        home = str(Path(qexport.__file__).parent.parent)
        start = f"import sys; sys.path.append({home!r}); import {worker.__name__} as w; w.main()"
        # The child closes its end of this pipe once it has warmed up.
        self._warming, *passed = os.pipe() if warm_up else (-1,)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start, str(os.getpid()), *map(str, passed)],
            pass_fds=passed,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=defaults | inherited,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
        )
        self._stage = warm_up.stage if warm_up else ""
        self._tail: deque[str] = deque(maxlen=200)
        self._logger = threading.Thread(target=self._log, daemon=True)
        self._logger.start()
        self._send(fingerprint(sources()))
        if warm_up:
            os.close(*passed)
            self._send(warm_up)

    def wait_until_warm(self) -> None:
        """Or until it has ended. Call it once, on a child that was given a warm-up."""
        with open(self._warming, "rb") as pipe:
            pipe.read()

    def is_alive(self) -> bool:
        return self._process.returncode is None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """End the child, and wait until it is gone."""
        assert self._process.stdin and self._process.stdout
        self._process.kill()
        self._process.wait()
        self._logger.join()
        self._process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def run(self, job: Job[Result], listener: Listener) -> Result:
        """Pass the job's events on, and return its result or raise its error.

        After a result the child waits for another job. After an error it is closed.
        """
        process, error = self._process, None
        assert process.stdout
        self._stage = job.stage
        try:
            # The pipe joins this process to its own child; nothing stored is ever unpickled.
            self._send(job)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                while not isinstance(message := pickle.load(process.stdout), Outcome):
                    listener(message)
                if (error := message.error) is None:
                    return cast(Result, message.value)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        except BaseException:
            self.close()
            raise
        self.close()
        raise self._failure(job, error)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # its answer, or the lack of one, will say why
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as output:
            while chunk := output.readlines(1):
                self._tail.append(line := redact(chunk[0].decode(errors="replace")))
                with (
                    contextlib.suppress(OSError),
                    self._log_file.open("a", encoding="utf-8") as log,
                ):
                    log.write(f"[{self._stage} {self._process.pid}] {line}")

    def _failure(self, job: Job[Any], error: QexportError | None) -> QexportError:
        code = self._process.returncode
        kind: type[QexportError] = CompilerError if job.native else QexportError
        if error is not None and error.exit_code != QexportError.exit_code:
            kind = InputError if isinstance(error, InputError) else type(error)
        if kind is InputError:
            return InputError(redact(str(error)))
        if error is None:
            ending = f"signal: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            error = kind(f"The {job.stage} process ended with {ending}.")
        text = str(error)
        if job.native:
            text = diagnose(text, list(self._tail))
        elif "signal: Killed" in text:
            text += " That usually means too little memory: set --max-memory to what is free."
        return kind(redact(f"{text}\nLog: {self._log_file}"))
