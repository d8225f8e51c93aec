"""A backward pass that measures the Fisher information of activations, one layer at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.model.decoder import float_head
from qexport.quantize.weights.rotation import Rotation
from qexport.runtime.activation_store import ActivationStore
from qexport.runtime.blocks import (
    Windows,
    backward_sequence,
    forward_sequence,
    run_blocks,
    run_blocks_backward,
)
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import BlockFunction

BlockT = TypeVar("BlockT", bound=BlockFunction)


class FisherPass:
    """One forward pass through the rotated float decoder, followed by one backward pass.

    The gradients g are sampled so that E[g g^T] is the Fisher information. A perturbation d of a
    token's activations therefore causes an expected KL of E[(g . d)^2] / 2. `embedded`, `outputs`
    and `output_gradients` hold one [1, 1, T, C] tensor per window.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        rotation: Rotation,
        windows: Sequence[Sequence[int]],
        load: Callable[[int], BlockFunction],
        scratch: Path,
        step: Callable[[], None] = lambda: None,
    ) -> None:
        """Run the forward pass. `load` returns a layer, and `step` is called after each one."""
        self._contexts = [ForwardContext(checkpoint, ids, rotation.hidden) for ids in windows]
        self.embedded = [rotation.hidden(checkpoint.embed(torch.tensor(ids))) for ids in windows]
        self._inputs: list[Windows] = [self.embedded]

        def keep(_: BlockFunction, layer: int, outputs: Windows) -> None:
            self._inputs.append(outputs)
            step()

        layers = checkpoint.spec.num_hidden_layers
        store = partial(ActivationStore.temporary, folder=scratch, device=checkpoint.device)
        run_blocks(
            load,
            layers,
            self.embedded,
            self._contexts,
            forward_sequence,
            after_block=keep,
            store=store,
        )
        self.outputs = list(self._inputs.pop())
        self.output_gradients = _head_gradients(checkpoint, rotation, self.outputs)

    def backward(
        self, load: Callable[[int], BlockT], after_layer: Callable[[BlockT, int], None]
    ) -> Sequence[Tensor]:
        """Run the backward pass, and give the gradients of `embedded`."""
        return run_blocks_backward(
            load,
            self._inputs,
            self.output_gradients,
            self._contexts,
            backward_sequence,
            after_layer,
        )


def _head_gradients(
    checkpoint: Checkpoint, rotation: Rotation, hidden: list[Tensor]
) -> list[Tensor]:
    """Draw gradients whose mean square is the Fisher information of the model's own predictions.

    With random signs r, the logits' gradient is sqrt(p) r - p sum(sqrt(p) r).

    `hidden` and the result hold one [1, 1, T, C] tensor per window.
    """
    x = torch.cat(hidden, 2)
    slices = checkpoint.vocabulary_slices()
    heads = (float_head(checkpoint.spec, rotation.head(checkpoint.head(s))) for s in slices)
    totals = torch.stack([head(x)[0].logsumexp(-1, keepdim=True) for head in heads]).logsumexp(0)
    generator = torch.Generator().manual_seed(0)
    noisy, mean, share = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(totals)
    for part in slices:
        head = float_head(checkpoint.spec, rotation.head(checkpoint.head(part)))
        probs = head(x)[0].sub_(totals).exp_()
        signs = torch.randint(2, probs.shape, generator=generator).to(x).mul_(2).sub_(1)
        noise = signs.mul_(probs.sqrt())
        noisy += noise @ head.lm_head.weight
        mean += probs @ head.lm_head.weight
        share += noise.sum(-1, keepdim=True)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(head.norm(x.requires_grad_()), x, noisy - share * mean)
    return list(gradient.split([window.shape[2] for window in hidden], 2))
