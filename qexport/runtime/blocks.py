"""The loop over a network's blocks, forward and backward, with one block in memory at a time.

A window is the hidden state of one sequence or one image tile, [1, 1, T, C]. Every window goes
through a block before the next block is loaded. Each window has a context, usually a
`ForwardContext`, which holds what a block reads besides the hidden state.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

import torch
from torch import Tensor

from qexport.kernels.parallel import map_windows
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import BlockFunction, advance, side_inputs

BlockT = TypeVar("BlockT")
ContextT = TypeVar("ContextT")
Windows = Iterable[Tensor]


def forward_sequence(
    block: BlockFunction, layer: int, hidden: Tensor, context: ForwardContext
) -> Tensor:
    """Run a whole sequence, [1, 1, T, C], through a decoder layer with an empty KV cache."""
    return advance(block, context.spec, layer, hidden, context)[0]


def backward_sequence(
    block: BlockFunction, layer: int, hidden: Tensor, gradient: Tensor, context: ForwardContext
) -> Tensor:
    """Take a gradient from a decoder layer's output to its input `hidden`. All are [1, 1, T, C].

    The gradient of a shared KV cache accumulates in the context until its source layer's turn.
    """
    for shared in context.shared_kv.values():
        shared.requires_grad_()
    outputs = block(hidden, *side_inputs(context.spec, layer, hidden, given=context.inputs(layer)))
    gradients = [gradient, *(context.shared_kv[name].grad for name in context.names(layer))]
    torch.autograd.backward(outputs[: len(gradients)], gradients)
    assert hidden.grad is not None
    return hidden.grad


def run_blocks(
    load: Callable[[int], BlockT],
    count: int,
    windows: Windows,
    contexts: Sequence[ContextT],
    forward: Callable[[BlockT, int, Tensor, ContextT], Tensor],
    *,
    after_block: Callable[[BlockT, int, Windows], Any] | None = None,
    store: Callable[[Windows], Windows] = list,
    parallel: bool = False,
) -> Windows:
    """Run windows through blocks 0 to `count` - 1, and return the last block's outputs.

    `forward(block, number, hidden, context)` gives one window's output, and
    `after_block(block, number, outputs)` sees those of all windows. `store` holds them between two
    blocks, in memory or in a file. With `parallel`, the windows run on several threads.
    """

    def run(block: BlockT, number: int, window: int, hidden: Tensor) -> Tensor:
        return forward(block, number, hidden, contexts[window])

    for number in range(count):
        block = load(number)
        step = partial(run, block, number)
        outputs = map_windows(step, windows) if parallel else starmap(step, enumerate(windows))
        windows = store(outputs)
        if after_block:
            after_block(block, number, windows)
        del block, step, outputs  # before the next block is loaded
    return windows


def run_blocks_backward(
    load: Callable[[int], BlockT],
    inputs: list[Windows],
    gradients: Sequence[Tensor],
    contexts: Sequence[ContextT],
    backward: Callable[[BlockT, int, Tensor, Tensor, ContextT], Tensor],
    after_block: Callable[[BlockT, int], Any],
) -> Sequence[Tensor]:
    """Take each window's gradient from the last block's output to the first block's input.

    `inputs` has the windows that entered each block in the forward pass, and is emptied.
    `backward(block, number, hidden, gradient, context)` recomputes one window's forward pass, and
    gives the gradient of `hidden`.
    """
    for number in reversed(range(len(inputs))):
        block = load(number)
        with torch.enable_grad():
            gradients = [
                backward(block, number, hidden.detach().requires_grad_(), gradient, context)
                for hidden, gradient, context in zip(inputs.pop(), gradients, contexts, strict=True)
            ]
        after_block(block, number)
    return gradients
