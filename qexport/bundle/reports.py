"""Writes a run's report into its bundle or beside it, and reads one back."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from qexport.bundle.manifest import MANIFEST_FILE, REPORT_HTML, REPORT_JSON, read_manifest
from qexport.errors import InputError, is_disk_full
from qexport.files import read_json_object, write_json, write_text
from qexport.report import verdict
from qexport.report.page import render_page
from qexport.report.results import Report

# The endings of the folders beside `output`, for a run that writes no bundle.
FAILED, UNPACKAGED = ".failed", ".report"


def to_json(report: Report) -> dict[str, Any]:
    checks = [asdict(check) for check in verdict.checks(report)]
    return {"verdict": {"passed": verdict.passed(report), "checks": checks}} | report.to_dict()


def write_report(folder: Path, report: Report) -> None:
    write_json(folder / REPORT_JSON, to_json(report))
    write_text(folder / REPORT_HTML, render_page(report))


def write_beside(output: Path, ending: str, report: Report) -> Path:
    """The output's previous bundle stays whole. Returns the page for people."""
    assert report.log
    folder = _beside(output, ending) or Path(report.log).with_suffix(ending)
    report.page = str(folder / REPORT_HTML)
    with writing_to(output):
        folder.mkdir(parents=True, exist_ok=True)
        write_report(folder, report)
    return folder / REPORT_HTML


def remove_beside(output: Path, ending: str) -> None:
    if folder := _beside(output, ending):
        shutil.rmtree(folder, ignore_errors=True)


def _beside(output: Path, ending: str) -> Path | None:
    """None if that name is taken by anything but our own reports."""
    folder = output.parent / f"{output.name}{ending}"
    ours = folder.is_dir() and set(os.listdir(folder)) <= {REPORT_JSON, REPORT_HTML}
    return folder if ours or not folder.exists() else None


def read_report(path: Path) -> Report:
    """From a report.json or its folder; or from beside an output that has no bundle."""
    places = [path, path / REPORT_JSON, path.parent / f"{path.name}{UNPACKAGED}" / REPORT_JSON]
    if not (file := next((place for place in places if place.is_file()), None)):
        chips = sorted(found.parent.name for found in path.glob(f"*/{REPORT_JSON}"))
        fix = f"one chip's: {', '.join(chips)}" if chips else f"a bundle, or its {REPORT_JSON}"
        raise InputError(f"{path} has no {REPORT_JSON}. Give {fix}.")
    try:
        report = TypeAdapter(Report).validate_python(read_json_object(file))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{file} is not a qexport report ({'.'.join(map(str, fault['loc']))}: {fault['msg']}). "
            f"Give a bundle, or the {REPORT_JSON} of a run."
        ) from None
    if not report.config and file.with_name(MANIFEST_FILE).is_file():  # as in format 1 at first
        report.config = read_manifest(file.parent).get("config", {})
    return report


@contextlib.contextmanager
def writing_to(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise InputError(
            f"output: the disk is full at {output.parent}. Free some space there, or choose "
            "another output. The previous bundle is whole, and the next run has only to package."
        ) from error
