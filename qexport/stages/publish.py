"""Publish each chip's bundle atomically, whatever kind of model it holds."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qexport import units
from qexport.bundle.contents import Content
from qexport.bundle.index import write_index
from qexport.bundle.manifest import GENERATOR
from qexport.bundle.private import host_paths, public_config
from qexport.bundle.publish import Publication
from qexport.bundle.reports import write_host_paths
from qexport.bundle.retire import retire_others
from qexport.cache.versions import BUNDLE_FORMAT, all_versions
from qexport.errors import CompilerError
from qexport.execution.session import Session
from qexport.genie.config import TOKENIZER_FILE
from qexport.plan.planner import BasePlan, ChipPlan
from qexport.qnn.socs import MAX_BINARY_BYTES
from qexport.report.results import Bundle, Report
from qexport.stages.compile import Compiled
from qexport.stages.targets import Targets


@dataclass(frozen=True)
class Contents:
    files: Mapping[str, Content]
    manifest: Mapping[str, Any]  # without the files' checksums
    weight_bytes: Mapping[str, int]  # by component, each counted once


def publish_all(
    session: Session, plan: BasePlan, targets: Targets, gather: Callable[[ChipPlan], Contents]
) -> None:
    """Write each chip's bundle. One that cannot be written does not stop the others."""
    for target in targets:
        with targets.guard(target):
            _publish(session, target, targets.bundle(target), gather(target))
    if any(bundle.written for bundle in session.report.bundles):
        write_host_paths(plan.config.output, host_paths(session.report.config))
        if isinstance(plan.config.target.soc, list):
            for warning in retire_others(plan.config.output, [t.soc.id for t in plan.targets]):
                session.warn(warning)
            write_index(plan.config.output, [b.soc for b in session.report.bundles if b.written])


def _publish(session: Session, target: ChipPlan, bundle: Bundle, contents: Contents) -> None:
    with Publication(target.output, session.cache.digests, session.warn) as publication:
        with session.meter.stage("package"):
            listed = publication.describe(contents.files)
            _refuse_oversized(target, listed)
            # As it reads back from disk, where a tuple is a list, so that a rerun finds it equal.
            stored = json.loads(json.dumps({**contents.manifest, "files": listed}))
            unchanged = publication.stage(contents.files, stored)
        session.meter.count("package", 1, cached=unchanged)
        bundle.bytes = sum(file["bytes"] for file in listed.values())
        sizes = {**contents.weight_bytes, "tokenizer": listed[TOKENIZER_FILE]["bytes"]}
        rest = max(bundle.bytes - sum(sizes.values()), 0)
        session.report.sizes = sizes | {"graphs and the rest": rest}
        session.recorder.update()
        session.watch.check()
        publication.commit(chip_report(session.report, bundle))
    bundle.written = True


def chip_report(report: Report, bundle: Bundle) -> Report:
    """Give a chip's report, without the run's other chips."""
    embedder = report.embedder and replace(
        report.embedder,
        time_per_text={s: t for s, t in report.embedder.time_per_text.items() if s == bundle.soc},
    )
    return replace(
        report,
        bundles=[replace(bundle, written=True)],
        embedder=embedder,
        in_genie=[check for check in report.in_genie if check.soc == bundle.soc],
        speed=[speed for speed in report.speed if speed.soc == bundle.soc],
        verification=[check for check in report.verification if check.soc == bundle.soc],
    )


def _refuse_oversized(target: ChipPlan, listed: Mapping[str, Mapping[str, Any]]) -> None:
    for binary in target.binaries:
        if (size := listed[binary.name]["bytes"]) >= MAX_BINARY_BYTES:
            raise CompilerError(
                f"{binary.name} came to {units.size(size)}, and a device loads at most 2 GiB. "
                f"Set target.splits: {binary.split.count + 1}."
            )


def base_manifest(
    session: Session, plan: BasePlan, target: ChipPlan, binaries: Sequence[Compiled], bundle: Bundle
) -> dict[str, Any]:
    """Make the part of a manifest that every kind of model has."""
    config = public_config(plan.config.model_dump(mode="json"))
    return {
        "format_version": BUNDLE_FORMAT,
        "generator": GENERATOR,
        "model": config["model"]["id"],
        "model_revision": plan.repository.commit,
        "soc": target.soc.id,
        "soc_model": target.soc.soc_model,
        "htp_arch": f"v{target.soc.htp_arch}",
        "vtcm_mb": target.soc.vtcm_mb,
        "platform": target.soc.platform,
        "qairt_version": session.report.qairt,
        "least_qairt": session.report.least_qairt,
        "runtimes": bundle.runtimes,
        "runs_in_genie": bool(bundle.runtimes) and bundle.runs_in_genie,
        "versions": all_versions(),
        "config": config,
        "chosen_rules": [],
        "graphs": {
            name: {"file": binary.name, "qnn_name": name} | ports
            for binary in binaries
            for name, ports in binary.graphs.items()
        },
    }
