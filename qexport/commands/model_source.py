"""What `generate`, `chat` and `profile` work on: a config, or the config that made a bundle."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.bundle.manifest import (
    MANIFEST_FILE,
    TEMPLATE_FILE,
    TOKENIZER_SETTINGS_FILE,
    read_manifest,
)
from qexport.bundle.private import HIDDEN, path_places
from qexport.bundle.reports import read_host_paths
from qexport.checkpoint.sentence_transformers import is_embedder
from qexport.checkpoint.source import locate, read_config
from qexport.config.loader import config_from, load_config
from qexport.config.schema import BUILTIN, Config
from qexport.errors import InputError
from qexport.model.vision import has_vision_encoder
from qexport.qairt import is_newer
from qexport.qnn.backends import local
from qexport.report.compare import flattened
from qexport.text.grammar import GRAMMAR_FILES
from qexport.text.tools import TOOLS_FILE

# The settings that, beside the data's files, decide the calibration's tokens.
_SHAPES_CALIBRATION = ("calibration", "chat", "model")
_FOLLOW_THE_PRESET = (
    ("quantizer", "embedding"),
    ("quantizer", "rounding"),
    ("calibration", "tokens"),
)


@dataclass(frozen=True)
class ModelSource:
    config: Config
    bundle: Path | None = None
    manifest: dict[str, Any] | None = None
    changed: frozenset[str] = frozenset()  # the dotted keys in which overrides make it differ

    def embeds(self) -> bool:
        """Tell whether it is an embedding model."""
        if self.manifest and not self.changes("model.id", "model.revision"):
            return "embedder" in self.manifest
        model = self.config.model
        return is_embedder(locate(model.id, "model.id", model.revision))

    def takes_pictures(self) -> bool:
        model = self.config.model
        if self.manifest and not self.changed:
            return "tiling" in self.manifest
        return bool(model.vision) and has_vision_encoder(
            read_config(locate(model.id, "model.id", model.revision))
        )

    def runs_as_it_is(self) -> bool:
        """Tell whether Genie can run the bundle's own binaries here.

        An x86 host cannot load weight-shared binaries, nor those of a newer compiler than its own,
        and the first bundles have no template.
        """
        if not (manifest := self.manifest):
            return False
        has_template = TOKENIZER_SETTINGS_FILE in manifest["files"]
        loads = not is_newer(manifest["qairt_version"] or "", local.qairt_version() or "")
        has_genie = bool(manifest.get("runtimes", self.config.target.runtime))
        is_shared = manifest["config"]["target"]["weight_sharing"]
        return has_genie and loads and ("embedder" in manifest or (has_template and not is_shared))

    def changes(self, *keys: str) -> bool:
        """Tell whether an override changes one of these dotted keys, or a key below one."""
        return any(f"{dotted}.".startswith(f"{key}.") for dotted in self.changed for key in keys)

    def has_sources(self, keys: str) -> bool:
        places = path_places(self.config.model_dump(mode="json"))
        return not any(d.startswith(keys) and _is_unknown(part[key]) for d, part, key in places)

    def require_sources(self, keys: str | tuple[str, ...] = _SHAPES_CALIBRATION) -> None:
        """Raise an InputError if the bundle came without the paths that it was made from."""
        for dotted, section, key in path_places(self.config.model_dump(mode="json")):
            if dotted.startswith(keys) and _is_unknown(section[key]):
                raise InputError(
                    f"{self.bundle} is exported anew for this, but holds no path of the host that "
                    f"made it, and its .report folder is not beside it. Say where "
                    f"{Path(section[key]).name} is, with --set {dotted}=PATH."
                )


def _is_unknown(path: str) -> bool:
    return f"/{HIDDEN}" in path


def open_model_source(path: Path, overrides: Sequence[str]) -> ModelSource:
    path = path.expanduser().absolute()
    if not path.is_dir():
        return ModelSource(load_config(path, overrides))
    chips = sorted(file.parent.name for file in path.glob(f"[!.]*/{MANIFEST_FILE}"))
    if chips and not (path / MANIFEST_FILE).exists():
        raise InputError(f"{path} holds several bundles. Give one of them: {', '.join(chips)}.")
    manifest = read_manifest(path)
    try:
        values = _as_asked(manifest, path)
    except (KeyError, TypeError, AttributeError, StopIteration):
        raise InputError(f"{path / MANIFEST_FILE} is damaged. Export or copy it again.") from None
    made, config = _configs(values, overrides, path / MANIFEST_FILE)
    before, after = (dict(flattened(each.model_dump(mode="json"))) for each in (made, config))
    for keys, dumped in ((before, made), (after, config)):
        keys |= {f"model.adapters.{name}": at for name, at in dumped.model.adapters.items()}
        del keys["model.adapters"]
    changed = {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}
    changed -= {key for key in changed if _is_unknown(str(before.get(key)))}
    return ModelSource(config, path, manifest, frozenset(changed))


def _configs(values: dict[str, Any], overrides: Sequence[str], file: Path) -> tuple[Config, Config]:
    """Validate a manifest's config, without the overrides and with them.

    A manifest spells out every default, and those would overrule a new `quantizer.preset`. So a
    new preset replaces the weights' format, and each other key that the old preset had decided.
    """

    def validated(given: dict[str, Any], changes: Sequence[str] = ()) -> Config:
        return config_from(copy.deepcopy(given), changes, file)

    made, config = validated(values), validated(values, overrides)
    if config.quantizer.preset == made.quantizer.preset:
        return made, config
    for section, key in _FOLLOW_THE_PRESET:
        without = copy.deepcopy(values)
        without.get(section, {}).pop(key, None)
        if validated(without).model_dump() == made.model_dump():
            values = without
    return made, validated(values | {"quantizer": values["quantizer"] | {"weights": {}}}, overrides)


def _as_asked(manifest: dict[str, Any], bundle: Path) -> dict[str, Any]:
    """Return the bundle's config as its run received it, for its chip, commit and template."""
    config = copy.deepcopy(dict(manifest["config"]))
    recipe, target, chat = config["quantizer"], config["target"], config.get("chat", {})
    recipe["rules"] = recipe["rules"][: len(recipe["rules"]) - len(manifest["chosen_rules"])]
    if manifest.get("chosen_kv_bits"):
        recipe["kv_cache"]["bits"] = "auto"
    if manifest.get("chosen_runtimes"):
        target["runtime"] = None
    paths = read_host_paths(bundle)
    for dotted, section, key in path_places(config):
        if section[key].startswith(HIDDEN):
            section[key] = paths.get(dotted, section[key])
    if isinstance(chips := target["soc"], list):
        target["soc"] = next(
            chip
            for chip in chips
            if manifest["soc"] == (chip if isinstance(chip, str) else chip["id"])
        )
    if "evaluation" in config and config["evaluation"].get("data", "").startswith(HIDDEN):
        config["evaluation"]["data"] = BUILTIN
    if "evaluation" in config and config["evaluation"].get("images", "").startswith(HIDDEN):
        config["evaluation"]["images"] = BUILTIN
    if chat.get("template"):
        chat["template"] = str(bundle / TEMPLATE_FILE)
    if chat.get("tools"):
        chat["tools"] = str(bundle / TOOLS_FILE)
    if (chat.get("grammar") or {}).get("json_schema"):
        chat["grammar"]["json_schema"] = str(bundle / GRAMMAR_FILES["json-schema"])
    config["model"]["revision"] = manifest["model_revision"] or config["model"]["revision"]
    return config
