"""Runs `qexport tune`."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from qexport.bundle.reports import TUNING, write_beside
from qexport.cli import embedder, output
from qexport.cli.destinations import unclaimed_output
from qexport.cli.progress import show_progress
from qexport.commands.model_source import ModelSource
from qexport.commands.tune.search import Search
from qexport.commands.tune.trial import Trial
from qexport.commands.tune.winner import check_destination, write_config
from qexport.config.loader import load_config
from qexport.errors import QualityError
from qexport.execution.events import Event, Listener, Notice
from qexport.execution.session import Options
from qexport.report import tables


def tune(
    file: Path, overrides: Sequence[str], options: Options, destination: Path | None, as_json: bool
) -> None:
    config, file = load_config(file, overrides), file.expanduser()
    destination = (destination or file.with_name(f"{file.stem}-tuned.yaml")).expanduser()
    check_destination(destination, file)
    suffix = destination.stem.removeprefix(f"{file.stem}-")
    wanted = config.output.with_name(f"{config.output.name}-{suffix}")
    bundle = unclaimed_output(wanted, destination, config.evaluation.baseline)
    if ModelSource(config).embeds():
        embedder.tune(config, options, file, destination, bundle, as_json)
        return
    console, warned = output.stderr if as_json else output.stdout, set[str]()

    @contextlib.contextmanager
    def watching() -> Iterator[Listener]:
        def once(event: Event) -> None:  # every candidate has the same warnings
            if not isinstance(event, Notice) or event.text not in warned:
                listener(event)
            warned.update([event.text] if isinstance(event, Notice) else ())

        with show_progress() as listener:
            yield once

    search, candidates = Search(config, options, watching), []
    for trial in search.run():
        candidates.append(trial.candidate())
        header, *rows = tables.candidates(candidates)
        cells = (f"{name}: {cell}" for name, cell in zip(header, rows[-1], strict=True))
        output.print_line("; ".join(cells), console=console)

    shown = search.chosen or min(search.trials, key=_distance)
    position = next(n for n, trial in enumerate(search.trials) if trial is shown)
    candidates[position] = replace(candidates[position], chosen=bool(search.chosen))
    page = write_beside(config.output, TUNING, replace(shown.report, candidates=candidates))
    if search.chosen:
        check_destination(destination, file)  # it may have been edited during the search
        write_config(search.chosen.config.model_copy(update={"output": bundle}), destination)
    output.print_table(tables.candidates(candidates), console)
    if as_json:
        listed = list(map(asdict, candidates))
        chosen = (
            listed[position] | {"config": str(destination.absolute())} if search.chosen else None
        )
        output.print_json({"candidates": listed, "chosen": chosen, "page": str(page)})
    if not search.chosen:
        raise QualityError(
            f"No recipe passes, not even with 8-bit weights. The nearest miss is candidate "
            f"{position + 1}. {shown.failure}\n`qexport explain CONFIG` shows the cause.\n"
            f"Report: {page}"
        )
    share = candidates[position].bytes_per_token / candidates[0].bytes_per_token
    lines = (
        f"\nCandidate {position + 1} reads {share:.2f} times candidate 1's bytes per token.",
        f"Report: {page}",
        f"Its bundle will go to {os.path.relpath(bundle)}.",
        f"Wrote {destination}. Next: qexport run {shlex.quote(str(destination))}",
    )
    output.print_line("\n".join(lines), console=console)


def _distance(trial: Trial) -> tuple[int, int, float]:
    """Order the trials that failed by how near they came."""
    found = trial.candidate()
    return len(found.failed), -(found.task.quantized_correct if found.task else 0), found.kl or 0
