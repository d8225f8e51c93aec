"""Assemble the bundles of a model that generates text, from its compiled binaries."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from qexport.bundle.chat_app import chat_app_template
from qexport.bundle.contents import Content
from qexport.bundle.manifest import (
    ANSWER_FILE,
    LONG_ANSWER_FILE,
    LONG_PROMPT_FILE,
    README_FILE,
)
from qexport.bundle.metadata import METADATA_FILE, metadata
from qexport.bundle.platforms import PLATFORMS
from qexport.bundle.readme import render_readme
from qexport.config.schema import GENIEX
from qexport.data.prepared import Texts
from qexport.execution.session import Pending, Session
from qexport.genie.config import GENIE_CONFIG
from qexport.plan.estimates import component_bytes
from qexport.plan.planner import ChipPlan, Plan
from qexport.plan.runtimes import why_not_geniex
from qexport.report.results import Bundle, Report
from qexport.stages.compile import Compiled
from qexport.stages.load import Loaded
from qexport.stages.publish import Contents, base_manifest, chip_report, publish_all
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
    session.report.least_qairt = plan.least_qairt

    def contents(target: ChipPlan) -> Contents:
        binaries, bundle = compiled[target.soc.id], targets.bundle(target)
        if loaded.texts.geniex_obstacle:
            bundle.runtimes = [runtime for runtime in bundle.runtimes if runtime != GENIEX]
        files = runtime_files(session, plan, loaded, model, target, binaries)
        with session.meter.stage("package"):
            manifest = _manifest(session, plan, loaded, model, target, binaries, bundle)
            for key, answer in zip_longest(("sample_answer", "long_answer"), answers):
                manifest[key] = answer and {"certain": answer.certain, "is_whole": answer.is_whole}
            report = chip_report(session.report, bundle)
            files |= _for_the_app_team(plan, manifest, report, loaded.texts, answers, files)
        return Contents(files, manifest, _weight_bytes(plan, model))

    publish_all(session, plan, targets, contents)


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


def _manifest(
    session: Session,
    plan: Plan,
    loaded: Loaded,
    model: Quantized,
    target: ChipPlan,
    binaries: Sequence[Compiled],
    bundle: Bundle,
) -> dict[str, Any]:
    manifest = base_manifest(session, plan, target, binaries, bundle)
    config = manifest["config"]
    config["quantizer"] = model.recipe.model_dump(mode="json")
    config["target"] |= {"splits": len(plan.splits), "weight_sharing": target.weight_sharing}
    config["target"]["runtime"] = bundle.runtimes
    return manifest | {
        "model_type": plan.spec.model_type,
        "context_lengths": plan.context_lengths,
        "chosen_rules": config["quantizer"]["rules"][len(plan.config.quantizer.rules) :],
        "chosen_kv_bits": model.cache_kl is not None,
        "chosen_runtimes": plan.asked_runtimes is None,
        "longest_prompt_tokens": plan.config.target.longest_prompt,
        **({"tiling": asdict(plan.spec.vision.tiling)} if plan.spec.vision else {}),
        "sources": loaded.sources,
        "quantized_checksum": model.checksum,
    }


def _weight_bytes(plan: Plan, model: Quantized) -> dict[str, int]:
    sizes = component_bytes(plan.spec, model.recipe)
    if plan.has_float_table:
        sizes["embedding"] = 4 * plan.spec.vocab_size * plan.spec.hidden_size
    return sizes | {encoder.label: encoder.weight_bytes for encoder in plan.encoders.values()}
