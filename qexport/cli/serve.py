"""Runs `qexport serve`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qexport.bundle.private import HIDDEN, hidden
from qexport.cli.output import print_line, stderr
from qexport.cli.progress import show_progress
from qexport.commands.embedder.vectors import open_embedder
from qexport.commands.model_source import open_model_source
from qexport.commands.runtimes import Form, check_adapter, open_runtime
from qexport.commands.server.app import Server, listen
from qexport.commands.server.completions import completion_endpoints
from qexport.commands.server.embeddings import embedding_endpoints
from qexport.execution.session import Options


def serve(
    path: Path,
    overrides: Sequence[str],
    options: Options,
    form: Form,
    adapter: str | None,
    address: tuple[str, int],
) -> None:
    model_source = open_model_source(path, overrides)
    model = adapter or hidden(model_source.config.model.id).removeprefix(HIDDEN)
    with listen(*address) as listener, contextlib.ExitStack() as stack:
        with show_progress() as progress:
            options = replace(options, listener=progress)
            if model_source.embeds():
                check_adapter(model_source.config, adapter)
                embedder = stack.enter_context(open_embedder(model_source, options, form))
                endpoints = embedding_endpoints(embedder, model)
            else:
                runtime = stack.enter_context(open_runtime(model_source, options, form, adapter))
                endpoints = completion_endpoints(runtime, model, form != "compiled")
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print_line(f"Serving {model} ({form}) at {url}. Ctrl-C stops it.", "bold", stderr)
        Server(model, endpoints, listener).run()
