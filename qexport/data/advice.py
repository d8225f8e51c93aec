"""Warnings about the text that a run was given."""

from collections.abc import Iterator

from qexport.config.schema import BUILTIN, Config
from qexport.data.prepared import Texts
from qexport.model.spec import ModelSpec


def enough_for_gptq(spec: ModelSpec) -> int:
    """Give the fewest tokens for GPTQ. With fewer, the widest linear's Hessian is mostly noise."""
    return max(spec.intermediate_size, spec.hidden_size, 4096)


def data_warnings(config: Config, spec: ModelSpec, texts: Texts) -> Iterator[str]:
    calibration, evaluation = config.calibration, config.evaluation
    yield from texts.warnings
    for key, asked, found in (
        ("calibration", calibration.tokens, texts.calibration_tokens),
        ("evaluation", evaluation.tokens, sum(map(len, texts.evaluation))),
    ):
        if found < asked - 1:
            yield (
                f"{key}.data: too little text: it gives only {found:,} of the {asked:,} tokens "
                f"asked for. Give it more, or lower {key}.tokens."
            )
    if texts.filler_tokens and evaluation.data != BUILTIN:
        yield (
            "evaluation.data is shorter than the context, so the full-context window goes on with "
            f"the built-in text for its last {texts.filler_tokens:,} tokens."
        )
    if config.quantizer.rounding == "gptq" and texts.calibration_tokens < enough_for_gptq(spec):
        yield (
            f"calibration.tokens: {texts.calibration_tokens:,} tokens are too few for GPTQ on this "
            f"model, and it will overfit them. Use at least {enough_for_gptq(spec):,}."
        )
    if texts.overlap:
        yield (
            f"evaluation.data overlaps calibration.data ({texts.overlap:.0%} of its start was "
            "calibrated on), so only the rest of it is scored."
        )
