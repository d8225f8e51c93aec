"""qexport run"""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from qexport import pipeline
from qexport.bundle.reports import to_json
from qexport.cli import output
from qexport.cli.destinations import refuse_shared_output
from qexport.cli.progress import show_progress
from qexport.cli.step_summary import append_step_summary
from qexport.cli.summary import print_summary, print_verdict
from qexport.config.loader import load_config
from qexport.config.schema import Config
from qexport.errors import QexportError
from qexport.execution.session import Options
from qexport.report import tables
from qexport.report.results import Report


def run(files: Sequence[Path], overrides: Sequence[str], options: Options, as_json: bool) -> int:
    """Run the configs, and return the highest exit code of any config."""
    console = output.stderr if as_json else output.stdout
    several, printing = len(files) > 1, threading.Lock()
    reports: dict[int, Report] = {}

    def export(position: int, config: Config) -> None:
        failure = None
        prefix = f"{files[position]}: " if several and options.scheduler else ""
        try:
            with show_progress(prefix) as listener:
                report = pipeline.run(config, **vars(options) | {"listener": listener})
        except QexportError as error:
            report, failure = _failed(error), error
        reports[position] = report
        with printing:
            if several:
                output.print_line(f"\n{files[position]}", "bold", console)
            print_summary(report, console)
            if failure:
                output.print_error(failure)
            print_verdict(report, console)

    # Every config is read first, so that a typing error in the last shows at once.
    configs: dict[int, Config] = {}
    for position, file in enumerate(files):
        try:
            config = load_config(file, overrides)
            refuse_shared_output(config, {files[n]: other for n, other in configs.items()})
            configs[position] = config
        except QexportError as error:
            output.print_error(error)
            reports[position] = _failed(error)

    if several and options.scheduler:  # a cluster has room for them all at once
        _run_concurrently(export, configs)
    else:
        for position, config in configs.items():
            export(position, config)

    named = [(str(file), reports[position]) for position, file in enumerate(files)]
    if several:
        output.print_table(tables.outcomes(named), console, numbers=False)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        append_step_summary(Path(summary), named)
    if as_json:
        values = [to_json(report) for _, report in named]
        output.print_json(values if several else values[0])
    return max(report.exit_code for _, report in named)


def _failed(error: QexportError) -> Report:
    report: Report = error.report or Report("", "", error=str(error), exit_code=error.exit_code)
    return report


def _run_concurrently(export: Callable[[int, Config], None], configs: dict[int, Config]) -> None:
    threads = [threading.Thread(target=export, args=job, daemon=True) for job in configs.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
