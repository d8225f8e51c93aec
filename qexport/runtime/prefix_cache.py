"""Keeps the KV caches of recent prompts, so that a prefix shared with a new one is run once."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor

from qexport.runtime.conversation import ConversationState, ModelRunner
from qexport.runtime.interface import MAX_TOP_LOGPROBS, Score

_MAX_ENTRIES = 4  # each holds a KV cache
_CHUNK_TOKENS = 256
_REWRITTEN_TOKENS = 16  # a template may rewrite the end of a prompt once it is answered


@dataclass(frozen=True)
class _Prefix:
    ids: list[int]
    conversation: ConversationState  # never stepped: a prompt that continues it takes a copy
    scores: list[Score] | None  # of each token after the first, if they were computed
    logits: Tensor | None  # [vocabulary], for the next token


def score(logits: Tensor, token: int) -> Score:
    """Score a token under `logits`, [vocabulary]."""
    logprobs = logits.log_softmax(0)
    best = logprobs.topk(min(MAX_TOP_LOGPROBS, len(logprobs)))
    alternatives = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return Score(token, float(logprobs[token]), list(alternatives))


class PrefixCache:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._entries: list[_Prefix] = []  # the most recently used last
        self._previous_prompt: list[int] = []

    def prefill(
        self,
        ids: list[int],
        scored: bool = False,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> tuple[ConversationState, Tensor, list[Score]]:
        """Run a prompt, starting from its longest cached prefix.

        Return its conversation, the next token's logits [vocabulary] and, if `scored`, the scores
        of its tokens after the first.
        """
        runner, start = self._runner, self._longest_prefix(ids, scored)
        conversation = runner.copy(start.conversation)[0]
        scores, logits, done = list(start.scores or ()), start.logits, len(start.ids)
        # A conversation cannot be rewound, so copies are kept where a later prompt may branch off.
        pairs = zip(ids, self._previous_prompt, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        branch_points, self._previous_prompt = {shared, len(ids) - _REWRITTEN_TOKENS}, ids
        chunk_ends = {*branch_points, *range(done, len(ids), _CHUNK_TOKENS), len(ids)}
        for end in sorted(end for end in chunk_ends if end > done):
            check_cancelled()
            rows = runner.step([(conversation, ids[done:end])], every_token=scored)
            if scored:
                before = [*([] if logits is None else [logits]), *rows[:-1]]
                scores += map(score, before, ids[max(done, 1) : end])
            logits, done = rows[-1].clone(), end
            if end in branch_points:
                copy = runner.copy(conversation)[0]
                self._keep(_Prefix(ids[:end], copy, list(scores) if scored else None, logits))
        assert logits is not None
        return conversation, logits, scores if scored else []

    def add(self, ids: list[int], conversation: ConversationState, logits: Tensor) -> None:
        """Keep a finished answer's conversation and logits [vocabulary], for the next turn."""
        self._keep(_Prefix(ids, conversation, None, logits))

    def _longest_prefix(self, ids: list[int], scored: bool) -> _Prefix:
        usable = [entry for entry in self._entries if entry.scores is not None or not scored]
        matching = [entry for entry in usable if entry.ids == ids[: len(entry.ids)]]
        if not matching:
            return _Prefix([], self._runner.start(), None, None)
        self._keep(longest := max(matching, key=lambda entry: len(entry.ids)))
        return longest

    def _keep(self, prefix: _Prefix) -> None:
        others = [entry for entry in self._entries if entry is not prefix]
        self._entries = [*others, prefix][-_MAX_ENTRIES:]
