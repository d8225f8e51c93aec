"""Reads the evaluation text, removes its overlap with calibration, and fills a full context."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice

from qexport.config.schema import BUILTIN, Config, Evaluation
from qexport.data.overlap import CalibratedText
from qexport.data.records import Fields
from qexport.data.windows import Corpus, Window, read_corpus
from qexport.text.chat import ChatFormat

_KEY = "evaluation.data"
# Two different data sets may share this much by chance. Leaving it in keeps the scored text the
# same for every recipe, so that their runs can be compared.
_CHANCE_OVERLAP = 0.05
_MAX_EXTRA_TOKENS = 1 << 20  # that are read in search of text that was not calibrated on


@dataclass(frozen=True)
class HeldOut:
    corpus: Corpus = field(default_factory=Corpus)
    full_context: Window = field(default_factory=list)  # one window as long as the context
    overlap: float = 0.0  # the share of the data's start that is left out, as it was calibrated on
    filler_tokens: int = 0  # of the full context, which come after the end of the data


def read_held_out(
    config: Config, chat_format: ChatFormat, fields: Fields, calibrated: CalibratedText
) -> HeldOut:
    settings, context = config.evaluation, config.target.context_lengths[-1]
    wanted = max(settings.tokens, context)

    def read(count: int) -> Corpus:
        return read_corpus(settings, _KEY, count, chat_format, fields)

    corpus = read(wanted)
    is_same_data = settings.data == config.calibration.data
    overlap = (
        0.0 if is_same_data and settings.data == BUILTIN else calibrated.share_of(corpus, wanted)
    )
    if overlap <= (0 if is_same_data else _CHANCE_OVERLAP):
        overlap = 0.0
    extra = 2 * config.calibration.tokens
    while overlap:
        corpus = read(wanted + extra)
        is_all = len(corpus.tokens) < wanted + extra or extra >= _MAX_EXTRA_TOKENS
        calibrated.remove_from(corpus)
        if is_all or len(corpus.tokens) >= wanted:
            break
        extra *= 4
    window = (chat_format.tokenizer.opening + corpus.tokens)[:context]
    filler = list(islice(_filler(settings, chat_format, corpus, context), context - len(window)))
    return HeldOut(corpus, window + filler, overlap, len(filler))


def _filler(
    settings: Evaluation, chat_format: ChatFormat, corpus: Corpus, context: int
) -> Iterator[int]:
    """Yield the tokens that extend data shorter than the context: built-in text, then repeats.

    To predict a repeat the model attends far back, so it tests the KV cache as well as new text
    does.
    """
    gap, builtin = chat_format.tokenizer.encode("\n\n"), []
    if settings.data != BUILTIN:
        builtin = gap + read_corpus(Evaluation(), _KEY, context, chat_format, Fields()).tokens
    yield from cycle(builtin + gap + corpus.tokens)
