"""Greedy answers to a test set, in batches that fit the memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import TypeVar

import torch

from qexport.model.tiling import Tiles
from qexport.runtime.constraints import Constraint
from qexport.runtime.conversation import HostRuntime
from qexport.runtime.models import Resident, Streamed
from qexport.runtime.packed_batch import SPARE_SLOTS

Item = TypeVar("Item")

# Within a pack every token's scores are computed against all the others', masked or not. So packs
# are only as large as it takes to keep the linears busy.
_PACK_TOKENS = 1536
_BATCH_PROMPTS = 256  # whose logits are held at once
_LEAST_CACHE_BYTES = 256 << 20


@torch.inference_mode()
def answer_all(
    model: Streamed,
    prompts: Sequence[Sequence[int]],
    length: int,
    stop: Sequence[int],
    spare_bytes: int,
    constraint: Constraint | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
    on_choice: Callable[[Sequence[int], torch.Tensor], None] = lambda answer, logits: None,
    tiles_of: Callable[[Sequence[Sequence[int]]], Tiles] | None = None,
) -> list[list[int]]:
    """Answer every prompt greedily.

    `spare_bytes` is for the KV caches and then, so that they are read once, for the layers.
    `on_choice` gets an answer so far, and the logits from which its next token is chosen.
    `tiles_of` gives some prompts' tiles, so that the model holds only one batch's image features.
    Without it, the model must have seen them all.
    """
    spec, columns = model.spec, zip(*(ids[:-1] for ids in prompts), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    carried = [tensor for kind in spec.layer_kinds for tensor in kind.carried]
    sizes = {n: len(ids) - shared + length for n, ids in enumerate(prompts)}
    packs = list(_runs(sizes, sizes.__getitem__, 0 if spec.has_state else _PACK_TOKENS))

    def cache_bytes(pack: list[int]) -> int:
        tokens = shared + SPARE_SLOTS + sum(sizes[n] for n in pack)
        return sum(4 * math.prod(tensor.input_shape(0, tokens)) for tensor in carried)

    room = min(max(spare_bytes // 2, _LEAST_CACHE_BYTES), sum(map(cache_bytes, packs)))
    runtime = HostRuntime(Resident(model, spare_bytes - room))
    prefix = runtime.start()
    if shared:
        if tiles_of:
            model.see(tiles_of([prompts[0][:shared]]))
        runtime.step([(prefix, prompts[0][:shared])])

    answers: list[list[int]] = [[] for _ in prompts]
    # The work, in tokens. Those of an answer come one at a time, which makes each cost more.
    total, done = sum(sizes.values()) + 2 * length * len(prompts), 0.0

    def advance(work: float) -> None:
        nonlocal done
        done += work
        on_progress(done / total)

    def weight(pack: list[int]) -> float:
        return max(cache_bytes(pack) / room, len(pack) / _BATCH_PROMPTS)

    for batch in _runs(packs, weight, 1.001):
        if tiles_of:
            model.see(tiles_of([prompts[n][shared:] for pack in batch for n in pack]))
        feeds = {
            n: (conversation, prompts[n][shared:])
            for pack in batch
            for n, conversation in zip(pack, runtime.copy(prefix, len(pack)), strict=True)
        }
        matchers = {n: constraint.start() for n in feeds} if constraint else {}
        while feeds:
            work = sum(len(ids) + 2 for _, ids in feeds.values())
            on_layer = partial(advance, work / spec.num_hidden_layers)
            stepped = runtime.step(list(feeds.values()), on_layer)
            for n, logits in zip(list(feeds), stepped, strict=True):
                allowed = matchers[n].allowed(logits) if matchers else logits
                on_choice(answers[n], allowed)
                token = int(allowed.argmax())
                new = (
                    []
                    if token in stop
                    else [token, *(matchers[n].accept(token) if matchers else ())]
                )
                answers[n] = (answers[n] + new)[:length]
                feeds[n] = feeds[n][0], new[1:] or new  # see `Matcher.accept`
                if not new or len(answers[n]) == length:
                    advance(3 * (length - len(answers[n]) - (not new)))
                    del feeds[n]
    on_progress(1)
    return answers


def _runs(
    items: Iterable[Item], size: Callable[[Item], float], limit: float
) -> Iterator[list[Item]]:
    """Group consecutive items whose sizes add up to no more than the limit, or one alone."""
    run: list[Item] = []
    total = 0.0
    for item in items:
        if run and total + size(item) > limit:
            yield run
            run, total = [], 0.0
        run.append(item)
        total += size(item)
    yield run
