"""Runs `qexport serve`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qexport.bundle.private import HIDDEN, hidden
from qexport.cli.output import print_line, stderr
from qexport.cli.progress import show_progress
from qexport.commands.generator import Form, open_speaker
from qexport.commands.model_source import open_subject
from qexport.commands.server.app import Server, listen
from qexport.execution.session import Options


def serve(
    path: Path,
    overrides: Sequence[str],
    options: Options,
    form: Form,
    adapter: str | None,
    address: tuple[str, int],
) -> None:
    subject = open_subject(path, overrides)
    model = adapter or hidden(subject.config.model.id).removeprefix(HIDDEN)
    with listen(*address) as listener, contextlib.ExitStack() as stack:
        with show_progress() as progress:
            options = replace(options, listener=progress)
            speaker = stack.enter_context(open_speaker(subject, options, form, adapter))
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print_line(f"Serving {model} ({form}) at {url}. Ctrl-C stops it.", "bold", stderr)
        Server(speaker, model, form != "compiled", listener).run()
