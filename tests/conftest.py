import copy
import functools
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import Future

import pytest

# Test processes run side by side, and the tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.pop("GITHUB_STEP_SUMMARY", None)
# The emulator's threads spin on every core that they may use, so each test process gets its own.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

import qexport
from qexport.execution import session
from qexport.execution.events import Meter
from qexport.execution.pool import LocalPool
from qexport.quantize import layerwise
from qexport.stages import sample
from qexport.stages.compile import CompileTask
from tests import forked, tiny

CONFIG = """\
model: {id: model}
calibration: {tokens: 1024, sequence_length: 64}
evaluation: {tokens: 256, sequence_length: 64, max_kl: 5}
target: {soc: SM8750, context_length: 64, prefill_length: 16}
"""


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        runs_natively = item.path.parent.name in ("qnn", "lower") or "smollm" in item.path.name
        if runs_natively or "probed_cache" in item.fixturenames:  # every project has probed it
            item.add_marker(pytest.mark.compiler)
    items.sort(key=lambda item: item.path.name != "test_smollm.py")  # the longest starts first


def pytest_sessionfinish():
    gc.unfreeze()  # or triton, which torch imports, reports the frozen objects as leaks


class InlinePool(LocalPool):
    """Runs torch's jobs in the test's process, which has imported it already. Qualcomm's libraries
    still get a process of their own."""

    def submit(self, job, log, listener):
        future, task = Future(), getattr(job, "task", None)
        if isinstance(task, CompileTask) and task.backend == "local":
            return self._compile(job, log, listener)
        if job.native or getattr(task, "backend", None):
            return super().submit(job, log, listener)
        try:
            future.set_result(job.run(Meter(listener)))
        except Exception as error:
            future.set_exception(error)
        return future

    def _compile(self, job, log, listener):
        done = forked.run(job)
        if error := done.exception():
            # Only a real child words the error as a user sees it. It must fail there too.
            done = super().submit(job, log, listener)
            if not done.exception():
                pytest.fail(f"A compile failed with {error!r}, and then succeeded.")
        else:
            for event in done.result():
                listener(event)
        return done


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "client.ini"))


@pytest.fixture(autouse=True)
def _quick_collections():
    """A run collects garbage after each layer. Spare it the libraries' objects, as a child does."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's tiny model on disk. Do not change it: copy it."""

    @functools.cache
    def saved(family="llama", **changes):
        return tiny.save(tiny.make_model(family, **changes), tmp_path_factory.mktemp(family))

    return saved


class Project:
    """A config, a cache and an output in one temporary folder."""

    def __init__(self, folder, model):
        self.folder, self.cache, self.output = folder, folder / "cache", folder / "out" / "tiny"
        self.file = folder / "tiny.yaml"
        self.file.write_text(CONFIG.replace("id: model", f"id: '{model}'"))

    def config(self, *overrides):
        return qexport.load_config(self.file, [f"output={self.output}", *overrides])

    def run(self, *overrides, **options):
        return qexport.run(self.config(*overrides), **options)

    def start(self, *arguments, env=None):
        """The real command, with real child processes."""
        return subprocess.Popen(
            [sys.executable, "-m", "qexport", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def cli(self, *arguments, env=None, stdin=""):
        process = self.start(*arguments, env=env)
        stdout, stderr = process.communicate(stdin)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def binaries(self, folder=None):
        return {file.name: file.read_bytes() for file in (folder or self.output).glob("*.bin")}


@pytest.fixture(scope="session")
def probed_cache(tmp_path_factory, checkpoint):
    """A cache that holds the compiler's probe for the default chip, and nothing else."""
    project = Project(tmp_path_factory.mktemp("probed"), checkpoint())
    project.run(until="plan", cache_dir=project.cache)
    return project.cache


@pytest.fixture(scope="session")
def export_once():
    """Tracing is most of a tiny run's time, and many tests trace the same model."""
    real, traced = layerwise.export_blocks, {}

    def export_blocks(spec, recipe):
        key = repr(spec), recipe.rotate, recipe.kv_cache.width
        if key not in traced:
            traced[key] = real(spec, recipe)
        return copy.deepcopy(traced[key])

    export_blocks.real = real
    return export_blocks


@pytest.fixture
def project(tmp_path, checkpoint, probed_cache, export_once, monkeypatch):
    monkeypatch.setattr(session, "LocalPool", InlinePool)
    monkeypatch.setattr(layerwise, "export_blocks", export_once)
    monkeypatch.setattr(sample, "_MOST_TOKENS", 8)  # a random model never stops by itself
    shutil.copytree(probed_cache / "entries", tmp_path / "cache" / "entries")
    return Project(tmp_path, checkpoint())
