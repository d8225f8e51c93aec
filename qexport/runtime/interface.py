"""The `Runtime` interface, through which a command generates text with any form of the model.

The float and the simulated model run in PyTorch, through the loop in `decoding.py`. The compiled
model runs in Genie, which has a loop of its own and gets the same sampler, grammar and stop tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from qexport.config.schema import Sampler, Target
from qexport.text.chat import ChatFormat
from qexport.text.grammar import Grammar
from qexport.text.pictures import ImageProcessor, ProcessedPrompt

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class GenerationRequest:
    prompt: str
    ids: Sequence[int]
    max_tokens: int
    sampler: Sampler
    grammar: Grammar | None
    scores_prompt: bool = False  # whether the prompt's tokens get log-probabilities too
    image_prompt: ProcessedPrompt | None = None  # if the prompt has images
    check_cancelled: Callable[[], None] = lambda: None  # called between steps; it raises to cancel


@dataclass(frozen=True)
class Score:
    """A token's log-probability, and those of the likeliest tokens at its position."""

    token: int
    logprob: float
    best: list[tuple[int, float]]


@dataclass(frozen=True)
class TokenEvent:
    """One generated token or, with `scores_prompt`, one token of the prompt after its first."""

    text: str  # empty for a prompt token, and while a character is incomplete
    score: Score | None = None  # Genie gives none
    of_prompt: bool = False
    is_stop: bool = False  # the stop token that ended the answer, which has no text


class Runtime(Protocol):
    chat_format: ChatFormat
    image_processor: ImageProcessor
    target: Target
    sampler: Sampler  # the config's, and so the default for a request
    grammar: Grammar | None  # likewise

    def generate(self, request: GenerationRequest, on_token: Callable[[TokenEvent], None]) -> bool:
        """Stream an answer to `on_token`, which may raise to end it.

        Return True if a stop token ended the answer, and False if `max_tokens` did.
        """
