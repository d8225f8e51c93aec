"""Keeps the bundle of one config from replacing that of another."""

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path

from qexport.config.loader import load_config
from qexport.config.schema import Config
from qexport.errors import InputError


def refuse_shared_output(config: Config, earlier: Mapping[Path, Config]) -> None:
    """Refuse an output that is, holds or lies inside that of another config of the same run."""
    for file, other in earlier.items():
        first, second = other.output.resolve(), config.output.resolve()
        if first.is_relative_to(second) or second.is_relative_to(first):
            place = "too" if first == second else f"and this config to {config.output}"
            raise InputError(
                f"output: {file} writes to {other.output} {place}. Give each a folder of its own."
            )


def unclaimed_output(wanted: Path, file: Path, baseline: str | None = None) -> Path:
    """Choose `output` for a config that is about to be written to `file`.

    That is `wanted`, with a number if the folder holds something already, is a baseline, or is
    named by another config beside `file`. A config that is written again keeps its own folder.
    """
    others = [path for path in file.parent.glob("*.y*ml") if path.name != file.name]
    claimed = {Path(baseline).resolve()} if baseline else set()
    claimed |= {folder for other in others for folder in _folders_of(other)}
    previous = _folders_of(file)[:1]

    def is_free(folder: Path) -> bool:
        is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        is_claimed = any(path.is_relative_to(folder) for path in claimed)
        return not is_claimed and (is_empty or folder in previous)

    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if is_free(path.resolve()))


def _folders_of(file: Path) -> list[Path]:
    """Give a config's output and then its baseline; nothing for a file that is no config."""
    with contextlib.suppress(InputError):
        config = load_config(file)
        return [
            Path(path).resolve() for path in (config.output, config.evaluation.baseline) if path
        ]
    return []
