"""Simulate a decode and a prefill step of a random model, and time the compiler on both graphs.

python scripts/device_speed.py /tmp/speed
python scripts/device_speed.py /tmp/speed --baseline ../other-checkout --soc-model 52 72
python scripts/device_speed.py /tmp/speed --vocabulary 128256 --set quantizer.head.bits=4

By default the model is two layers of Llama-3.2-1B's shape with a vocabulary of 4,096, at w4a16,
context 4096 and prefill 128, in one split. Each checkout lowers its own graphs; this one's compiler
options are used for all. docs/performance.md has the results.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from measure import QEXPORT, print_row

from qexport.qnn.compiler import compile_binary
from qexport.qnn.cycles import simulate_step
from qexport.qnn.socs import SIMULATED_SOC_MODELS, SOCS

SCRIPTS = Path(__file__).absolute().parent
CHIP = next(soc for soc in SOCS if soc.id == "SA8775P")
# Speed does not depend on the values of the weights, so quantize them in the quickest way.
CONFIG = {
    "quantizer": {"preset": "w4a16", "rounding": "nearest"},
    "calibration": {"tokens": 128, "sequence_length": 64},
    "evaluation": {"tokens": 0},
    "target": {"soc": CHIP.id, "context_length": 4096, "prefill_length": 128, "splits": 1},
}

Result = TypeVar("Result")


def write_model(shape: str, layers: int, vocabulary: int, window: int | None, work: Path) -> Path:
    folder = work / f"{shape}-{layers}-{vocabulary}-{window}"
    if not (folder / "config.json").exists():
        from random_checkpoint import SHAPES, write_checkpoint  # slow: it imports torch

        if shape not in SHAPES:
            sys.exit(f"--shape: {shape} is not one of {', '.join(SHAPES)}.")
        changes = {"num_hidden_layers": layers, "vocab_size": vocabulary}
        changes |= {"sliding_window": window} if window else {}
        write_checkpoint(SHAPES[shape] | changes, folder)
    return folder


def lower(checkout: Path, model: Path, settings: list[str], scratch: Path) -> list[Path]:
    """The ONNX files that a checkout's own command writes, into an empty cache."""
    config = scratch / "config.yaml"
    config.write_text(json.dumps(CONFIG | {"model": {"id": str(model)}}))
    command = [*QEXPORT, "run", str(config), "--until=lower", f"--cache-dir={scratch / 'cache'}"]
    done = subprocess.run(
        [*command, *(f"--set={setting}" for setting in settings)],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    graphs = sorted(scratch.glob("cache/entries/lower-*/**/*.onnx"))
    return graphs or sys.exit(f"{checkout} left no ONNX files in its cache's entries/lower-*.")


def compile_cpu_seconds(graphs: list[Path], scratch: Path) -> float:
    start = time.process_time()
    compile_binary(graphs, CHIP, scratch / "compiled.bin")
    return time.process_time() - start


def in_child(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a silent child process, as Qualcomm's libraries print and leak memory."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_silence) as pool:
        return pool.submit(function, *arguments).result()


def _silence() -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def measure(checkout: Path, model: Path, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=model.parent) as name:
        scratch = Path(name)
        graphs = lower(checkout, model, args.set, scratch)
        splits = [[g for g in graphs if g.parent == one] for one in {g.parent for g in graphs}]
        seconds = sum(in_child(compile_cpu_seconds, split, scratch) for split in splits)
        print_row(checkout, "all", CHIP.soc_model, "", "", "", f"{seconds:.1f}")
        for soc_model in args.soc_model:
            for graph in graphs:
                step = in_child(simulate_step, graph, soc_model)
                kind = "decode" if graph.stem.startswith("token") else "prefill"
                traffic = (f"{count / 1e6:.1f}" for count in (step.read_bytes, step.spilled_bytes))
                label = f"{kind} ({graph.stem})"
                print_row(checkout, label, soc_model, step.microseconds, *traffic, "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", type=Path, help="a folder for the random checkpoint, which is kept")
    parser.add_argument("--baseline", type=Path, help="another checkout, to measure first")
    parser.add_argument("--shape", default="llama-3.2-1b", help="as in random_checkpoint.py")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--window", type=int, help="in place of the shape's sliding window")
    parser.add_argument("--lora-rank", type=int, help="add a switchable adapter on every linear")
    parser.add_argument(
        "--soc-model", type=int, nargs="+", default=[CHIP.soc_model], choices=SIMULATED_SOC_MODELS
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE")
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "qexport" / "__main__.py").exists():
        parser.error(f"--baseline: {args.baseline} is not a checkout of qexport")

    model = write_model(args.shape, args.layers, args.vocabulary, args.window, args.work.absolute())
    if args.lora_rank:
        from random_checkpoint import write_lora

        config = json.loads((model / "config.json").read_text())
        args.set.append(f"model.adapters.lora={write_lora(config, args.lora_rank, model / 'lora')}")
    columns = ["Checkout", "Graph", "soc_model", "Step, us", "Read, MB", "Spilled, MB"]
    print_row(*columns, "Compile, CPU s")
    print_row(*["---"] * (len(columns) + 1))
    for checkout in filter(None, [args.baseline, SCRIPTS.parent]):
        measure(checkout.absolute(), model, args)


if __name__ == "__main__":
    main()
