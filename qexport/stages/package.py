"""Assemble a chip's bundle from its compiled binaries, and publish it atomically."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import zip_longest
from typing import Any

from qexport import units
from qexport.bundle import publish
from qexport.bundle.chat_app import chat_app_template
from qexport.bundle.contents import Content
from qexport.bundle.index import write_index
from qexport.bundle.manifest import (
    ANSWER_FILE,
    GENERATOR,
    LONG_ANSWER_FILE,
    LONG_PROMPT_FILE,
    README_FILE,
)
from qexport.bundle.metadata import METADATA_FILE, metadata
from qexport.bundle.platforms import PLATFORMS
from qexport.bundle.private import host_paths, public_config
from qexport.bundle.readme import render_readme
from qexport.bundle.reports import write_host_paths
from qexport.bundle.retire import retire_others
from qexport.cache.versions import BUNDLE_FORMAT, all_versions
from qexport.config.schema import GENIEX
from qexport.data.prepared import Texts
from qexport.errors import CompilerError
from qexport.execution.session import Pending, Session
from qexport.genie.config import GENIE_CONFIG, TABLE_FILE, TOKENIZER_FILE
from qexport.plan.estimates import component_bytes
from qexport.plan.planner import ChipPlan, Plan
from qexport.plan.runtimes import why_not_geniex
from qexport.qnn.socs import MAX_BINARY_BYTES
from qexport.report.results import Bundle, Report
from qexport.stages.compile import Compiled
from qexport.stages.load import Loaded
from qexport.stages.quantize import Quantized
from qexport.stages.runtime_files import runtime_files
from qexport.stages.sample import SampleAnswer, SampleTask
from qexport.stages.targets import Targets


def start_sample(
    session: Session, plan: Plan, loaded: Loaded, model: Quantized
) -> Pending[list[SampleAnswer]]:
    """Start answering the prompts of the bundle's acceptance test."""
    fields, target = SampleTask.fields(session, plan, loaded, model), plan.config.target
    task = SampleTask(**fields, step=target.prefill_length, longest_prompt=target.longest_prompt)
    return session.start(task)


def package_all(
    session: Session,
    plan: Plan,
    loaded: Loaded,
    model: Quantized,
    targets: Targets,
    compiled: Mapping[str, Sequence[Compiled]],
    answers: Sequence[SampleAnswer],
) -> None:
    """Write each chip's bundle. One that cannot be written does not stop the others."""
    for target in targets:
        with targets.guard(target):
            binaries, bundle = compiled[target.soc.id], targets.bundle(target)
            _package(session, plan, loaded, model, target, binaries, bundle, answers)
    if any(bundle.written for bundle in session.report.bundles):
        write_host_paths(plan.config.output, host_paths(session.report.config))
        if isinstance(plan.config.target.soc, list):
            for warning in retire_others(plan.config.output, [t.soc.id for t in plan.targets]):
                session.warn(warning)
            write_index(plan.config.output, [b.soc for b in session.report.bundles if b.written])


def _package(
    session: Session,
    plan: Plan,
    loaded: Loaded,
    model: Quantized,
    target: ChipPlan,
    binaries: Sequence[Compiled],
    bundle: Bundle,
    answers: Sequence[SampleAnswer],
) -> None:
    if loaded.texts.geniex_obstacle:
        bundle.runtimes = [runtime for runtime in bundle.runtimes if runtime != GENIEX]
    session.report.least_qairt = plan.least_qairt
    files = runtime_files(session, plan, loaded, model, target, binaries)
    with publish.Publication(target.output, session.cache.digests, session.warn) as publication:
        with session.meter.stage("package"):
            manifest = _manifest(session, plan, loaded, model, target, binaries, bundle)
            for key, answer in zip_longest(("sample_answer", "long_answer"), answers):
                manifest[key] = answer and {"certain": answer.certain, "is_whole": answer.is_whole}
            report = _chip_report(session.report, bundle)
            files |= _for_the_app_team(plan, manifest, report, loaded.texts, answers, files)
            listed = publication.describe(files)
            _refuse_oversized({b.name: listed[b.name] for b in binaries}, len(plan.splits))
            # As it reads back from disk, where a tuple is a list, so that a rerun finds it equal.
            stored = json.loads(json.dumps(manifest | {"files": listed}))
            unchanged = publication.stage(files, stored)
        session.meter.count("package", 1, cached=unchanged)
        bundle.bytes = sum(file["bytes"] for file in listed.values())
        session.report.sizes = _sizes(plan, model, listed)
        session.recorder.update()
        session.watch.check()
        publication.commit(_chip_report(session.report, bundle))
    bundle.written = True


