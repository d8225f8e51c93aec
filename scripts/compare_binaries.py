"""Export the same models from two checkouts, and compare the checksums of what they make.

    python scripts/compare_binaries.py ../before .
    python scripts/compare_binaries.py ../before . --quick --families llama gemma4 --bits 4

Use it to show that a refactor changes no binary. It exports each tiny family of tests/tiny.py at 8
and 4 bits, and exits with 1 if any file differs. A checkout's checksums are kept in --work under a
digest of its source, so a later run exports only from the checkout that has changed.
"""

import argparse
import gc
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = {8: "w8a16", 4: "w4a16"}
CONFIG = """\
calibration: {tokens: 1024, sequence_length: 64}
evaluation: {tokens: 0}
target: {soc: SM8750, context_length: 128, prefill_length: 16, verify: false}
"""


def checksum(file):
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest_of_files(folder):
    files = sorted(f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
    return [[str(file.relative_to(folder)), checksum(file)] for file in files]


def tiny_model(family, work):
    """Save a family's tiny model once, so that both checkouts read the same bytes."""
    folder = work / "models" / checksum(ROOT / "tests" / "tiny.py")[:16] / family
    if not folder.exists():
        from tests import tiny

        tiny.save(tiny.make_model(family), folder.with_suffix(".partial")).rename(folder)
    return str(folder)


def export(jobs, quick):
    """Run each job with the qexport on PYTHONPATH, and write its checksums to the job's file."""
    import qexport

    if quick:  # import torch once, and not once for each task
        from qexport.execution import session
        from tests.conftest import InlinePool

        session.LocalPool = InlinePool
    with tempfile.TemporaryDirectory() as scratch:
        cache, config_file = Path(scratch, "cache"), Path(scratch, "config.yaml")
        config_file.write_text(CONFIG)
        for number, (result_file, settings) in enumerate(jobs.items()):
            output = Path(scratch, f"bundle-{number}")
            config = qexport.load_config(config_file, [*settings, f"output={output}"])
            qexport.run(config, until="plan", cache_dir=cache)  # it lowers a probe of the compiler
            earlier = set(cache.rglob("*.onnx"))
            qexport.run(config, until="lower" if quick else "package", cache_dir=cache)
            files = {file.name: file for file in output.glob("*.bin")}
            for graph in set(cache.rglob("*.onnx")) - earlier:
                weights = next(graph.parent.glob("weights*"))
                files |= {graph.name: graph, f"the weights of {graph.name}": weights}
            if not files:
                sys.exit(f"{settings} made no file to compare.")
            Path(result_file).write_text(json.dumps({n: checksum(f) for n, f in files.items()}))
    gc.unfreeze()  # or triton, which torch imports, reports the frozen objects as leaks


def checksums(checkout, cases, quick, work):
    """Give each case's checksums by file name, exporting the cases that have none stored."""
    source = digest_of_files(checkout / "qexport")
    result_files = {}
    for name, settings in cases.items():
        key = json.dumps([source, CONFIG, settings, quick]).encode()
        result_files[name] = work / f"{hashlib.sha256(key).hexdigest()[:32]}.json"
    if jobs := {str(file): cases[name] for name, file in result_files.items() if not file.exists()}:
        print(f"Running {len(jobs)} exports from {checkout}", flush=True)
        command = [sys.executable, __file__, "--export", json.dumps([jobs, quick])]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        if subprocess.run(command, env=environment).returncode:
            sys.exit(f"An export from {checkout} failed.")
    return {name: json.loads(file.read_text()) for name, file in result_files.items()}


def differing_files(first, second):
    return sorted(name for name in first.keys() | second if first.get(name) != second.get(name))


def main():
    sys.path.insert(0, str(ROOT))
    from tests.tiny_text import TEXTS

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkouts", nargs=2, type=Path, metavar="CHECKOUT")
    parser.add_argument("--families", nargs="*", choices=TEXTS, default=list(TEXTS))
    parser.add_argument("--bits", nargs="+", type=int, choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--smollm", action="store_true", help=f"also export {SMOLLM}")
    parser.add_argument("--quick", action="store_true", help="stop at the lowered ONNX graphs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "compare_binaries")
    arguments = parser.parse_args()
    for checkout in arguments.checkouts:
        if not (checkout / "qexport" / "__init__.py").is_file():
            parser.error(f"{checkout} is not a checkout of qexport")

    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    models = {family: tiny_model(family, work) for family in arguments.families}
    models |= {"SmolLM2-135M": SMOLLM} if arguments.smollm else {}
    if not models:
        parser.error("there is nothing to compare: name a family, or add --smollm")
    cases = {
        f"{name} at {bits} bits": [
            f"model.id={model}",
            f"quantizer.preset={PRESETS[bits]}",
            *arguments.set,
        ]
        for name, model in models.items()
        for bits in arguments.bits
    }
    first, second = (
        checksums(checkout.resolve(), cases, arguments.quick, work)
        for checkout in arguments.checkouts
    )
    differences = {name: differing_files(first[name], second[name]) for name in cases}
    for name, files in differences.items():
        verdict = f"DIFFERENT: {', '.join(files)}" if files else f"{len(first[name])} files match"
        print(f"{name}: {verdict}")
    return int(any(differences.values()))


if __name__ == "__main__":
    sys.exit(export(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--export"] else main())
