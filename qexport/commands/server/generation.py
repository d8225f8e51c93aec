"""Generates one choice of a request: its sampler and grammar, its stop strings and its limits."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from qexport.commands.generator import GenerationRequest, Generator, Score, TokenEvent
from qexport.commands.server.requests import ApiError, Request
from qexport.config.schema import Sampler
from qexport.data.checks import prompt_limit
from qexport.errors import InputError
from qexport.text.grammar import Grammar

_SEEDS = 1 << 31
_MOST_CHARACTERS_A_TOKEN = 64

OnText = Callable[[str, list[Score]], None]  # new text, and the scores of the tokens that gave it


@dataclass
class Generated:
    text: str = ""
    tokens: int = 0
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    stop_score: Score | None = None  # of the stop token, if one ended the answer
    finish_reason: str = "length"


class _AtStopString(BaseException):
    """Ends an answer. It is no Exception, since it is no failure to report."""


def encode_prompt(generator: Generator, text: str, param: str) -> list[int]:
    tokenizer, most = generator.chat_format.tokenizer, generator.target.longest_prompt
    ids = tokenizer.encode_with_offsets(text[: _MOST_CHARACTERS_A_TOKEN * (most + 1)], most + 1)[0]
    return checked_prompt(generator, ids, param)


def fitting(generator: Generator, ids: list[int], param: str) -> list[int]:
    if len(ids) > generator.target.longest_prompt:
        raise ApiError(
            f"The prompt has {len(ids):,} tokens or more, and {prompt_limit(generator.target)}. "
            "Shorten it, or raise target.context_length.",
            param,
            "context_length_exceeded",
        )
    return ids


def checked_prompt(generator: Generator, ids: list[int], param: str) -> list[int]:
    vocabulary = range(generator.chat_format.tokenizer.vocab_size)
    if not fitting(generator, ids, param) or not all(token in vocabulary for token in ids):
        raise ApiError("The prompt is empty, or has a token that this model lacks.", param)
    return ids


def sampler_for(generator: Generator, request: Request, choice: int) -> Sampler:
    """Take the config's sampler, with what the request sets. A greedy one's top_k is not kept."""
    given = request.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
    base = generator.sampler if generator.sampler.temperature else Sampler(temperature=0)
    seed = secrets.randbelow(_SEEDS) if request.seed is None else (request.seed + choice) % _SEEDS
    sampler = base.model_copy(update=given | {"seed": seed})
    greedy = {"temperature": 0, "top_k": 1, "top_p": 1}
    limits = {"top_k": max(sampler.top_k, 0)} if sampler.temperature and sampler.top_p else greedy
    return sampler.model_copy(update=limits)


def grammar_for(generator: Generator, request: Request) -> Grammar | None:
    if not (wanted := request.response_format):
        return generator.grammar
    if wanted.type == "text":
        return None
    schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
    try:
        return Grammar.of_schema(schema)
    except InputError as error:
        raise ApiError(str(error), "response_format", "unsupported_value") from None


def generate(
    generator: Generator, ask: GenerationRequest, stops: Sequence[str], on_text: OnText
) -> Generated:
    """Answer, and stream what is certain not to be a stop string or the start of one."""
    made, sent, scores_sent = Generated(), 0, 0

    def send(end: int) -> None:
        nonlocal sent, scores_sent
        if end > sent or len(made.scores) > scores_sent:
            on_text(made.text[sent:end], made.scores[scores_sent:])
        sent, scores_sent = max(end, sent), len(made.scores)

    def hear(heard: TokenEvent) -> None:
        ask.check()
        if heard.is_stop:
            made.stop_score = heard.score
            return
        (made.prompt_scores if heard.of_prompt else made.scores).extend(filter(None, [heard.score]))
        if heard.of_prompt:
            return
        made.text, made.tokens = made.text + heard.text, made.tokens + 1
        if found := [at for stop in stops if (at := made.text.find(stop, sent)) >= 0]:
            made.text, made.finish_reason = made.text[: min(found)], "stop"
            raise _AtStopString
        starts = range(sent, len(made.text))
        doubtful = (at for at in starts if any(stop.startswith(made.text[at:]) for stop in stops))
        send(next(doubtful, len(made.text)))

    with contextlib.suppress(_AtStopString):
        if generator.answer(ask, hear):
            made.finish_reason = "stop"
    send(len(made.text))
    return made
