"""Take a Hugging Face LLM to Qualcomm's NPU. `run` and `load_config` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qexport.config.loader import load_config
    from qexport.pipeline import run

__all__ = ["load_config", "run"]
__version__ = "0.1.0"

_HOMES = {"load_config": "qexport.config.loader", "run": "qexport.pipeline"}


def __getattr__(name: str) -> Any:
    # Imported on use, so that `qexport --help` and child processes start at once.
    if name not in _HOMES:
        raise AttributeError(f"module 'qexport' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
