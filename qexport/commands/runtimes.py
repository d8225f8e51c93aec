"""Opens the runtime that a command asks for: the float, the simulated or the compiled model."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

from qexport import host
from qexport.commands.model_source import ModelSource
from qexport.config.schema import Config
from qexport.config.section import not_one_of
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.plan.planner import GENERATES_NO_TEXT
from qexport.runtime.interface import Runtime

Form = Literal["float", "simulated", "compiled"]


def check_adapter(config: Config, adapter: str | None) -> None:
    names = config.model.adapters
    if adapter is not None and adapter not in names:
        fault = not_one_of(adapter, names) if names else "the config has no model.adapters"
        raise InputError(f"--adapter: {fault}.")


def prepare_torch() -> None:
    """Call this before torch is imported."""
    for name, value in {"TRANSFORMERS_VERBOSITY": "error", **host.SHORT_SPINS}.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def open_runtime(
    model_source: ModelSource, options: Options, form: Form, adapter: str | None = None
) -> Iterator[Runtime]:
    check_adapter(model_source.config, adapter)
    if model_source.manifest and model_source.embeds():
        raise InputError(GENERATES_NO_TEXT)
    prepare_torch()
    if form == "compiled":
        from qexport.commands.compiled import open_compiled

        with open_compiled(model_source, options, adapter) as runtime:
            yield runtime
    else:
        from qexport.commands.simulated import open_simulated

        with open_simulated(model_source, options, form == "simulated", adapter) as simulated:
            yield simulated
