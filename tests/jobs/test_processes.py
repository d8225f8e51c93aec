"""Real processes: killed, interrupted, concurrent, out of disk, and on a cluster."""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from qexport.execution.child import Job
from qexport.execution.pool import LocalPool

QUICK = ["evaluation.tokens=0", "target.verify=false", "target.splits=2"]


def flags(overrides):
    return [f"--set={override}" for override in overrides]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def assert_ended(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_until(lambda: not any(map(alive, processes)), 10)


def by_stage(stdout):
    return {stage["name"]: stage for stage in json.loads(stdout)["stages"]}


def test_stopped_again_and_again_it_resumes_to_the_same_bytes(project, checkpoint):
    model = checkpoint(num_hidden_layers=10)
    settings = [f"model.id={model}", "quantizer.preset=w4a16-block", *QUICK]
    command = ["run", project.file, "--json", "--jobs=1", *flags(settings)]
    for number, finished, code in (
        (signal.SIGKILL, "quantize-*/block-2", -9),
        (signal.SIGTERM, "quantize-*/block-5", 143),
        (signal.SIGINT, "compile-*/result", 130),
    ):
        process = project.start(*command)
        wait_until(lambda pattern=finished: any(project.cache.glob(f"entries/{pattern}")))
        children = wait_until(psutil.Process(process.pid).children)
        process.send_signal(number)
        _, stderr = process.communicate()
        assert process.returncode == code
        assert code < 0 or ("to resume" in stderr and "Traceback" not in stderr)
        assert_ended(children)
        assert not project.output.exists()
        if number == signal.SIGTERM:
            assert "calibrate: 0/" not in stderr  # it went on from where the first was killed

    stages = by_stage(project.cli(*command).stdout)
    assert stages["calibrate"]["cached"]
    assert (stages["compile"]["items"], stages["compile"]["items_cached"]) == (4, 2)
    elsewhere = project.folder / "another place"
    project.run(*settings, f"output={elsewhere / 'out'}", cache_dir=elsewhere / "cache")
    assert project.binaries() == project.binaries(elsewhere / "out") != {}


def test_concurrent_runs_do_each_piece_of_work_once(project):
    processes = [
        project.start("run", project.file, "--json", "--set=target.splits=2", f"--set=output={n}")
        for n in range(2)
    ]
    while any(process.poll() is None for process in processes) and not any(
        project.folder.glob("[01]")
    ):
        if any(project.cache.glob("entries/lower-*")):
            assert "Removed 0" in project.cli("cache", "prune", "--max-size=0").stdout
            break
        time.sleep(0.05)
    reports = [by_stage(process.communicate()[0]) for process in processes]
    for name in ("load", "calibrate", "evaluate", "lower", "compile", "verify"):
        done = sum(report[name]["items"] - report[name]["items_cached"] for report in reports)
        assert done == reports[0][name]["items"], name
    assert project.binaries(project.folder / "0") == project.binaries(project.folder / "1") != {}


@pytest.mark.parametrize("change", ["quantizer.rotate=false", "target.soc=SM8650"])
def test_a_full_disk_is_said_and_loses_nothing(project, change):
    """It fills while calibrating, or while the compiler writes."""
    project.run(*QUICK)
    before = project.binaries()
    process = project.start("run", project.file, *flags([*QUICK, change]))
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    _, stderr = process.communicate()
    assert (process.returncode, "disk is full" in stderr, "Traceback" in stderr) == (2, True, False)
    assert project.binaries() == before
    assert all(stage.cached for stage in project.run(*QUICK).stages)


def nap(meter):
    start = time.time()
    time.sleep(1)
    return start, time.time()


def crash(meter):
    print("token hf_abcdefghijklmnopqrstuvwxyz0123 and s3cret-value", flush=True)
    signal.raise_signal(signal.SIGSEGV)


@pytest.mark.parametrize(("memory", "overlap"), [(4, True), (6, False)])
def test_jobs_run_side_by_side_only_within_the_budget(tmp_path, memory, overlap):
    job = Job(f"{__name__}:nap", (), "compile", tmp_path / "log", memory)
    with contextlib.closing(LocalPool(jobs=2, memory=10)) as pool:
        futures = [pool.submit(job, lambda event: None) for _ in range(2)]
        first, second = sorted(future.result() for future in futures)
    assert (second[0] < first[1]) == overlap


def test_a_crash_is_a_message_and_a_log_without_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret-value")
    job = Job(f"{__name__}:crash", (), "compile", tmp_path / "log", native=True)
    with contextlib.closing(LocalPool(1, 1)) as pool:
        error = pool.submit(job, lambda event: None).exception()
    assert (error.exit_code, "Segmentation fault" in str(error)) == (4, True)
    assert "token *** and ***" in (tmp_path / "log").read_text()


@pytest.fixture
def cluster(tmp_path):
    def dask(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host=127.0.0.1", "--no-dashboard"]
        return psutil.Popen(
            [*command, "--dashboard-address=127.0.0.1:0"], stderr=subprocess.DEVNULL
        )

    file = tmp_path / "scheduler.json"
    processes = [dask("scheduler", "--port=0", f"--scheduler-file={file}")]
    try:
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        processes += [dask("worker", address, "--nthreads=1", "--no-nanny") for _ in range(2)]
        yield address, processes[1:]
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()


def test_a_cluster_survives_a_killed_worker_and_equals_a_local_run(project, cluster):
    address, workers = cluster
    settings = [*QUICK, "target.soc=[SM8650, SM8750]"]
    process = project.start("run", project.file, f"--scheduler={address}", *flags(settings))

    def compiling():
        assert process.poll() is None, process.communicate()
        for worker in workers:
            for child in worker.children():
                with contextlib.suppress(psutil.Error):
                    if "/lower-" in child.cwd():  # the compiler works from there
                        return worker, child

    worker, child = wait_until(compiling)
    worker.kill()
    assert_ended([child])
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr

    local = project.folder / "local"
    project.run(*settings, f"output={local}", use_cache=False)
    for soc in ("SM8650", "SM8750"):
        assert project.binaries(project.output / soc) == project.binaries(local / soc) != {}
