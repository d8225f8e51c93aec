"""Compares two models' predictions, given their logits a slice of the vocabulary at a time."""

import torch
from torch import Tensor


class SlicedSoftmax:
    """Accumulates the KL from one model's predictions to another's, slice by slice.

    It uses the online softmax (Milakov and Gimelshein, 2018). `targets`, [T], holds each position's
    true next token.
    """

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets
        zeros = torch.zeros(2, len(targets), dtype=torch.float64, device=targets.device)
        self.top = zeros - torch.inf  # the largest logit
        self.total = zeros.clone()  # sum of exp(logit - top)
        self.gap = zeros[0].clone()  # sum of exp(first logit - top) * (first logit - second logit)
        self.target_logits = zeros.clone()
        self.choices = zeros.long()

    def add(self, first_token: int, first_id: int, logits: Tensor) -> None:
        """Add a slice of the vocabulary. `logits` is [2, tokens, ids], and is overwritten."""
        at = slice(first_token, first_token + logits.shape[1])
        local = self.targets[at] - first_id
        inside = (local >= 0) & (local < logits.shape[2])
        index = (local * inside).expand(2, -1)[..., None]
        self.target_logits[:, at] += logits.gather(2, index)[..., 0] * inside

        best = logits.amax(2)
        improved = best > self.top[:, at]
        self.choices[:, at][improved] = logits[improved].argmax(1) + first_id
        top = torch.maximum(self.top[:, at], best)
        decay = (self.top[:, at] - top).exp()
        lead = logits[0] - logits[1]
        terms = logits.sub_(top.float()[..., None]).exp_()
        self.total[:, at] = self.total[:, at] * decay + terms.sum(2)
        self.gap[at] = self.gap[at] * decay[0] + lead.mul_(terms[0]).sum(1)
        self.top[:, at] = top

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the KL, [T], and two results for both models, each [2, T].

        These are the log-probabilities of the targets, and the most likely tokens.
        """
        norms = self.top + self.total.log()
        kl = self.gap / self.total[0] - norms[0] + norms[1]
        return kl.clamp(min=0).cpu(), (self.target_logits - norms).cpu(), self.choices.cpu()
