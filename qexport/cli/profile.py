"""qexport profile"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from qexport.cli.output import print_json, print_table
from qexport.cli.progress import show_progress
from qexport.config.loader import load_config
from qexport.execution.session import Options
from qexport.inference import timing


def profile(file: Path, overrides: Sequence[str], options: Options, as_json: bool) -> None:
    config = load_config(file, overrides)
    with show_progress() as listener:
        speeds = timing.on_device(config, replace(options, listener=listener))
    if as_json:
        print_json([asdict(speed) for speed in speeds])
        return
    rows = [
        [
            f"{s.device}",
            s.phase,
            f"{s.context_length}",
            f"{s.step_ms:.1f} ms",
            f"{s.tokens_per_s:,.1f}",
        ]
        for s in speeds
    ]
    print_table([["Device", "Phase", "Context", "Step", "Tokens/s"], *rows])
