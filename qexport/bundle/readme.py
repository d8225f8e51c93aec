"""Writes the README.md from which someone who has only the bundle can ship it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qexport import units
from qexport.bundle.manifest import PLACEHOLDER
from qexport.bundle.platforms import PLATFORMS
from qexport.bundle.private import HIDDEN
from qexport.data.prepared import Texts
from qexport.genie.config import USUAL_PATH_KEYS, path_keys
from qexport.qairt import IN_QUALCOMMS_APPS, is_newer
from qexport.report import markdown, tables, verdict
from qexport.report.results import Report


def render_readme(
    manifest: Mapping[str, Any],
    report: Report,
    texts: Texts,
    files: Sequence[str],
    dialog: Mapping[str, Any],
    **facts: object,
) -> str:
    """Write the README of a model that generates text. `facts` are more variables for it."""
    paths, sampler = path_keys(dialog), dialog.get("sampler", {})
    return render_template(
        "README.md.jinja",
        manifest,
        report,
        placeholder=PLACEHOLDER,
        path_keys=paths,
        unresolved_in_chat_app=[key for key in paths if key not in USUAL_PATH_KEYS],
        is_greedy=sampler.get("temp") == 0 or sampler.get("top-k") == 1,
        texts=texts,
        files=files,
        **facts,
    )


def render_template(name: str, manifest: Mapping[str, Any], report: Report, **facts: object) -> str:
    """Write a bundle's README. It holds no time, so that the same export gives the same bytes."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qexport", "bundle/templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "text": markdown.escaped,
        "table": markdown.table,
        "literal": json.dumps,
        "legible": lambda text: markdown.printable(json.dumps(text, ensure_ascii=False)),
        "short": lambda name: name.removeprefix(HIDDEN),
    }
    (bundle,) = report.bundles
    return environment.get_template(name).render(
        manifest=manifest,
        config=manifest["config"],
        report=report,
        bundle=bundle,
        headline=verdict.headline(report),
        tables=tables,
        size=units.size,
        platform=PLATFORMS[bundle.platform],
        name=re.sub(r"[^a-z0-9]+", "-", manifest["model"].rpartition("/")[2].lower()).strip("-")
        or "model",
        apps_qairt=IN_QUALCOMMS_APPS,
        is_newer=is_newer,
        **facts,
    )
