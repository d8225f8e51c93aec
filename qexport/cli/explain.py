"""qexport explain"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from qexport.cli.output import print_json, print_line, print_table
from qexport.cli.progress import show_progress
from qexport.commands import explanation
from qexport.commands.explanation import Answers
from qexport.commands.model_source import open_model_source
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.report import tables

_SHOWN_TENSORS = 15


def explain(
    path: Path,
    prompt: str | None,
    overrides: Sequence[str],
    options: Options,
    adapter: str | None,
    max_tokens: int,
    as_json: bool,
) -> None:
    if prompt is not None and not prompt.strip():
        raise InputError("The prompt is empty. Give it in quotes, or leave it out.")
    model_source, question = (
        open_model_source(path, overrides),
        prompt and prompt.encode(errors="replace").decode(),
    )
    with show_progress() as listener:
        options = replace(options, listener=listener)
        found = explanation.explain(model_source, options, adapter, question, max_tokens)
    if as_json:
        print_json(asdict(found))
        return
    causes = "that each tensor's rounding causes by itself, to first order"
    print_line(f"The {found.measure} {causes}.", "bold")
    print_table(tables.tensors(found.tensors[:_SHOWN_TENSORS], found.measure))
    print_table(tables.kinds(found.kinds, found.measure))
    print_line("\n".join(["", *found.advice]))
    if found.prompt:
        _print_answers(found.prompt)


def _print_answers(found: Answers) -> None:
    print_table([["Model", "Greedy answer"], *map(list, found.answers.items())], numbers=False)
    if not (divergence := found.parting):
        print_line("\nThe two answers are the same.", "bold green")
        return
    after = f"after {divergence.shared[-60:]!r}" if divergence.shared else "at once"
    print_line(f"\nThey diverge at token {divergence.position + 1} of the answer, {after}.", "bold")
    rows = [
        [cell for choice in pair for cell in (repr(choice.token), f"{choice.probability:.1%}")]
        for pair in zip(*divergence.choices.values(), strict=True)
    ]
    print_table([["Float", "", "Quantized", ""], *rows], numbers=False)
    verdict = "a near-tie, which any rounding can flip" if divergence.near_tie else "not a near-tie"
    print_line(
        f"\nFloat prefers its own choice by a margin of {divergence.margin:.2f} nats, and the "
        f"quantized model its own by {divergence.quantized_margin:.2f}: {verdict}."
    )
