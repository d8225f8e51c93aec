"""Greedy answers to a test set, in batches that fit the memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch

from qexport.model.spec import ModelSpec
from qexport.model.tiling import Tiles
from qexport.runtime.constraints import Constraint
from qexport.runtime.conversation import ModelRunner, shared_length
from qexport.runtime.decoding import decode
from qexport.runtime.models import Resident, Streamed
from qexport.runtime.packed_batch import SPARE_SLOTS

Item = TypeVar("Item")

# A pack is several sequences concatenated along the token axis, which share each decoding step. A
# step scores every sequence against every slot, so a pack ends where that outweighs the sharing.
_PACK_SCORES = 32_768
_BATCH_PROMPTS = 256  # the most prompts whose logits are in memory at once
_BATCH_TOKENS = 12_288  # about the most work that an interruption loses
_MIN_CACHE_BYTES = 256 << 20
_DECODE_COST = 3  # for the progress bar: a generated token takes as long as this many prompt tokens


@torch.inference_mode()
def answer_all(
    model: Streamed,
    prompts: Sequence[Sequence[int]],
    length: int,
    stop: Sequence[int],
    spare_bytes: int,
    constraint: Constraint | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
    on_choice: Callable[[int, int, torch.Tensor], None] = lambda prompt, position, logits: None,
    tiles_of: Callable[[Sequence[Sequence[int]]], Tiles] | None = None,
    finished: Sequence[list[int]] = (),
    on_batch: Callable[[list[list[int]]], None] = lambda answers: None,
) -> list[list[int]]:
    """Generate a greedy answer of up to `length` tokens for every prompt.

    `spare_bytes` is spent first on KV caches, and then on keeping layers in memory. `on_choice` is
    called with a prompt's index, its answer's length, and the next logits, [vocabulary]. `tiles_of`
    returns the image tiles of some prompts, so that the model holds the image features of only one
    batch. Without it, the model must already hold the features of all prompts.

    `on_batch` is given the answers so far, which a later call may be given as `finished`.
    """
    spec, shared = model.spec, shared_length(prompts)
    suffixes = [ids[shared:] for ids in prompts[len(finished) :]]
    if not suffixes:
        return list(finished)
    sizes = [len(ids) + length for ids in suffixes]
    batches, cache_bytes = _plan_batches(spec, shared, sizes, spare_bytes)
    runner = ModelRunner(Resident(model, spare_bytes - cache_bytes, at_once=len(batches[0])))
    prefix = runner.start()
    if shared:
        if tiles_of:
            model.encode_images(tiles_of([prompts[0][:shared]]))
        runner.step([(prefix, prompts[0][:shared])])

    total, done = sum(map(len, suffixes)) + _DECODE_COST * length * len(suffixes), 0.0

    def advance(work: float) -> None:
        nonlocal done
        before, done = done, done + work
        if 1000 * before // total < 1000 * done // total:  # a message for each token is too many
            on_progress(done / total)

    answers = list(finished)
    for batch in batches:
        inputs = [suffixes[number] for pack in batch for number in pack]
        if tiles_of:
            model.encode_images(tiles_of(inputs))
        conversations = [state for pack in batch for state in runner.copy(prefix, len(pack))]
        on_layer = partial(advance, sum(map(len, inputs)) / spec.num_hidden_layers)
        logits = runner.step(list(zip(conversations, inputs, strict=True)), on_layer)
        steps = decode(runner, conversations, logits, length, stop, constraint)
        del logits  # so that they are freed after the first token
        said: list[list[int]] = [[] for _ in inputs]
        for step in steps:
            answer = said[step.index]
            on_choice(len(answers) + step.index, len(answer), step.allowed_logits)
            advance(_DECODE_COST * (len(step.output) if step.next_input else length - len(answer)))
            answer += step.output
        del conversations  # so that their KV caches are freed before the next batch's images run
        answers += said
        on_batch(answers)
    on_progress(1)
    return answers


def _plan_batches(
    spec: ModelSpec, shared: int, sizes: Sequence[int], spare_bytes: int
) -> tuple[list[list[list[int]]], int]:
    """Group the prompts' indices into packs, and the packs into batches that fit in memory.

    `sizes` has each prompt's token count after the `shared` prefix, including its answer. Return
    the batches, and the bytes that are reserved for one batch's KV caches.
    """
    carried = [tensor for kind in spec.layer_kinds for tensor in kind.carried]
    budget = max(spare_bytes // 2, _MIN_CACHE_BYTES)

    def tokens(pack: list[int]) -> int:
        return sum(sizes[number] for number in pack)

    def cache_bytes(pack: list[int]) -> int:
        slots = shared + SPARE_SLOTS + tokens(pack)
        return sum(4 * math.prod(tensor.input_shape(0, slots)) for tensor in carried)

    def fits_a_pack(pack: list[int]) -> bool:
        is_worthwhile = not spec.has_state and len(pack) * tokens(pack) <= _PACK_SCORES
        return is_worthwhile and cache_bytes(pack) <= budget // 2  # so that two run side by side

    def fits_a_batch(batch: list[list[int]]) -> bool:
        # A batch has a pack for each thread, however long that takes.
        is_short = sum(map(tokens, batch)) <= _BATCH_TOKENS or len(batch) <= torch.get_num_threads()
        has_room = sum(map(cache_bytes, batch)) <= budget
        return is_short and has_room and sum(map(len, batch)) <= _BATCH_PROMPTS

    batches = list(_group(_group(range(len(sizes)), fits_a_pack), fits_a_batch))
    return batches, min(max(sum(map(cache_bytes, batch)) for batch in batches), budget)


def _group(items: Iterable[Item], fits: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    """Group consecutive items for as long as they fit. An item that fits no group is alone."""
    run: list[Item] = []
    for item in items:
        if run and not fits([*run, item]):
            yield run
            run = []
        run.append(item)
    if run:
        yield run
