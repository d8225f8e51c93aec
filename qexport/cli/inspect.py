"""qexport inspect"""

from pathlib import Path
from typing import Any

from qexport.bundle.manifest import MANIFEST_FILE, check_files, read_manifest, refuse_incomplete
from qexport.cache.digests import hash_file
from qexport.cli.output import print_json, print_line, print_table
from qexport.errors import InputError, QualityError
from qexport.units import size


def inspect(folder: Path, as_json: bool) -> None:
    folder = folder.expanduser()
    manifest = read_manifest(folder)
    try:
        refuse_incomplete(folder, manifest)
        states = check_files(folder, manifest, hash_file)
        if as_json:
            print_json(manifest | {"checksums": states})
        else:
            _print(manifest, states)
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / MANIFEST_FILE} is damaged. Export or copy it again.") from None
    if bad := [f"{name} ({state})" for name, state in states.items() if state != "ok"]:
        raise QualityError(f"Wrong checksums: {', '.join(bad)}. Export or copy the bundle again.")


def _print(manifest: dict[str, Any], states: dict[str, str]) -> None:
    recipe, revision = manifest["config"]["quantizer"], manifest["model_revision"]
    print_line(f"{manifest['model']}{f' at {revision[:12]}' if revision else ''}", "bold")
    print_line(
        f"{recipe['preset']}, {recipe['kv_cache']['bits']}-bit KV cache, "
        f"context {manifest['config']['target']['context_length']}\n"
        f"{manifest['soc']} (HTP {manifest['htp_arch']}, VTCM {manifest['vtcm_mb'] or '?'} MB), "
        f"QAIRT {manifest['qairt_version'] or 'of AI Hub'} or newer"
    )
    rows = [
        [name, graph["file"], str(len(graph["inputs"])), str(len(graph["outputs"]))]
        for name, graph in manifest["graphs"].items()
    ]
    print_table([["Graph", "File", "Inputs", "Outputs"], *rows])
    rows = [[name, size(file["bytes"]), states[name]] for name, file in manifest["files"].items()]
    print_table([["File", "Size", "Checksum"], *rows])
