"""What this machine or container really has, and whether Qualcomm's compiler runs on it."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from qexport.errors import InputError

_MAX_THREADS = 16  # a window's matrices are too small to keep more busy
_MAX_WINDOWS = 4
_GLIBC = (2, 35)
_NEEDS_POSIX = (
    "qexport needs Linux or macOS, with either backend: it relies on POSIX locks, links, signals "
    "and resource limits. On Windows, run it in WSL 2 or in its Docker image."
)
_LIBRARY = "libatomic.so.1"  # the one that neither the wheel nor a slim system has


def _cgroup_values(root: Path, controller: str, *names: str) -> Iterator[list[str]]:
    """The words of the named files, for this process's cgroup and each above it (v1 and v2)."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            try:
                yield [w for name in names for w in (mount / folder / name).read_text().split()]
            except OSError:
                continue


def memory_limit(root: Path = Path("/")) -> int:
    limits = [
        int(words[0])
        for name in ("memory.max", "memory.limit_in_bytes")
        for words in _cgroup_values(root, "memory", name)
        if words[0].isdigit()
    ]
    return min([psutil.virtual_memory().total, *limits])


def cpu_limit(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        math.ceil(int(quota) / int(period))
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
        for quota, period in _cgroup_values(root, "cpu", *names)
        if quota.isdigit()
    ]
    return min([allowed or 1, *quotas])


def threads() -> int:
    """For torch: real cores within the quota, since a core's second thread only gets in the way."""
    return min(cpu_limit(), psutil.cpu_count(logical=False) or _MAX_THREADS, _MAX_THREADS)


def windows_at_once(threads: int) -> int:
    """They share the threads evenly, and each has its activations in memory."""
    return max(count for count in range(1, _MAX_WINDOWS + 1) if threads % count == 0)


def require_posix() -> None:
    """Refuse native Windows. Call it before importing anything that Windows lacks."""
    if platform.system() == "Windows":
        raise InputError(_NEEDS_POSIX)


def compiler_problem() -> str | None:
    """Why the local compiler cannot run here, with the ways out."""
    system, machine = platform.system(), platform.machine()
    library, version = platform.libc_ver()
    if system == "Windows":
        return _NEEDS_POSIX
    if (system, machine) != ("Linux", "x86_64"):
        found = f"{system} on {machine}"
    elif library != "glibc" or tuple(int(part) for part in version.split(".")[:2]) < _GLIBC:
        found = f"Linux with {library or 'another C library'} {version}".strip()
    else:
        return _missing_library()
    return (
        f"Qualcomm's compiler needs x86-64 Linux with glibc {_GLIBC[0]}.{_GLIBC[1]} or newer, and "
        f"this is {found}. Use qexport's Docker image with --platform linux/amd64, or compile on "
        "Qualcomm AI Hub with target.backend: aihub."
    )


def _missing_library() -> str | None:
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return (
            f"Qualcomm's compiler needs {_LIBRARY}, which this system lacks. Install it (Debian "
            "and Ubuntu: libatomic1), use qexport's Docker image, or set target.backend: aihub."
        )
    return None
