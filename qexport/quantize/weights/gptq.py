"""GPTQ (Frantar et al., 2022), in the LDL form of QuIP (Chee et al., 2023): one factorization.

Columns are rounded in turn, and the later ones make up for the errors of the earlier, as far as
the inputs' correlations allow. Several scales are tried side by side, and the one whose real loss
is least is kept: for each block as it is reached, or for each whole row.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qexport.config.rules import Format
from qexport.ir.block import LPBQ_LEVELS
from qexport.model.products import linear, rough_linear, rough_operand
from qexport.quantize.parallel import map_windows
from qexport.quantize.weights.rounding import Grid, covering_scale, limits, search_scales

# Shares of the Hessian's diagonal. The fewer tokens there are for each input, the more of the
# Hessian is noise, and the more it is damped.
_LEAST_DAMPING, _DAMPING_PER_INPUT_PER_TOKEN, _MOST_DAMPING = 0.01, 3.0, 0.8
_STRIDE, _PANEL = 32, 512  # columns between small matrix products, and between large ones
# Rows are rounded in parts, side by side. In a smaller part, Python would take most of the time.
_PART_WEIGHTS, _FEWEST_PART_ROWS = 1 << 22, 1024
_CHANNEL_TRIALS = (0.94, 0.98, 1.02, 1.06, 1.12)  # times the scale that suits plain rounding
_BLOCK_TRIALS = (1.04, 0.96, 0.88)  # times the scale that clips nothing


@dataclass(frozen=True)
class Hessian:
    """The inputs' second moments, damped and factored as (I + F) diag(variance) (I + F)^T."""

    order: Tensor  # the columns, as they are rounded; the other fields are in this order
    feedback: Tensor  # F, strictly upper triangular
    variance: Tensor  # of each input, given those that are rounded after it

    @classmethod
    def factor(cls, moments: Tensor, tokens: int, block_size: int | None) -> "Hessian":
        """Factor a Hessian.

        Strong inputs go first, while most columns are still free; a block stays together.
        """
        power = moments.diagonal().view(-1, block_size or len(moments))
        blocks = power.sum(1).argsort(descending=True, stable=True)
        within = power.argsort(dim=1, descending=True, stable=True)[blocks]
        order = (within + blocks[:, None] * power.shape[1]).flatten()
        backwards = order.flip(0)
        share = _LEAST_DAMPING + _DAMPING_PER_INPUT_PER_TOKEN * len(moments) / tokens
        # Half by each input's own power, and half by the mean, which covers a dead input.
        typical = (moments.diagonal()[backwards] + (float(power.mean()) or 1.0)) / 2
        damping = min(share, _MOST_DAMPING) * typical
        for _ in range(8):
            lower = _columns(moments.index_select(0, backwards), backwards)
            lower.diagonal().add_(damping)
            if _cholesky_(lower):
                break
            damping *= 10
        else:
            raise FloatingPointError("the inputs of a linear are NaN or infinite")
        upper = lower.flip(0, 1)
        roots = upper.diagonal().clone()
        return cls(order, upper.div_(roots).triu_(1), roots.square())

    def solve(self, rows: Tensor) -> Tensor:
        """Compute rows @ H^-1."""
        x, feedback = _columns(rows, self.order), self.feedback
        starts = range(0, len(feedback), _PANEL)
        for start in reversed(starts):
            own, later = slice(start, start + _PANEL), slice(start + _PANEL, None)
            x[:, own] -= rough_linear(x[:, later], feedback[own, later])
            x[:, own] = _divided(x[:, own], feedback[own, own].T, upper=False)
        x /= self.variance
        for start in starts:
            own = slice(start, start + _PANEL)
            x[:, own] -= rough_linear(x[:, :start], feedback[:start, own].T)
            x[:, own] = _divided(x[:, own], feedback[own, own], upper=True)
        return _columns(x, self.order.argsort())


def _cholesky_(matrix: Tensor) -> bool:
    """Put a matrix's Cholesky factor in its lower triangle, and tell whether it has one.

    A panel at a time, most of the work is `linear`, which can be twice as fast as torch's own.
    """
    for start in range(0, len(matrix), _PANEL):
        own, done = slice(start, start + _PANEL), matrix[start:, :start]
        panel = matrix[start:, own] - linear(done, done[:_PANEL])
        corner, failed = torch.linalg.cholesky_ex(panel[:_PANEL])
        if failed:
            return False
        matrix[start:, own] = torch.linalg.solve_triangular(corner.T, panel, upper=True, left=False)
    return True


def _divided(rows: Tensor, strict: Tensor, upper: bool) -> Tensor:
    """Compute rows @ (I + strict)^-1, for a strictly triangular matrix."""
    solved: Tensor = torch.linalg.solve_triangular(
        strict, rows, upper=upper, left=False, unitriangular=True
    )
    return solved


def _columns(matrix: Tensor, order: Tensor) -> Tensor:
    """Give `matrix[:, order]`, in about half the time that indexing takes."""
    return matrix.gather(1, order.expand(len(matrix), -1))


