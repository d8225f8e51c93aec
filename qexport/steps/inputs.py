"""plan and load."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from qexport import keys
from qexport.cache.store import Entry
from qexport.cache.versions import qairt_version
from qexport.config.schema import Config
from qexport.data.advice import data_warnings
from qexport.data.prepared import Texts
from qexport.errors import InputError
from qexport.execution.session import Session
from qexport.model.adapter import CHANGES_NOTHING
from qexport.model.layout import check_checkpoint, read_tensors
from qexport.model.source import ModelFiles, fetch, fetch_text
from qexport.plan.needs import disk_warnings
from qexport.plan.planner import Plan, Target, make_plan
from qexport.qnn.binary import check_arch
from qexport.report.results import Bundle
from qexport.stages.tasks import BINARY_FILE
from qexport.steps.targets import Targets


@dataclass(frozen=True)
class Inputs:
    files: ModelFiles
    data: Entry
    texts: Texts


def plan(session: Session, config: Config) -> tuple[Plan, Targets]:
    """Refuse what cannot work."""
    with session.meter.stage("plan"):
        made = make_plan(config, session.options.memory, not session.stops_before("package"))
        if made.faults or all(target.faults for target in made.targets):
            raise InputError("\n".join(made.all_faults))
        for warning in (*made.warnings, *disk_warnings(made, session.cache.root)):
            session.warn(warning)
    targets = probe(session, made)
    targets.stop_if_none_left()
    return made, targets


def probe(session: Session, made: Plan) -> Targets:
    """See that a compiler answers for each chip, and builds for its HTP generation."""
    report = session.report
    report.qairt = qairt_version() if made.config.target.backend == "local" else None
    report.bundles = [
        Bundle(t.soc.id, t.soc.htp_arch, t.soc.vtcm_mb, str(t.output)) for t in made.targets
    ]
    targets = Targets(made.targets, report.bundles)
    for target in made.targets:
        if target.faults:
            targets.fail(target, InputError("\n".join(target.faults)))
    for target, job in [(target, _probe(session, made, target)) for target in targets]:
        with targets.guard(target):
            if job:
                job.result()
            if made.config.target.backend == "local":
                check_arch(
                    session.cache.entry(keys.probe(target.soc)).path / BINARY_FILE, target.soc
                )
    return targets


def _probe(session: Session, made: Plan, target: Target) -> Future[Any] | None:
    if made.config.target.backend == "aihub":
        return session.submit("plan", "remote:check_access", target.soc)
    entry = session.cache.entry(keys.probe(target.soc))
    if entry.is_whole():
        session.meter.count("plan", 1, cached=True)
        return None
    return session.submit("plan", "build:probe", entry, target.soc, native=True)


def tokenize(session: Session, made: Plan) -> tuple[Entry, Future[Any] | None]:
    files = fetch_text(made.repository, made.adapter_folder)
    key = keys.load(made.config, files, made.spec.vocab_size, session.cache.digests.of)
    data = session.cache.entry(key)
    if data.is_whole():
        session.meter.count("load", 1, cached=True)
        return data, None
    return data, session.submit("load", "load:tokenize", data, made.config, files, made.spec)


def load(session: Session, made: Plan) -> Inputs:
    """Fetch and check the model's files, and tokenize the text."""
    config, digests = made.config, session.cache.digests
    with session.meter.stage("load"):
        files = fetch(made.repository, made.adapter_folder, session.meter)
        check_checkpoint(made.base_spec, files.shards)
        # The plan has no base weights with which to compare the tensors that were saved whole.
        if (
            made.adapter
            and made.adapter.replacements
            and made.adapter.changes_nothing(read_tensors(made.base_spec, files.shards))
        ):
            session.warn(CHANGES_NOTHING)
        data, job = tokenize(session, made)
        if unread := [file for file in files.weight_files if not digests.remembered(file)]:
            step = session.meter.progress("load", len(unread) + 1)
            for file in unread:
                digests.of(file)
                step()
        if job:
            job.result()
        if unread:
            step()
        texts = Texts.load(data.path)
    for warning in data_warnings(config, made.spec, texts):
        session.warn(warning)
    return Inputs(files, data, texts)
