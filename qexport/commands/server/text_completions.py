"""Answers /v1/completions: raw text or tokens in, with no chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import cast

from qexport.commands.generator import GenerationRequest, Generator, Score
from qexport.commands.server.generation import (
    Generated,
    checked_prompt,
    encode_prompt,
    fitting,
    generate,
    grammar_for,
    sampler_for,
)
from qexport.commands.server.replies import Exchange, Json, usage
from qexport.commands.server.requests import CompletionRequest

_KIND = "text_completion"


@dataclass(frozen=True)
class _Prompt:
    text: str
    ids: list[int]  # as the model gets them
    has_added_bos: bool


def complete_text(request: CompletionRequest, exchange: Exchange) -> None:
    generator, given = exchange.generator, request.prompt
    if request.logprobs is not None:
        exchange.require_logprobs()
    is_one = isinstance(given, str) or isinstance(given[0], int)
    prompts = cast(Sequence[str | list[int]], [given] if is_one else given)
    encoded = [_encoded(generator, prompt, request.add_special_tokens) for prompt in prompts]
    grammar, choices, made = grammar_for(generator, request), [], []
    for index, (prompt, repeat) in enumerate(product(encoded, range(request.n))):
        ids, decode = prompt.ids, generator.chat_format.tokenizer.decode
        length = min(request.max_tokens, generator.target.context_lengths[-1] - len(ids))
        sampler = sampler_for(generator, request, repeat)
        ask = GenerationRequest(decode(ids), ids, length, sampler, grammar, check=exchange.check)
        choice, generated = _choice(request, exchange, index, ask, prompt)
        choices.append(choice)
        made.append(generated)
    prompt_tokens = sum(len(prompt.ids) for prompt in encoded)
    exchange.finish(request, _KIND, choices, usage(prompt_tokens, made))


def _encoded(generator: Generator, prompt: str | list[int], add_bos: bool) -> _Prompt:
    """Open a prompt with the BOS token if the tokenizer does, whether it is text or token ids.

    lm-evaluation-harness sends ids without one, though its own `hf` backend adds it.
    """
    tokenizer = generator.chat_format.tokenizer
    if isinstance(prompt, str):
        only_bos = not prompt and add_bos and tokenizer.opening
        text, ids = prompt, [] if only_bos else encode_prompt(generator, prompt, "prompt")
    else:
        ids = checked_prompt(generator, prompt, "prompt")
        text = tokenizer.decode(ids)
    added = tokenizer.opening if add_bos and ids[:1] != tokenizer.opening else []
    return _Prompt(text, fitting(generator, [*added, *ids], "prompt"), bool(added))


def _choice(
    request: CompletionRequest,
    exchange: Exchange,
    index: int,
    ask: GenerationRequest,
    prompt: _Prompt,
) -> tuple[Json, Generated]:
    generator, offset = exchange.generator, 0

    def part(text: str, scores: Sequence[Score | int], finish_reason: str | None) -> Json:
        nonlocal offset
        logprobs = None
        if request.logprobs is not None:
            logprobs = _logprobs(generator, scores, request.logprobs, offset)
            offset += sum(map(len, logprobs["tokens"]))
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    streams = request.stream and not request.echo  # an echo waits for the prompt's scores

    def on_text(text: str, scores: list[Score]) -> None:
        if streams:
            exchange.reply(_KIND, [part(text, scores, None)])

    scores_prompt = request.echo and request.logprobs is not None
    made = generate(generator, replace(ask, scores_prompt=scores_prompt), request.stop, on_text)
    # Every generated token has an entry, even a stop token. lm-evaluation-harness asks for one
    # token and drops the last entry, which would otherwise be that of the answer that it scores.
    stop = [made.stop_score] if made.stop_score else []
    made.tokens += len(stop)
    if streams:
        choice = part("", stop, made.finish_reason)
    else:
        # An added BOS token has no entry, since a client counts the tokens that it has sent.
        first = ask.ids[:1] if request.echo and not prompt.has_added_bos else []
        scores: list[Score | int] = [*first, *made.prompt_scores, *made.scores, *stop]
        choice = part(prompt.text * request.echo + made.text, scores, made.finish_reason)
    if request.stream:
        exchange.reply(_KIND, [choice])
    return choice, made


def _logprobs(generator: Generator, scores: Sequence[Score | int], count: int, offset: int) -> Json:
    """Lay out the scores. A prompt's first token, which nothing predicts, is given by its id."""
    spell = generator.chat_format.tokenizer.piece

    def alternatives(own: Score) -> dict[str, float]:
        best = [*own.best[:count], (own.token, own.logprob)]
        return {spell(token): logprob for token, logprob in reversed(best)}

    tokens = [spell(own if isinstance(own, int) else own.token) for own in scores]
    return {
        "tokens": tokens,
        "token_logprobs": [None if isinstance(own, int) else own.logprob for own in scores],
        "top_logprobs": [None if isinstance(own, int) else alternatives(own) for own in scores],
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }
