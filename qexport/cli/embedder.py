"""Prints what `plan`, `data` and `tune` find for an embedding model."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path

from qexport.bundle.reports import TUNING, write_beside
from qexport.cli import output
from qexport.cli.output import print_json, print_line, print_note, print_table
from qexport.cli.progress import show_progress
from qexport.commands.embedder.search import EmbedderTrial, search
from qexport.commands.tune.winner import check_destination, write_config
from qexport.config.schema import Config
from qexport.errors import InputError, QualityError
from qexport.execution.session import Options
from qexport.pipeline import session_for
from qexport.plan.embedder import plan_embedder
from qexport.plan.planner import locate_model
from qexport.report.tables import embedder_lines
from qexport.stages.embedder.load import RetrievalTextsTask
from qexport.stages.embedder.pipeline import open_pipeline
from qexport.units import size

_SHOWN_TEXTS, _SHOWN_CHARACTERS = 3, 300


def plan(config: Config, options: Options, as_json: bool) -> None:
    made = plan_embedder(config, locate_model(config), options.memory)
    model_type, preset = made.spec.body.model_type, made.config.quantizer.preset
    targets = [
        {"soc": t.soc.id, "htp_arch": f"v{t.soc.htp_arch}", "output": str(t.output)}
        | dict.fromkeys(("bundle_bytes", "device_memory_bytes"), made.bundle_bytes)
        for t in made.targets
    ]
    warnings = made.warnings
    if not made.all_faults:
        with session_for(config, options) as session:
            open_pipeline(session, config, made.repository).targets.raise_failures()
            warnings = [*warnings, *session.ensure(RetrievalTextsTask.of(made)).texts.warnings]
    if as_json:
        described = {"model": config.model.id, "model_type": model_type, "preset": preset}
        print_json(
            described
            | {"embedder": asdict(made.summary), "targets": targets, "qairt": made.qairt}
            | {"bundle_bytes": made.bundle_bytes, "least_host_memory_bytes": made.least_memory}
            | {"warnings": warnings, "violations": made.all_faults}
        )
    elif not made.faults:
        print_line(f"{config.model.id} ({model_type}), {preset}", "bold")
        rows = [[f"{t['soc']} ({t['htp_arch']})", *[size(made.bundle_bytes)] * 2] for t in targets]
        print_table([["SoC", "Bundle", "Device memory"], *rows])
        print_line("\n".join(embedder_lines(made.summary)))
        print_line(f"Host memory: at least {size(made.least_memory)}")
    for warning in warnings:
        print_note("Warning", warning, "bold yellow")
    if made.all_faults:
        raise InputError("\n".join(made.all_faults))


def data(config: Config, options: Options, as_json: bool) -> None:
    made = plan_embedder(config, locate_model(config), options.memory, publishing=False)
    with session_for(config, options) as session:
        texts = session.ensure(RetrievalTextsTask.of(made)).texts
    for warning in texts.warnings:
        print_note("Warning", warning, "bold yellow")
    if as_json:
        print_json(asdict(texts))
        return
    for name in ("calibration", "queries", "passages"):
        found = getattr(texts, name)
        tokens, cut = sum(len(t.ids) for t in found), sum(bool(t.cut_tokens) for t in found)
        print_line(f"{name}: {len(found):,} texts, {tokens:,} tokens; {cut:,} are cut", "bold")
        for shown in (each.text for each in found[-_SHOWN_TEXTS:]):
            print_line(shown[:_SHOWN_CHARACTERS] + " [...]" * (len(shown) > _SHOWN_CHARACTERS))
        print_line()


def tune(
    config: Config, options: Options, file: Path, destination: Path, bundle: Path, as_json: bool
) -> None:
    """Tune the config in `file`, into one at `destination` whose output is `bundle`."""
    with show_progress() as listener:
        trials = list(search(config, replace(options, listener=listener)))
    last, console = trials[-1], output.stderr if as_json else output.stdout
    page = write_beside(config.output, TUNING, last.report)
    header = ["Weights", "Token table", "Size", "Worst cosine", "Top ten", "Result"]
    print_table([header, *map(_row, trials)], console)
    if not last.failure:
        check_destination(destination, file)  # it may have been edited during the search
        write_config(last.config.model_copy(update={"output": bundle}), destination)
    if as_json:
        listed = list(map(_described, trials))
        chosen = None if last.failure else listed[-1] | {"config": str(destination.absolute())}
        print_json({"candidates": listed, "chosen": chosen, "page": str(page)})
    if last.failure:
        raise QualityError(f"No recipe passes, not even the widest. {last.failure}\nReport: {page}")
    command = f"qexport run {shlex.quote(str(destination))}"
    print_line(f"\nReport: {page}\nWrote {destination}. Next: {command}", console=console)


def _described(trial: EmbedderTrial) -> dict[str, object]:
    return {
        "quantizer": trial.config.quantizer.model_dump(mode="json", exclude_unset=True),
        "bytes": trial.report.bundles[0].estimated_bytes,
        "retrieval": trial.report.retrieval and asdict(trial.report.retrieval),
        "passed": not trial.failure,
    }


def _row(trial: EmbedderTrial) -> list[str]:
    recipe, scores = trial.config.quantizer, trial.report.retrieval
    assert scores
    return [
        *(f"{part.bits} bits" for part in (recipe.weights, recipe.embedding)),
        size(trial.report.bundles[0].estimated_bytes),
        f"{scores.worst_cosine:.5f}",
        f"{scores.top_ten:.1%}",
        "failed" if trial.failure else "CHOSEN",
    ]
