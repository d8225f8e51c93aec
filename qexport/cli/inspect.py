"""qexport inspect"""

from pathlib import Path
from typing import Any

from qexport.bundle.binaries import check_binaries
from qexport.bundle.manifest import (
    bundles_in,
    check_files,
    read_manifest,
    refuse_incomplete,
    refusing_damage,
)
from qexport.cache.digests import hash_file
from qexport.cli.output import print_json, print_line, print_table
from qexport.errors import QualityError
from qexport.qnn.backends import local
from qexport.units import size


def inspect(folder: Path, as_json: bool) -> None:
    """Show a bundle, or each bundle in a folder of several chips."""
    folder = folder.expanduser()
    bundles = bundles_in(folder)
    found = [_inspect(bundle, as_json) for bundle in bundles]
    if as_json:
        print_json(found[0] if bundles == [folder] else found)
    bad = [
        f"{bundle.relative_to(folder) / name} ({state})"
        for bundle, manifest in zip(bundles, found, strict=True)
        for name, state in manifest["checksums"].items()
        if state != "ok"
    ]
    if bad:
        raise QualityError(f"Wrong checksums: {', '.join(bad)}. Export or copy the bundle again.")
    wrong = [
        f"{bundle.relative_to(folder) / name} does not match the manifest: {'; '.join(faults[:3])}."
        for bundle, manifest in zip(bundles, found, strict=True)
        for name, faults in (manifest["binaries"] or {}).items()
        if faults
    ]
    if wrong:
        raise QualityError("\n".join([*wrong, "Export the bundle again."]))


def _inspect(bundle: Path, quiet: bool) -> dict[str, Any]:
    manifest = read_manifest(bundle)
    with refusing_damage(bundle):
        refuse_incomplete(bundle, manifest)
        states = check_files(bundle, manifest, hash_file)
        binaries = check_binaries(bundle, manifest) if local.runs_here() else None
        if not quiet:
            _print(manifest, states, binaries)
    return manifest | {"checksums": states, "binaries": binaries}


def _print(
    manifest: dict[str, Any], states: dict[str, str], binaries: dict[str, list[str]] | None
) -> None:
    recipe, revision = manifest["config"]["quantizer"], manifest["model_revision"]
    contexts = manifest.get("context_lengths") or manifest["config"]["target"]["context_length"]
    print_line(f"{manifest['model']}{f' at {revision[:12]}' if revision else ''}", "bold")
    kind = f"{recipe['kv_cache']['bits']}-bit KV cache"
    if embedder := manifest.get("embedder"):
        kind = f"vectors of {embedder['vector_size']}"
    print_line(
        f"{recipe['preset']}, {kind}, context {contexts}\n"
        f"{manifest['soc']} (HTP {manifest['htp_arch']}, VTCM {manifest['vtcm_mb'] or '?'} MB), "
        f"QAIRT {manifest['least_qairt'] or 'of AI Hub'} or newer"
    )
    rows = [
        [name, graph["file"], str(len(graph["inputs"])), str(len(graph["outputs"]))]
        for name, graph in manifest["graphs"].items()
    ]
    print_table([["Graph", "File", "Inputs", "Outputs"], *rows])
    rows = [[name, size(file["bytes"]), states[name]] for name, file in manifest["files"].items()]
    print_table([["File", "Size", "Checksum"], *rows])
    print_line()
    if binaries is None:
        print_line("The binaries were not opened, since QNN's libraries do not run on this host.")
    elif binaries and not any(binaries.values()):
        print_line("Each binary has the manifest's chip, graphs, tensors and encodings.")
