"""The versions that results depend on."""

from functools import cache
from importlib import metadata

from qexport import __version__

BUNDLE_FORMAT = 1
# Raise it with any change to what a stage computes or stores: every older entry then misses.
CACHE_FORMAT = 2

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


def all_versions() -> dict[str, str | None]:
    return {"qexport": __version__} | {name: package_version(name) for name in _PACKAGES}
