"""Pruning counts all that the cache holds, and works where nothing can be created."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from qexport.cache import upkeep
from qexport.cache.store import Cache, Entry

LOG = "logs/20250115-093000-0a1b2c.log"

# Run in a mount namespace of its own, on a small file system that it fills with empty files.
OUT_OF_INODES = """
import contextlib, itertools, shutil, sys
from pathlib import Path
from qexport.cache import upkeep
from qexport.cache.store import Cache

disk, beside_a_run = Path(sys.argv[1]), sys.argv[2] == "True"
root = disk / "cache"
with Cache(root) as cache:
    for name in ("idle", "busy"):
        with cache.entry(name).writing() as folder:
            (folder / "data").write_bytes(b"data")
with Cache(root) as running:
    if beside_a_run:
        entry = running.entry("busy")
    else:  # as in a cache of which only the entries were copied
        shutil.rmtree(root / "locks")
        shutil.rmtree(root / "digests")
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (disk / str(number)).touch()
    upkeep.prune(root, 0, None)
    print([group.name for group in upkeep.list_groups(root)], beside_a_run and entry.is_whole())
"""


def fill(root, name, days_old=0):
    with Cache(root) as cache, cache.entry(name).locked(), cache.entry(name).writing() as folder:
        (folder / "data").write_bytes(os.urandom(200_000))
    age(root / "entries" / name, days_old)


def age(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)


def litter(root, *names, days_old=0):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.urandom(64))
        age(root / name, days_old)


def du(root):
    lines = subprocess.check_output(["du", "-sk", *root.iterdir()], text=True).splitlines()
    return sum(int(line.split()[0]) for line in lines) << 10


def files(root):
    return {str(file.relative_to(root)) for file in root.rglob("*") if file.is_file()}


def test_the_total_and_the_limit_are_those_of_du(tmp_path):
    fill(tmp_path, "recent")
    own_digests = files(tmp_path / "digests")
    for name in own_digests:
        age(tmp_path / "digests" / name, 9)
    limit = du(tmp_path) + 100_000
    litter(tmp_path, *(f"digests/{n:064x}" for n in range(200)), LOG, days_old=3)
    litter(tmp_path, "locks/killed.1.lease")
    assert upkeep.total_bytes(tmp_path) == pytest.approx(du(tmp_path), abs=8192)
    assert du(tmp_path) > limit

    assert upkeep.prune(tmp_path, limit, None) == []
    assert du(tmp_path) <= limit
    assert Entry(tmp_path, "recent").exists()
    assert own_digests < files(tmp_path / "digests")


def test_a_limit_of_zero_leaves_only_what_is_not_the_caches(tmp_path):
    fill(tmp_path, "done")
    litter(tmp_path, "entries/killed/result.partial/data", "locks/failed.build", LOG)
    litter(tmp_path, "digests/abc", "mine/notes.txt", "logs/train.log")
    (tmp_path / "entries/killed/link").symlink_to(tmp_path / "mine")
    upkeep.prune(tmp_path, 0, None)
    assert files(tmp_path) == {"locks/prune", "mine/notes.txt", "logs/train.log"}


def test_a_running_export_keeps_its_log_its_lease_and_its_unfinished_entry(tmp_path):
    litter(tmp_path, LOG)
    litter(tmp_path, "logs/20250101-080000-00ff00.log", days_old=2)
    with Cache(tmp_path) as running:
        entry = running.entry("new")
        upkeep.prune(tmp_path, 0, None)  # it has a lease, and no folder yet
        with entry.writing() as folder:
            (folder / "data").write_text("data")
            upkeep.prune(tmp_path, 0, None)
        assert entry.is_whole()
    assert {f"logs/{name}" for name in files(tmp_path / "logs")} == {LOG}


@pytest.mark.parametrize(("beside_a_run", "left"), [(True, "['busy'] True"), (False, "[] False")])
def test_a_disk_without_inodes(tmp_path, beside_a_run, left):
    mount = 'mount -t tmpfs -o nr_inodes=64 tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this system lets no user mount a file system")
    command = [*on_small_disk, sys.executable, "-c", OUT_OF_INODES, tmp_path, str(beside_a_run)]
    assert subprocess.check_output(command, text=True).strip() == left
