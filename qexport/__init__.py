"""Take a Hugging Face LLM to Qualcomm's NPU. `run` and `load_config` are the public interface."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qexport.config.loader import load_config
    from qexport.pipeline import run

__all__ = ["load_config", "run"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on use, so that `qexport --help` and child processes start at once.
    if name == "load_config":
        from qexport.config.loader import load_config

        return load_config
    if name == "run":
        from qexport.pipeline import run

        return run
    raise AttributeError(f"module 'qexport' has no attribute {name!r}")
