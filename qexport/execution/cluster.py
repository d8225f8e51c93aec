"""Jobs on Dask distributed. Only a job's description travels; the shared cache has the data."""

import contextlib
import threading
import time
import uuid
from concurrent.futures import Future, InvalidStateError
from typing import Any

from qexport import __version__
from qexport.errors import CompilerError, InputError, QexportError
from qexport.execution import host
from qexport.execution.child import Job, Outcome
from qexport.execution.events import Event, Listener
from qexport.execution.pool import LocalPool

_CONNECT_S, _FIRST_WORKER_S = 10, 120


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                "--scheduler needs Dask. In qexport's folder, run: pip install '.[dask]'"
            ) from None
        try:
            self._client: Any = distributed.Client(
                address, timeout=_CONNECT_S, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"--scheduler: no Dask scheduler answers at {address} ({error}). "
                "Start one with `dask scheduler`, and give its address."
            ) from None
        try:
            self._client.wait_for_workers(1, timeout=_FIRST_WORKER_S)
        except TimeoutError:
            self.close()
            raise InputError(
                f"--scheduler: {address} has no workers. Start one with `dask worker {address}`."
            ) from None

    def submit(self, job: Job, listener: Listener) -> Future[Any]:
        future: Future[Any] = Future()
        key = f"{job.stage}-{uuid.uuid4().hex}"
        remote = self._client.submit(_run_on_worker, _Sealed(job), __version__, key=key)

        def collect() -> None:
            try:
                events, outcome = remote.result()
            except BaseException as error:  # Dask's own failures, cancellation among them
                fault = f"The cluster lost the {job.stage} job ({error!r}). See the workers' logs."
                events, outcome = [], Outcome(error=CompilerError(fault))
            for event in events:
                listener(event)
            with contextlib.suppress(InvalidStateError):
                if outcome.error:
                    future.set_exception(outcome.error)
                else:
                    future.set_result(outcome.value)

        threading.Thread(target=collect, daemon=True).start()
        return future

    def close(self) -> None:
        self._client.close()  # the scheduler cancels the tasks that only this client wanted


class _Sealed:
    """Dask looks inside dataclasses and rebuilds them; it leaves this alone."""

    def __init__(self, job: Job) -> None:
        self.job = job


def _run_on_worker(sealed: _Sealed, version: str) -> tuple[list[Event], Outcome]:
    import distributed

    job = sealed.job
    events: list[Event] = []
    if version != __version__ or not job.log.parent.is_dir():
        fault = (
            f"A Dask worker has qexport {__version__} or cannot see {job.log.parent}. Give every "
            f"worker qexport {version}, and the cache and the model at the same paths as here."
        )
        return events, Outcome(error=InputError(fault))
    worker: Any = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    with contextlib.closing(LocalPool(1, host.memory_limit())) as pool:
        future = pool.submit(job, events.append)
        while not future.done() and task.state != "cancelled":
            time.sleep(0.05)
    try:
        return events, Outcome(future.result())
    except QexportError as error:
        return events, Outcome(error=error)
