"""Assemble a chip's bundle from its compiled binaries, and publish it atomically."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qexport import units
from qexport.bundle import publish
from qexport.bundle.manifest import GENERATOR, PROMPT_FILE
from qexport.bundle.publish import Content, Stored
from qexport.cache.versions import BUNDLE_FORMAT, all_versions
from qexport.errors import CompilerError
from qexport.execution.session import Session
from qexport.genie.config import (
    BACKEND_CONFIG,
    GENIE_CONFIG,
    TOKENIZER_FILE,
    backend_config,
    genie_config,
)
from qexport.plan.estimates import component_bytes
from qexport.plan.planner import Plan, Target
from qexport.qnn.socs import MAX_BINARY_BYTES
from qexport.report.results import Bundle
from qexport.stages.compile import Compiled
from qexport.stages.load import Loaded
from qexport.stages.quantize import Quantized


def runtime_files(
    plan: Plan, loaded: Loaded, target: Target, binaries: Sequence[Compiled]
) -> dict[str, Content]:
    """What Genie needs."""
    files: dict[str, Content] = {
        binary.name: Stored(binary.file, binary.sha256) for binary in binaries
    }
    context, texts, data = plan.config.target.context_lengths[-1], loaded.texts, loaded.entry
    dialog = genie_config(plan.spec, context, texts.stop_tokens, list(files))
    return files | {
        GENIE_CONFIG: json.dumps(dialog, indent=2).encode(),
        BACKEND_CONFIG: json.dumps(
            backend_config(target.soc.soc_model, target.soc.htp_arch, target.weight_sharing),
            indent=2,
        ).encode(),
        TOKENIZER_FILE: Stored(data.path / TOKENIZER_FILE, data.checksums()[TOKENIZER_FILE]),
        PROMPT_FILE: texts.sample_prompt.encode(),
    }


def package(
    session: Session,
    plan: Plan,
    loaded: Loaded,
    model: Quantized,
    target: Target,
    binaries: Sequence[Compiled],
    bundle: Bundle,
) -> None:
    with publish.Publication(target.output, session.cache.digests) as publication:
        with session.meter.stage("package"):
            files = runtime_files(plan, loaded, target, binaries)
            listed = {name: publish.describe(content) for name, content in files.items()}
            _refuse_oversized(listed, len(plan.splits))
            manifest = _manifest(session, plan, model, target, binaries) | {"files": listed}
            unchanged = publication.stage(files, manifest)
        session.meter.count("package", 1, cached=unchanged)
        bundle.bytes = sum(file["bytes"] for file in listed.values())
        session.report.sizes = _sizes(plan, model, listed)
        session.recorder.update()
        own = replace(session.report, bundles=[replace(bundle, written=True)])
        session.watch.check()
        publication.commit(own)
    bundle.written = True


def _refuse_oversized(listed: Mapping[str, Mapping[str, Any]], splits: int) -> None:
    for name, file in listed.items():
        if file["bytes"] >= MAX_BINARY_BYTES:
            raise CompilerError(
                f"{name} came to {units.size(file['bytes'])}, and a device loads at most 2 GiB. "
                f"Set target.splits: {splits + 1}."
            )


def _manifest(
    session: Session, plan: Plan, model: Quantized, target: Target, binaries: Sequence[Compiled]
) -> dict[str, Any]:
    config = plan.config.model_dump(mode="json")
    config["quantizer"] = model.recipe.model_dump(mode="json")
    config["target"] |= {"splits": len(plan.splits), "weight_sharing": target.weight_sharing}
    graphs: dict[str, Any] = {}
    for binary in binaries:
        graphs |= {name: {"file": binary.name} | ports for name, ports in binary.graphs.items()}
    return {
        "format_version": BUNDLE_FORMAT,
        "generator": GENERATOR,
        "model": plan.config.model.id,
        "model_type": plan.spec.model_type,
        "model_revision": plan.repository.commit,
        "soc": target.soc.id,
        "soc_model": target.soc.soc_model,
        "htp_arch": f"v{target.soc.htp_arch}",
        "vtcm_mb": target.soc.vtcm_mb,
        "qairt_version": session.report.qairt,
        "versions": all_versions(),
        "config": config,
        "chosen_rules": config["quantizer"]["rules"][len(plan.config.quantizer.rules) :],
        "graphs": graphs,
    }


def _sizes(plan: Plan, model: Quantized, listed: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
    """Bytes by component. Weights are counted once, as they are in a weight-shared bundle."""
    sizes = component_bytes(plan.spec, model.recipe)
    tokenizer = listed[TOKENIZER_FILE]["bytes"]
    rest = sum(file["bytes"] for file in listed.values()) - sum(sizes.values()) - tokenizer
    return sizes | {"tokenizer": tokenizer, "graphs and the rest": max(rest, 0)}
