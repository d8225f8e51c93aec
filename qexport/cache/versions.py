"""The versions that results depend on."""

import os
from functools import cache
from importlib import metadata

from qexport import __version__

BUNDLE_FORMAT = 1
# Raise it with any change to what a stage computes or stores: every older entry then misses.
CACHE_FORMAT = 2

AIHUB_QAIRT_VARIABLE = "QEXPORT_AIHUB_QAIRT"
_AIHUB_QAIRT = "2.51"  # the local compiler's, so that both backends need the same runtime

_PACKAGES = (
    "torch",
    "torchao",
    "transformers",
    "onnx",
    "onnxruntime",
    "onnxruntime-qnn",
    "qai-hub",
)


@cache
def package_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def qairt_version() -> str | None:
    try:
        from onnxruntime_qnn.build_and_package_info import qnn_version  # loads no native code
    except ImportError:
        return None
    return str(qnn_version)


def aihub_qairt_version() -> str:
    """The QAIRT that AI Hub is asked for. The service retires versions, so a user can change it."""
    return os.environ.get(AIHUB_QAIRT_VARIABLE, "").strip() or _AIHUB_QAIRT


def all_versions() -> dict[str, str | None]:
    return {"qexport": __version__} | {name: package_version(name) for name in _PACKAGES}
