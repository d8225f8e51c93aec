"""Runs the backward pass that tells how much each value matters to the predictions."""

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.model.decoder import float_head
from qexport.model.spec import ModelSpec
from qexport.quantize.weights.rotation import Rotation
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import BlockFunction, side_inputs


def head_gradients(
    checkpoint: Checkpoint, rotation: Rotation, hidden: list[Tensor]
) -> list[Tensor]:
    """Draw gradients whose mean square is the Fisher information of the model's own predictions.

    With random signs r, the logits' gradient is sqrt(p) r - p sum(sqrt(p) r).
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


def carry_back(
    block: BlockFunction,
    spec: ModelSpec,
    layer: int,
    hidden: Tensor,
    gradient: Tensor,
    forward_context: ForwardContext,
) -> Tensor:
    """Take a window's gradient from a layer's output to its input. Layers come last first.

    What the layers that borrow a cache owe to it waits in the relay, until its lender's turn.
    """
    with torch.enable_grad():
        for lent in forward_context.lent.values():
            lent.requires_grad_()
        sides = side_inputs(spec, layer, hidden, given=forward_context.inputs(layer))
        outputs = block(hidden := hidden.detach().requires_grad_(), *sides)
        owed = [
            gradient,
            *(forward_context.lent[name].grad for name in forward_context.names(layer)),
        ]
        torch.autograd.backward(outputs[: len(owed)], owed)
    assert hidden.grad is not None
    return hidden.grad
