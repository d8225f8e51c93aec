"""Checks a model that was rebuilt from a bundle's config against what the bundle records.

A changed source file of the user's is an error, since restoring it gives the bundle's model. Any
other difference is a warning, as it comes from an override, another release or another machine.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from qexport.bundle.manifest import FIRST_TURN_FILE, PLACEHOLDER, TEMPLATE_FILE
from qexport.cache.versions import all_versions
from qexport.commands.model_source import ModelSource
from qexport.config.recipe import Recipe
from qexport.config.schema import BUILTIN
from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.genie.config import GENIE_CONFIG, TOKENIZER_FILE
from qexport.stages.load import Loaded

Warn = Callable[[str], None]

_QUANTIZING_PACKAGES = ("qexport", "torch", "torchao")


def check_sources(model_source: ModelSource, sources: dict[str, Any], warn: Warn) -> None:
    """Check the user's files, other than those that an override replaces.

    A file is still checked if an override only gives its new location.
    """
    if not (model_source.manifest and model_source.bundle):
        return
    if "sources" not in model_source.manifest:
        warn(
            f"{model_source.bundle} is from an earlier release, which lists no sources, so its "
            "checkpoint and its data cannot be checked for changes."
        )
    elif changed := next(_changed_sources(model_source, sources), None):
        raise InputError(
            f"{model_source.bundle} was made from other {changed} than its config gives now, so "
            "this would not be its model. Restore them, or give a config."
        )


def check_chat_format(model_source: ModelSource, loaded: Loaded, warn: Warn) -> None:
    if (bundle := model_source.bundle) and (
        parts := list(_changed_chat_format(model_source, bundle, loaded))
    ):
        warn(
            f"{model_source.bundle} has another {' and '.join(parts)} than its config gives now, "
            f"so answers here may differ from the bundle's. {_advice(model_source)}"
        )


def check_quantized(
    model_source: ModelSource, sources: dict[str, Any], checksum: str, recipe: Recipe, warn: Warn
) -> None:
    """Warn unless the model has the integers and encodings that the bundle was compiled from."""
    if not model_source.manifest:
        return
    recorded = model_source.manifest.get("quantized_checksum")
    if recorded == checksum:
        return
    if recorded:
        verdict = "the result is not the bundle's model"
    else:
        verdict = (
            "the result may not be the bundle's model, since the earlier release that exported it "
            "recorded no checksum of that model"
        )
    causes = "; ".join(_causes(model_source, model_source.manifest, sources, recipe))
    if recorded and not causes:
        causes = (
            "qexport's code, the calibration pictures, or this machine's floating-point results"
        )
    warn(
        f"{model_source.bundle} was quantized again from its config, and {verdict}. Answers and "
        f"scores here may differ from the device's. {f'What differs: {causes}. ' * bool(causes)}"
        f"{_advice(model_source)}"
    )


def _changed_sources(model_source: ModelSource, sources: dict[str, Any]) -> Iterator[str]:
    recorded = (model_source.manifest or {})["sources"]
    overrides = {
        "weights": ("model.id", "model.revision"),
        "adapter": ("model.adapter",),
        "adapters": ("model.adapters",),
    }
    for part, keys in overrides.items():
        if recorded.get(part) != sources.get(part) and not model_source.changes(*keys):
            yield part
    # The built-in text, and how any text is cut into windows, belong to the release.
    is_the_users = model_source.config.calibration.data != BUILTIN and not model_source.changes(
        "calibration.data", "calibration.split", "calibration.subset"
    )
    same_tokens = recorded.get("calibration_tokens") == sources["calibration_tokens"]
    if is_the_users and not same_tokens and _text_checksums(recorded) != _text_checksums(sources):
        yield "calibration text"


def _text_checksums(sources: dict[str, Any]) -> tuple[list[str], str | None]:
    """Identify the calibration's files by their contents alone, and a data set by its revision."""
    text = sources.get("data", {}).get("calibration.data", {})
    files = text.get("files") or []
    return sorted(files.values() if isinstance(files, dict) else files), text.get("revision")


def _changed_chat_format(model_source: ModelSource, bundle: Path, loaded: Loaded) -> Iterator[str]:
    def shipped(name: str) -> str | None:
        file = bundle / name
        return file.read_bytes().decode(errors="replace") if file.is_file() else None

    if model_source.changes("model.id", "model.revision", "model.adapter"):
        return
    rebuilt, texts = loaded.entry.path, loaded.texts
    if (bundle / TOKENIZER_FILE).is_file():
        before, now = (_vocabulary(folder / TOKENIZER_FILE) for folder in (bundle, rebuilt))
        if before != now:
            yield "tokenizer"
    if not model_source.changes(
        "chat.template", "chat.template_options", "chat.system_prompt", "chat.tools"
    ):
        now_made = {FIRST_TURN_FILE: texts.first_turn.before + PLACEHOLDER + texts.first_turn.after}
        if (template := rebuilt / TEMPLATE_FILE).is_file():
            now_made[TEMPLATE_FILE] = template.read_bytes().decode()
        if any(shipped(name) not in (None, text) for name, text in now_made.items()):
            yield "chat template"
    if (bundle / GENIE_CONFIG).is_file() and not model_source.changes(
        "chat.stop_tokens", "chat.template"
    ):
        stops = read_json_object(bundle / GENIE_CONFIG)["dialog"]["context"]["eos-token"]
        if set(stops if isinstance(stops, list) else [stops]) != set(texts.stop_tokens):
            yield "list of stop tokens"
    grammar = None if model_source.changes("chat.grammar") else texts.grammar
    if grammar and shipped(grammar.file_name) not in (None, grammar.text):
        yield "grammar"


def _vocabulary(file: Path) -> str:
    saved = read_json_object(file)
    added = sorted((token["id"], token["content"]) for token in saved.get("added_tokens", ()))
    return json.dumps([saved.get("model", {}).get("vocab"), added], sort_keys=True)


def _causes(
    model_source: ModelSource, manifest: dict[str, Any], sources: dict[str, Any], recipe: Recipe
) -> Iterator[str]:
    if model_source.changed:
        yield f"--set changes {', '.join(sorted(model_source.changed))}"
    tokens = sources["calibration_tokens"]
    if manifest.get("sources", {}).get("calibration_tokens", tokens) != tokens:
        yield "the calibration tokens"
    if (bits := manifest["config"]["quantizer"]["kv_cache"]["bits"]) != recipe.kv_cache.bits:
        yield f"the KV cache has {recipe.kv_cache.bits} bits, not {bits}"
    versions = all_versions()
    for package in _QUANTIZING_PACKAGES:
        if (version := manifest.get("versions", {}).get(package)) not in (None, versions[package]):
            yield f"{package} is {versions[package]}, not {version}"


def _advice(model_source: ModelSource) -> str:
    if model_source.runs_as_it_is():
        without = " and no --set" if model_source.changed else ""
        command = "embed" if model_source.embeds() else "chat"
        return f"`{command}` and `serve` with --compiled{without} run the bundle's own binaries."
    return (
        "This host cannot run the bundle's own binaries, even with --compiled. To try the model "
        "that ships, export it again."
    )