def round_gptq(weight: Tensor, hessian: Hessian, form: Format) -> tuple[Tensor, Grid]:
    """Round a [rows, columns] weight onto its grid, and give the grid too."""
    parts = weight.split(max(_PART_WEIGHTS // weight.shape[1], _FEWEST_PART_ROWS))
    results = map_windows(lambda _, rows: _round_rows(rows, hessian, form), parts)
    rounded, scales, losses = (torch.cat(own) for own in zip(*results, strict=True))
    sample = _columns(weight[:: max(len(weight) // 64, 1)], hessian.order)
    signal = (sample + sample @ hessian.feedback).square() @ hessian.variance
    return rounded, Grid(form, scales, float(losses.mean()) / (float(signal.mean()) or 1))


def _round_rows(weight: Tensor, hessian: Hessian, form: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Give the rounded rows, their scales and their losses."""
    ordered = _columns(weight, hessian.order)
    columns = ordered.T.contiguous()
    if form.block_size:
        rounded, scales, loss = _by_block(columns, hessian, form.block_size)
        scales = scales[(hessian.order[:: form.block_size] // form.block_size).argsort()]
    else:
        start = search_scales(ordered, form, hessian.variance)[:, 0]
        rounded, scales, loss = _by_channel(columns, hessian, form.bits, start)
    return rounded[hessian.order.argsort()].T.contiguous(), scales.T, loss


class _Feedback:
    """What the errors of the columns rounded so far add to the next ones.

    Finished panels reach a new panel through a few large products, which run far faster than a
    thin one for each run of columns.
    """

    def __init__(self, hessian: Hessian, rows: int, run: int) -> None:
        self._matrix, self._width = hessian.feedback, max(_PANEL // run, 1) * run
        self._errors = hessian.feedback.new_empty(self._width, rows)  # of the open panel
        self._earlier = torch.zeros_like(self._errors)
        self._finished: list[Tensor] = []

    def onto(self, columns: Tensor, part: slice) -> Tensor:
        """Add the feedback to a run. Runs come in order, each after `record` of the last."""
        within, width = part.start % self._width, self._width
        first = part.start - within
        if first and not within:
            self._finished.append(
                rough_operand(self._errors).T.clone(memory_format=torch.contiguous_format)
            )
            panels = self._matrix[:first, first : first + width].split(width)
            self._earlier = rough_linear(panels[0].T, self._finished[0])
            for panel, errors in zip(panels[1:], self._finished[1:], strict=True):
                self._earlier += rough_linear(panel.T, errors)
        wanted = columns + self._earlier[within : within + len(columns)]
        return wanted.addmm_(self._matrix[first : part.start, part].T, self._errors[:within])

    def record(self, columns: Tensor, rounded: Tensor, part: slice) -> None:
        within = part.start % self._width
        torch.sub(columns, rounded, out=self._errors[within : within + len(columns)])


def _by_channel(
    columns: Tensor, hessian: Hessian, bits: int, start: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    trials = columns.new_tensor(_CHANNEL_TRIALS if bits == 4 else (1.0,))
    scales = trials[:, None] * start
    size, rows = columns.shape
    rounded = columns.new_empty(size, scales.numel())
    feedback = _Feedback(hessian, scales.numel(), _STRIDE)
    loss = torch.zeros_like(scales)
    for first in range(0, size, _STRIDE):
        part = slice(first, min(first + _STRIDE, size))
        original = columns[part].repeat(1, len(trials))
        wanted = feedback.onto(original, part)
        rounded[part], cost = _round_run(original, wanted, scales.flatten(), hessian, part, bits)
        feedback.record(original, rounded[part], part)
        loss += cost.view_as(loss)
    least, best = loss.min(0)
    chosen = best * rows + torch.arange(rows, device=columns.device)
    return rounded[:, chosen], scales.flatten()[chosen][None], least


def _by_block(columns: Tensor, hessian: Hessian, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    trials = columns.new_tensor(_BLOCK_TRIALS)
    size, rows = columns.shape
    covering = covering_scale(columns.view(-1, block_size, rows), 4, 1)
    widest, widest_block = covering.max(0)
    channel = widest / LPBQ_LEVELS
    rounded, scales = torch.empty_like(columns), torch.empty_like(covering)
    feedback = _Feedback(hessian, rows, block_size)
    loss = torch.zeros_like(channel)
    for block, first in enumerate(range(0, size, block_size)):
        part = slice(first, first + block_size)
        wanted = feedback.onto(columns[part], part)
        levels = (trials[:, None] * (covering_scale(wanted, 4, 0) / channel)).round_()
        levels.clamp_(1, LPBQ_LEVELS).masked_fill_(widest_block == block, LPBQ_LEVELS)
        tried = (levels * channel).flatten()
        copies = (1, len(trials))
        result, cost = _round_run(
            columns[part].repeat(copies), wanted.repeat(copies), tried, hessian, part, 4
        )
        least, best = cost.view_as(levels).min(0)
        chosen = best * rows + torch.arange(rows, device=columns.device)
        rounded[part], scales[block] = result[:, chosen], tried[chosen]
        feedback.record(columns[part], rounded[part], part)
        loss += least
    return rounded, scales, loss


def _round_run(
    original: Tensor, wanted: Tensor, scales: Tensor, hessian: Hessian, part: slice, bits: int
) -> tuple[Tensor, Tensor]:
    """Round a few columns, each a row here. `wanted` has the feedback of all earlier ones."""
    low, high = limits(bits)
    feedback = hessian.feedback[part, part].T.contiguous()
    errors, wanted = original / scales, wanted / scales
    integers = torch.empty_like(wanted)
    for column, (value, integer, error) in enumerate(zip(wanted, integers, errors, strict=True)):
        value.addmv_(errors[:column].T, feedback[column, :column])
        error -= torch.round(value, out=integer).clamp_(low, high)
    cost = hessian.variance[part] @ wanted.sub_(integers).square_() * scales.square()
    return integers.mul_(scales), cost
