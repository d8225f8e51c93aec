"""What `generate`, `chat` and `profile` work on: a config, or the config that made a bundle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.bundle.manifest import MANIFEST_FILE, TEMPLATE_FILE, read_manifest
from qexport.config.loader import config_from, load_config
from qexport.config.schema import Config
from qexport.errors import InputError


@dataclass(frozen=True)
class Subject:
    config: Config
    bundle: Path | None = None  # only if no override has changed it
    manifest: dict[str, Any] | None = None

    def check_sources(self, sources: dict[str, Any], warn: Callable[[str], None]) -> None:
        """A bundle is made again from its sources, so they must still be the same."""
        if self.manifest and "sources" not in self.manifest:
            warn(
                f"{self.bundle} is from an earlier release, which lists no sources. Its config is "
                "exported anew, and that model may differ from the bundle's."
            )
        made_from = (self.manifest or {}).get("sources", sources)
        for part in ("weights", "adapter", "adapters", "calibration_tokens"):
            if made_from.get(part) != sources.get(part):
                raise InputError(
                    f"{self.bundle} was made from other {part.replace('_', ' ')} than its config "
                    "gives now, so this would not be its model. Restore them, or give a config."
                )


def open_subject(path: Path, overrides: Sequence[str]) -> Subject:
    path = path.expanduser().absolute()
    if not path.is_dir():
        return Subject(load_config(path, overrides))
    chips = sorted(file.parent.name for file in path.glob(f"[!.]*/{MANIFEST_FILE}"))
    if chips and not (path / MANIFEST_FILE).exists():
        raise InputError(f"{path} holds several bundles. Give one of them: {', '.join(chips)}.")
    manifest = read_manifest(path)
    try:
        values = _as_asked(manifest, path)
    except (KeyError, TypeError, AttributeError, StopIteration):
        raise InputError(f"{path / MANIFEST_FILE} is damaged. Export or copy it again.") from None
    config = config_from(values, overrides, path / MANIFEST_FILE)
    return Subject(config) if overrides else Subject(config, path, manifest)


def _as_asked(manifest: dict[str, Any], bundle: Path) -> dict[str, Any]:
    """The bundle's config as its run began with it, for its own chip, commit and template."""
    config = dict(manifest["config"])
    recipe, target, chat = config["quantizer"], config["target"], config.get("chat", {})
    recipe["rules"] = recipe["rules"][: len(recipe["rules"]) - len(manifest["chosen_rules"])]
    if isinstance(chips := target["soc"], list):
        target["soc"] = next(
            chip
            for chip in chips
            if manifest["soc"] == (chip if isinstance(chip, str) else chip["id"])
        )
    if chat.get("template"):
        chat["template"] = str(bundle / TEMPLATE_FILE)
    config["model"]["revision"] = manifest["model_revision"] or config["model"]["revision"]
    return config
