"""`qexport data` shows the text as the model will get it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qexport import pipeline
from qexport.cli import embedder
from qexport.cli.output import print_json, print_line
from qexport.cli.progress import show_progress
from qexport.commands.model_source import ModelSource
from qexport.config.loader import load_config
from qexport.execution.session import Options

_SHOWN_DOCUMENTS, _SHOWN_CHARACTERS, _SHOWN_IDS = 3, 600, 24


def data(file: Path, overrides: Sequence[str], options: Options, as_json: bool) -> None:
    config = load_config(file, overrides)
    if ModelSource(config).embeds():
        embedder.data(config, options, as_json)
        return
    with show_progress() as listener:
        shown = pipeline.read_text(config, replace(options, listener=listener))
    if as_json:
        print_json(shown)
        return
    for name in ("calibration", "evaluation", "prompts"):
        if shown[name]:
            _print_documents(name, shown)
    print_line("Sample prompt", "bold")
    print_line(shown["sample_prompt"])
    print_line(f"\nStop tokens: {', '.join(map(str, shown['stop_tokens'])) or 'none'}")


def _print_documents(name: str, shown: dict[str, Any]) -> None:
    documents, fields = shown[name], shown["fields"][name]
    tokens = sum(len(document["ids"]) for document in documents)
    heading = f"{name}: {len(documents):,} documents read, {tokens:,} tokens"
    if windows := shown["windows"].get(name):
        heading += f"; {sum(map(len, windows)):,} are used, in {len(windows):,} windows"
    print_line(heading, "bold")
    print_line(f"Fields used: {', '.join(fields['used']) or 'none (plain text)'}")
    print_line(f"Fields ignored: {', '.join(fields['ignored']) or 'none'}")
    for number, document in enumerate(documents[:_SHOWN_DOCUMENTS], 1):
        text, ids = document["text"], document["ids"]
        print_line(f"\n--- Document {number}, {len(ids):,} tokens", "cyan")
        print_line(text[:_SHOWN_CHARACTERS] + " [...]" * (len(text) > _SHOWN_CHARACTERS))
        print_line(" ".join(map(str, ids[:_SHOWN_IDS])) + " ..." * (len(ids) > _SHOWN_IDS), "dim")
    if len(documents) > _SHOWN_DOCUMENTS:
        print_line(f"\n--- {len(documents) - _SHOWN_DOCUMENTS:,} more; --json has them all", "cyan")
    print_line()
