"""Reading a bundle's manifest, and checking the files against it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from qexport.cache.versions import BUNDLE_FORMAT
from qexport.errors import InputError
from qexport.files import read_json_object

MANIFEST_FILE = "manifest.json"
PROMPT_FILE, ANSWER_FILE = "sample_prompt.txt", "sample_answer.txt"
LONG_PROMPT_FILE, LONG_ANSWER_FILE = "long_prompt.txt", "long_answer.txt"
STOP_TOKENS_FILE, PROMPT_LIMIT_FILE = "stop_tokens.txt", "longest_prompt.txt"
FIRST_TURN_FILE, LATER_TURN_FILE = "first_turn.txt", "later_turn.txt"
SYSTEM_PROMPT_FILE = "system_prompt.txt"
PLACEHOLDER = "{prompt}"  # for the user's text, in the two turns
REPORT_JSON, REPORT_HTML = "report.json", "report.html"
README_FILE = "README.md"
TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE = "chat_template.jinja", "tokenizer_config.json"
GENERATOR = "qexport"
_MALFORMED = (KeyError, TypeError, AttributeError, ValueError)


def read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST_FILE
    manifest = read_json_object(file) if file.is_file() else {}
    if manifest.get("generator") != GENERATOR or not isinstance(manifest.get("files"), dict):
        raise InputError(
            f"{folder} is not a qexport bundle: it has no {MANIFEST_FILE} of ours. "
            "Give the folder that `output` names."
        )
    if manifest.get("format_version") not in range(1, BUNDLE_FORMAT + 1):
        raise InputError(f"{folder} was written by a newer qexport. Upgrade qexport.")
    migrate_manifest(manifest)
    return manifest


def bundles_in(folder: Path) -> list[Path]:
    """List the bundles of a folder that has one for each chip, or else give the folder itself."""
    inner = [] if (folder / MANIFEST_FILE).exists() else folder.glob(f"[!.]*/{MANIFEST_FILE}")
    return sorted(file.parent for file in inner) or [folder]


def migrate_manifest(manifest: dict[str, Any]) -> None:
    """Bring an earlier release's manifest to today's form.

    A part that is missing or damaged is skipped, and reported by the code that needs it.
    """
    manifest.setdefault("least_qairt", manifest.get("qairt_version"))
    # Where the sample answer has a near tie was not recorded, nor whether it is whole.
    manifest.setdefault("sample_answer", {"certain": None, "is_whole": False})
    manifest.setdefault("long_answer", None)
    with contextlib.suppress(*_MALFORMED):  # data files were keyed by their names
        for data in manifest["sources"]["data"].values():
            data["files"] = data["files"] and by_position(data["files"])
    with contextlib.suppress(*_MALFORMED):
        # Before model.vision, no vision encoder was exported.
        manifest["config"]["model"].setdefault("vision", False)
        # Before target.runtime, a bundle was for Genie alone, and got no shorter context lengths.
        if "runtime" not in (target := manifest["config"]["target"]):
            target["runtime"] = ["genie"] if int(manifest["htp_arch"].lstrip("v")) >= 73 else []
            if not isinstance(target["context_length"], list):
                target["context_length"] = [target["context_length"]]
        manifest.setdefault("runs_in_genie", bool(target["runtime"]))


def by_position(checksums: Mapping[str, str]) -> dict[str, str]:
    """Key the checksums of data files by the order in which they are read, and not by name."""
    return {str(position): checksum for position, checksum in enumerate(checksums.values(), 1)}


@contextlib.contextmanager
def refusing_damage(folder: Path) -> Iterator[None]:
    """Report a field of the manifest that is missing or malformed."""
    try:
        yield
    except _MALFORMED:
        raise InputError(f"{folder / MANIFEST_FILE} is damaged. Export or copy it again.") from None


def refuse_incomplete(folder: Path, manifest: dict[str, Any]) -> None:
    """Refuse a manifest that lacks a binary.

    Checksums vouch for a bundle only if the manifest has one for each graph's binary.
    """
    binaries = {graph["file"] for graph in manifest["graphs"].values()}
    if not manifest["files"] or not binaries:
        fault = f"it lists no {'graphs' if manifest['files'] else 'files'}"
    elif unlisted := sorted(binaries - manifest["files"].keys()):
        fault = f"it has no checksum for {', '.join(unlisted)}"
    else:
        return
    raise InputError(f"{folder / MANIFEST_FILE} is damaged: {fault}. Export or copy it again.")


def inside(folder: Path, name: str) -> Path:
    """Locate a listed file. No name in a manifest leads out of its bundle."""
    return folder.joinpath(*(part for part in name.split("/") if part != ".."))


def check_files(
    folder: Path, manifest: dict[str, Any], digest: Callable[[Path], str]
) -> dict[str, str]:
    """Tell each listed file's state: ok, missing or changed."""

    def state(name: str, listed: dict[str, Any]) -> str:
        file = inside(folder, name)
        if not file.is_file():
            return "missing"
        same = file.stat().st_size == listed["bytes"] and digest(file) == listed["sha256"]
        return "ok" if same else "changed"

    return {name: state(name, listed) for name, listed in manifest["files"].items()}
