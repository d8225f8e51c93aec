"""Reads what the compiler recorded in a context binary, without loading Qualcomm's libraries."""

import re
from pathlib import Path

from qexport.errors import InputError
from qexport.qnn.socs import Soc, wrong_arch

# A binary holds the compiler's settings as text: `...;min_arch=79;...`.
_ARCH = re.compile(rb";min_arch=(\d+);")


def built_arch(binary: Path) -> int | None:
    """The HTP generation that a small binary was built for, if it says."""
    found = _ARCH.search(binary.read_bytes())
    return int(found[1]) if found else None


def check_arch(binary: Path, soc: Soc) -> None:
    """The compiler takes only `soc_model`, so nothing else holds a chip's `htp_arch` to it."""
    if (arch := built_arch(binary)) and arch != soc.htp_arch:
        raise InputError(wrong_arch(soc, arch))