def _for_the_app_team(
    plan: Plan,
    manifest: Mapping[str, Any],
    report: Report,
    texts: Texts,
    answers: Sequence[SampleAnswer],
    files: Mapping[str, Content],
) -> dict[str, Content]:
    """Make the README, the acceptance test's answers, and the files for apps."""
    config = files[GENIE_CONFIG]
    assert isinstance(config, bytes)
    dialog, chat_app = json.loads(config)["dialog"], chat_app_template(texts, plan.has_table)
    obstacles = [*why_not_geniex(plan.config, plan.spec), *filter(None, [texts.geniex_obstacle])]
    facts = {"answers": answers, "chat_app": chat_app, "geniex_obstacles": obstacles}
    slides = plan.variants[-1].sliding_slots
    facts["qairt"] = plan.least_qairt
    facts["restorable"] = plan.spec.sliding_window if slides else plan.context_lengths[-1]
    facts |= {"has_state": plan.spec.has_state, "has_token_table": plan.spec.token_input_size}
    facts["longest_conversation"] = plan.config.target.longest_conversation
    facts["vision"] = plan.spec.vision
    made = {
        README_FILE: render_readme(manifest, report, texts, list(files), dialog, **facts),
        ANSWER_FILE: answers[0].text,
    }
    for answer in answers[1:]:
        made |= {LONG_PROMPT_FILE: answer.prompt, LONG_ANSWER_FILE: answer.text}
    if manifest["runtimes"]:
        made[METADATA_FILE] = json.dumps(
            metadata(manifest, dialog, chat_app.strings, plan.spec.vision), indent=1
        )
    wrappers = PLATFORMS[manifest["platform"]].wrapper_files() if manifest["runs_in_genie"] else {}
    return {**wrappers, **{name: text.encode(errors="replace") for name, text in made.items()}}


def _chip_report(report: Report, bundle: Bundle) -> Report:
    """Give a chip's report, without the run's other chips."""
    return replace(
        report,
        bundles=[replace(bundle, written=True)],
        in_genie=[check for check in report.in_genie if check.soc == bundle.soc],
        speed=[speed for speed in report.speed if speed.soc == bundle.soc],
        verification=[check for check in report.verification if check.soc == bundle.soc],
    )


def _refuse_oversized(listed: Mapping[str, Mapping[str, Any]], splits: int) -> None:
    for name, file in listed.items():
        if file["bytes"] >= MAX_BINARY_BYTES:
            raise CompilerError(
                f"{name} came to {units.size(file['bytes'])}, and a device loads at most 2 GiB. "
                f"Set target.splits: {splits + 1}."
            )


def _manifest(
    session: Session,
    plan: Plan,
    loaded: Loaded,
    model: Quantized,
    target: ChipPlan,
    binaries: Sequence[Compiled],
    bundle: Bundle,
) -> dict[str, Any]:
    config = public_config(plan.config.model_dump(mode="json"))
    config["quantizer"] = model.recipe.model_dump(mode="json")
    config["target"] |= {"splits": len(plan.splits), "weight_sharing": target.weight_sharing}
    config["target"]["runtime"] = bundle.runtimes
    graphs: dict[str, Any] = {}
    for binary in binaries:
        for name, ports in binary.graphs.items():
            graphs[name] = {"file": binary.name, "qnn_name": name} | ports
    return {
        "format_version": BUNDLE_FORMAT,
        "generator": GENERATOR,
        "model": config["model"]["id"],
        "model_type": plan.spec.model_type,
        "model_revision": plan.repository.commit,
        "soc": target.soc.id,
        "soc_model": target.soc.soc_model,
        "htp_arch": f"v{target.soc.htp_arch}",
        "vtcm_mb": target.soc.vtcm_mb,
        "platform": target.soc.platform,
        "qairt_version": session.report.qairt,
        "least_qairt": plan.least_qairt,
        "runtimes": bundle.runtimes,
        "runs_in_genie": bool(bundle.runtimes) and plan.runs_in_genie,
        "context_lengths": plan.context_lengths,
        "versions": all_versions(),
        "config": config,
        "chosen_rules": config["quantizer"]["rules"][len(plan.config.quantizer.rules) :],
        "chosen_kv_bits": model.cache_kl is not None,
        "chosen_runtimes": plan.asked_runtimes is None,
        "longest_prompt_tokens": plan.config.target.longest_prompt,
        **({"tiling": asdict(plan.spec.vision.tiling)} if plan.spec.vision else {}),
        "graphs": graphs,
        "sources": loaded.sources,
        "quantized_checksum": model.checksum,
    }


def _sizes(plan: Plan, model: Quantized, listed: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
    """Count bytes by component. Weights are counted once, as they are in a weight-shared bundle."""
    sizes = component_bytes(plan.spec, model.recipe)
    if plan.has_float_table:
        sizes["embedding"] = listed[TABLE_FILE]["bytes"]
    sizes |= {encoder.label: encoder.weight_bytes for encoder in plan.encoders.values()}
    tokenizer = listed[TOKENIZER_FILE]["bytes"]
    rest = sum(file["bytes"] for file in listed.values()) - sum(sizes.values()) - tokenizer
    return sizes | {"tokenizer": tokenizer, "graphs and the rest": max(rest, 0)}
