"""Each preset's KL on one or more texts, and how many right answers it keeps.

python scripts/accuracy.py builtin wikitext.txt code.txt --tasks
python scripts/accuracy.py wiki.txt other.txt --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import tempfile
from pathlib import Path

from measure import CHECKOUT, export, print_row

from qexport.config.presets import PRESETS

TASKS = Path(__file__).absolute().with_name("tasks.jsonl")  # model-written


def measure(args: argparse.Namespace, preset: str, work: Path) -> list[str]:
    def report(**evaluation: object) -> dict:
        settings = {
            "model.id": args.model,
            "quantizer.preset": preset,
            "calibration.data": args.calibration,
            "target.context_length": 512,
            "evaluation.max_kl": 1000,  # this measures, so a bad figure must be printed too
        } | {f"evaluation.{key}": value for key, value in evaluation.items()}
        flags = ["--until=evaluate", *(f"--set={override}" for override in args.set)]
        return export(work, settings, *flags, checkout=args.checkout.absolute()).report

    cells = [
        f"{report(data=text, tokens=args.tokens)['quality']['kl']:.4f}" for text in args.evaluation
    ]
    if args.tasks:
        task = report(prompts=TASKS, tokens=0, answer_tokens=20, match="contains", max_lost=1000)[
            "task"
        ]
        cells.append(f"{task['float_correct']}, {task['quantized_correct']}; {task['lost']} lost")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration", help="a text file, or builtin")
    parser.add_argument("evaluation", nargs="+", help="text files, or builtin")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--presets", nargs="+", default=list(PRESETS), choices=list(PRESETS))
    parser.add_argument("--tokens", type=int, default=4096, help="of each text, in windows of 512")
    parser.add_argument("--tasks", action="store_true", help="right answers: float, quantized")
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE")
    parser.add_argument("--checkout", type=Path, default=CHECKOUT, help="measure another one")
    parser.add_argument("--work", type=Path, help="keep the cache here")
    args = parser.parse_args()

    columns = ["Preset", *(Path(text).stem for text in args.evaluation), *["Answers"] * args.tasks]
    print_row(*columns)
    print_row(*["---"] * len(columns))
    with tempfile.TemporaryDirectory() as work:
        for preset in args.presets:
            print_row(preset, *measure(args, preset, args.work or Path(work)))


if __name__ == "__main__":
    main()
