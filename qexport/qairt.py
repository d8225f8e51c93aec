"""The releases of Qualcomm's AI Runtime (QAIRT) that qexport is tested with, and their libraries.

A binary loads only in a runtime that is at least as new as its compiler.
"""

import ctypes
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

IN_QUALCOMMS_APPS = "2.50"
# The version of onnxruntime-qnn that holds each release.
PACKAGES = {"2.48": "2.4.0", "2.49": "2.5.0", "2.50": "2.6.0", "2.51": "2.7.0", "2.53": "2.9.0"}
OLDEST, *_, NEWEST = PACKAGES
# After a dialog reset, the releases before this one give wrong text in speculative decoding, and
# can fail in a bundle that has sliding-window caches and several context lengths.
FIXES_RESET = "2.51"
# From this release on, the compiler gets the prefill of some gated delta rules wrong.
BREAKS_DELTA_RULE = "2.53"
# The releases with which a decode step has been seen to switch its experts' weights rightly.
# With 2.53 the compile crashes, although its Genie runs the binaries of 2.50.
SWITCHES_EXPERTS = ("2.50", "2.51")

VERSION = re.compile(r"v?(\d+)\.(\d+)(?:\.\d+)*", re.ASCII)


def release(version: str) -> str:
    """Cut a version such as 2.50.40 down to its release, 2.50."""
    found = VERSION.match(version)
    return f"{int(found[1])}.{int(found[2])}" if found else version


def is_newer(version: str, than: str) -> bool:
    first, second = ([int(n) for n in re.findall(r"\d+", text)[:2]] for text in (version, than))
    return first > second


def install_command(version: str) -> str:
    """Give the command that installs the newest compiler whose binaries this runtime loads."""
    *_, package = (package for held, package in PACKAGES.items() if not is_newer(held, version))
    return f"pip install onnxruntime-qnn=={package}"


def library_path(name: str) -> Path:
    package = find_spec("onnxruntime_qnn")
    assert package and package.origin
    return Path(package.origin).with_name(f"lib{name}.so")


@cache
def library(name: str) -> ctypes.CDLL:
    """Load one of Qualcomm's libraries. Call this in a child process only."""
    return ctypes.CDLL(str(library_path(name)))
