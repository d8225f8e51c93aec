"""Compares two models' predictions, given their logits a slice of the vocabulary at a time."""

import torch
from torch import Tensor


class SlicedSoftmax:
    """Compares two softmaxes a slice at a time. `targets` has each position's true next token."""

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets
        zeros = torch.zeros(2, len(targets), dtype=torch.float64, device=targets.device)
        self.top = zeros - torch.inf  # the largest logit
        self.total = zeros.clone()  # sum of exp(logit - top)
        self.gap = zeros[0].clone()  # the first side's sum, each term times its lead in logits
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
        """Give the KL from the first to the second; and for each, the targets' log-probabilities
        and the likeliest tokens.
        """
        norms = self.top + self.total.log()
        kl = self.gap / self.total[0] - norms[0] + norms[1]
        return kl.clamp(min=0).cpu(), (self.target_logits - norms).cpu(), self.choices.cpu()
