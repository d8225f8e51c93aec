"""Remembers where earlier prompts led, so that what they share with a new one is read only once."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor

from qexport.commands.generator import MOST_ALTERNATIVES, Score
from qexport.runtime.conversation import ConversationState, HostRuntime

_KEPT = 4  # each holds a KV cache
_STEP_TOKENS = 256
_UNSETTLED_TOKENS = 16  # a template may rewrite the end of a prompt once it is answered


@dataclass(frozen=True)
class _Place:
    ids: list[int]
    conversation: ConversationState  # never stepped: whoever goes on from here takes a copy
    scores: list[Score] | None  # of each token after the first, if they were taken
    logits: Tensor | None  # of what follows


def score(logits: Tensor, token: int) -> Score:
    logprobs = logits.log_softmax(0)
    best = logprobs.topk(min(MOST_ALTERNATIVES, len(logprobs)))
    alternatives = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return Score(token, float(logprobs[token]), list(alternatives))


class Prefixes:
    def __init__(self, runtime: HostRuntime) -> None:
        self._runtime = runtime
        self._places: list[_Place] = []  # the most recently used last
        self._last: list[int] = []

    def read(
        self, ids: list[int], scored: bool = False, check: Callable[[], None] = lambda: None
    ) -> tuple[ConversationState, Tensor, list[Score]]:
        """Run a prompt. Give its conversation, the logits after it and, if asked, its scores."""
        runtime, start = self._runtime, self._nearest(ids, scored)
        conversation = runtime.copy(start.conversation)[0]
        scores, logits, done = list(start.scores or ()), start.logits, len(start.ids)
        # A conversation cannot be rewound, so copies are kept where a later prompt may branch off.
        pairs = zip(ids, self._last, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        kept, self._last = {shared, len(ids) - _UNSETTLED_TOKENS}, ids
        stops = {*kept, *range(done, len(ids), _STEP_TOKENS), len(ids)}
        for stop in sorted(stop for stop in stops if stop > done):
            check()
            rows = runtime.step([(conversation, ids[done:stop])], every_token=scored)
            if scored:
                before = [*([] if logits is None else [logits]), *rows[:-1]]
                scores += map(score, before, ids[max(done, 1) : stop])
            logits, done = rows[-1].clone(), stop
            if stop in kept:
                copy = runtime.copy(conversation)[0]
                self._keep(_Place(ids[:stop], copy, list(scores) if scored else None, logits))
        assert logits is not None
        return conversation, logits, scores if scored else []

    def reached(self, ids: list[int], conversation: ConversationState, logits: Tensor) -> None:
        """Keep a conversation that its answer is done with, for the chat's next turn."""
        self._keep(_Place(ids, conversation, None, logits))

    def _nearest(self, ids: list[int], scored: bool) -> _Place:
        usable = [place for place in self._places if place.scores is not None or not scored]
        fitting = [place for place in usable if place.ids == ids[: len(place.ids)]]
        if not fitting:
            return _Place([], self._runtime.start(), None, None)
        self._keep(nearest := max(fitting, key=lambda place: len(place.ids)))
        return nearest

    def _keep(self, place: _Place) -> None:
        self._places = [*(own for own in self._places if own is not place), place][-_KEPT:]
