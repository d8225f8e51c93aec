"""qexport generate"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qexport.cli.progress import show_progress
from qexport.config.loader import load_config
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.inference import conversation


def generate(
    file: Path, overrides: Sequence[str], options: Options, prompt: str, max_tokens: int
) -> None:
    if not prompt.strip():
        raise InputError("The prompt is empty. Give it in quotes, after the config.")
    config = load_config(file, overrides)
    text = prompt.encode(errors="replace").decode()
    with show_progress() as listener:
        conversation.generate(config, replace(options, listener=listener), text, max_tokens)
    print()
