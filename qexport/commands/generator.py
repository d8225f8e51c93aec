"""Defines what answers a prompt: the float, the simulated or the compiled model."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from qexport.commands.model_source import ModelSource
from qexport.config.schema import Config, Sampler, Target
from qexport.config.section import not_one_of
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.text.chat import ChatFormat
from qexport.text.grammar import Grammar
from qexport.text.pictures import ImageProcessor, ProcessedPrompt

Form = Literal["float", "simulated", "compiled"]
MOST_ALTERNATIVES = 20


@dataclass(frozen=True)
class GenerationRequest:
    prompt: str
    ids: Sequence[int]
    max_tokens: int
    sampler: Sampler
    grammar: Grammar | None
    scores_prompt: bool = False
    shown: ProcessedPrompt | None = None  # if the prompt has pictures
    check: Callable[[], None] = lambda: None  # called between steps; it raises to give up


@dataclass(frozen=True)
class Score:
    """Gives a token's log-probability, and the likeliest tokens in its place."""

    token: int
    logprob: float
    best: list[tuple[int, float]]


@dataclass(frozen=True)
class TokenEvent:
    """Is one token of an answer or, if it was asked for, of the prompt after its first."""

    text: str  # empty for the prompt's, and while a character is incomplete
    score: Score | None = None  # Genie gives none
    of_prompt: bool = False
    is_stop: bool = False  # it is the stop token that ended the answer, and has no text


class Generator(Protocol):
    chat_format: ChatFormat
    image_processor: ImageProcessor
    target: Target
    sampler: Sampler  # the config's, as is the grammar
    grammar: Grammar | None

    def answer(self, ask: GenerationRequest, hear: Callable[[TokenEvent], None]) -> bool:
        """Stream an answer, and tell whether it ended by itself. `hear` may raise to end it."""


def check_adapter(config: Config, adapter: str | None) -> None:
    names = config.model.adapters
    if adapter is not None and adapter not in names:
        fault = not_one_of(adapter, names) if names else "the config has no model.adapters"
        raise InputError(f"--adapter: {fault}.")


@contextlib.contextmanager
def open_generator(
    model_source: ModelSource, options: Options, form: Form, adapter: str | None = None
) -> Iterator[Generator]:
    check_adapter(model_source.config, adapter)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if form == "compiled":
        from qexport.commands.compiled import open_compiled

        with open_compiled(model_source, options, adapter) as generator:
            yield generator
    else:
        from qexport.commands.simulated import open_simulated

        with open_simulated(model_source, options, form == "simulated", adapter) as simulated:
            yield simulated
