"""Runs `qexport embed`."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qexport.cli.output import print_json, print_note
from qexport.cli.progress import show_progress
from qexport.cli.streams import piped_lines
from qexport.commands.embedder.vectors import open_embedder
from qexport.commands.model_source import open_model_source
from qexport.commands.runtimes import Form
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.text.embedder import Kind


def embed(
    path: Path,
    given: Sequence[str],
    kind: Kind,
    overrides: Sequence[str],
    options: Options,
    form: Form,
    as_json: bool,
) -> None:
    model_source = open_model_source(path, overrides)
    # An empty line is kept and refused, since leaving it out would shift the vectors after it.
    if not (given := given or [line.rstrip("\r\n") for line in piped_lines()]):
        raise InputError("There is no text to embed. Give some after the config, or pipe lines in.")
    with contextlib.ExitStack() as stack:
        with show_progress() as listener:
            options = replace(options, listener=listener)
            embedder = stack.enter_context(open_embedder(model_source, options, form))
        texts = [embedder.reader.tokenize(text, kind) for text in given]
        vectors = embedder.embed(texts)
    if cut := [number for number, text in enumerate(texts, 1) if text.cut_tokens]:
        others = f", and so were {len(cut) - 1:,} later texts" * (len(cut) > 1)
        warning = f"Text {cut[0]:,} was cut after {embedder.reader.format.length:,} tokens{others}."
        print_note("Warning", warning, "bold yellow")
    if as_json:
        counts = {
            "tokens": [len(t.ids) for t in texts],
            "cut_tokens": [t.cut_tokens for t in texts],
        }
        print_json({"embeddings": vectors} | counts)
    else:
        print("\n".join(json.dumps([round(x, 7) for x in vector]) for vector in vectors))
