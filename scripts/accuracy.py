"""Each preset's KL and perplexity rise, from a calibration text and an evaluation text.

python scripts/accuracy.py calibration.txt evaluation.txt
python scripts/accuracy.py builtin evaluation.txt --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import tempfile
from pathlib import Path

from measure import export, print_row

from qexport.config.presets import PRESETS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration", help="a text file, or builtin")
    parser.add_argument("evaluation", help="a text file, or builtin")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--presets", nargs="+", default=list(PRESETS), choices=list(PRESETS))
    parser.add_argument("--tokens", type=int, default=16384, help="to score, in windows of 512")
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE")
    parser.add_argument("--work", type=Path, help="keep the cache here; by default runs are cold")
    args = parser.parse_args()

    print_row("Preset", "KL", "Perplexity rise", "Same top token", "Quantizing")
    print_row(*["---"] * 5)
    for preset in args.presets:
        settings = {
            "model.id": args.model,
            "quantizer.preset": preset,
            "calibration.data": args.calibration,
            "evaluation.data": args.evaluation,
            "evaluation.tokens": args.tokens,
            "evaluation.max_kl": 1000,  # this measures, so a bad figure must be printed too
        }
        flags = ["--until=evaluate", *(f"--set={override}" for override in args.set)]
        with tempfile.TemporaryDirectory() as work:
            run = export(args.work or Path(work), settings, *flags)
        quality = run.report["quality"]
        print_row(
            preset,
            f"{quality['kl']:.4f}",
            f"{quality['quantized_ppl'] / quality['float_ppl'] - 1:.1%}",
            f"{quality['top1']:.1%}",
            f"{run.seconds('export', 'prepare', 'calibrate', 'convert'):.0f} s",
        )


if __name__ == "__main__":
    main()
