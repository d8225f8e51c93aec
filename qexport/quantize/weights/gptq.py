"""GPTQ (Frantar et al., 2022), in the LDL form of QuIP (Chee et al., 2023): one factorization.

Columns are rounded in turn, and the later ones make up for the errors of the earlier, as far as
the inputs' correlations allow. Several scales are tried side by side, and the one whose real loss
is least is kept: for each block as it is reached, or for each whole row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qexport.config.rules import Format
from qexport.ir.block import LPBQ_LEVELS
from qexport.kernels.matmul import bf16_linear, bf16_operand, linear
from qexport.kernels.parallel import map_windows
from qexport.quantize.weights.rounding import QuantParams, covering_scale, limits, search_scales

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
    panels: list[slice]  # of columns, each a whole number of blocks
    into_panels: list[Tensor]  # for each, F[earlier columns, its own]^T, as products take it

    @classmethod
    def factor(cls, moments: Tensor, tokens: int, block_size: int | None) -> "Hessian":
        """Factor a Hessian.

        Strong inputs go first, while most columns are still free; a block stays together.
        """
        size, run = len(moments), block_size or _STRIDE
        power = moments.diagonal().view(-1, block_size or size)
        blocks = power.sum(1).argsort(descending=True, stable=True)
        within = power.argsort(dim=1, descending=True, stable=True)[blocks]
        order = (within + blocks[:, None] * power.shape[1]).flatten()
        width = max(_PANEL // run, 1) * run
        panels = [slice(start, min(start + width, size)) for start in range(0, size, width)]
        share = _LEAST_DAMPING + _DAMPING_PER_INPUT_PER_TOKEN * size / tokens
        # Half by each input's own power, and half by the mean, which covers a dead input.
        typical = (moments.diagonal()[order] + (float(power.mean()) or 1.0)) / 2
        damping = min(share, _MOST_DAMPING) * typical
        tries = (_cholesky(moments, order, damping * 10**n, panels) for n in range(8))
        if not (factors := next(filter(None, tries), None)):
            raise FloatingPointError("the inputs of a linear are NaN or infinite")
        feedback, variance, into_panels = torch.zeros_like(moments), [], []
        for own in panels:
            columns = factors.pop(0)
            roots = columns[own].diagonal().clone()
            columns.div_(roots)[own].triu_(1)
            feedback[: own.stop, own] = columns
            variance.append(roots.square())
            into_panels.append(bf16_operand(columns[: own.start]).T.contiguous())
        return cls(order, feedback, torch.cat(variance), panels, into_panels)

    def solve(self, rows: Tensor) -> Tensor:
        """Compute rows @ H^-1."""
        x, feedback = _columns(rows, self.order), self.feedback
        solved = bf16_operand(x).clone()  # what the later products read
        for own in reversed(self.panels):
            later = slice(own.stop, None)
            rest = x[:, own] - bf16_linear(solved[:, later], feedback[own, later])
            solved[:, own] = x[:, own] = _divided(rest, feedback[own, own].T, upper=False)
        x /= self.variance
        for own, into in zip(self.panels, self.into_panels, strict=True):
            rest = x[:, own] - bf16_linear(solved[:, : own.start], into)
            solved[:, own] = x[:, own] = _divided(rest, feedback[own, own], upper=True)
        return _columns(x, self.order.argsort())


def _cholesky(
    moments: Tensor, order: Tensor, damping: Tensor, panels: Sequence[slice]
) -> list[Tensor] | None:
    """Factor the damped moments, in `order`, as U U^T with an upper triangular U, if they can be.

    Gives each panel's columns of U, down to the diagonal. So most of the work is `linear`, which
    can be twice as fast as torch's own Cholesky, and no copy of the whole matrix is made.
    """
    factors: list[Tensor] = []
    for own in reversed(panels):
        rows = _columns(moments.index_select(0, order[own]), order[: own.stop])
        rows[:, own].diagonal().add_(damping[own])
        for later in factors:
            rows -= linear(later[own], later[: own.stop])
        backwards, failed = torch.linalg.cholesky_ex(rows[:, own].flip(0, 1))
        if failed:
            return None
        solved = torch.linalg.solve_triangular(backwards.flip(0, 1), rows, upper=True)
        factors.insert(0, solved.T.contiguous())
    return factors


def _divided(rows: Tensor, strict: Tensor, upper: bool) -> Tensor:
    """Compute rows @ (I + strict)^-1, for a strictly triangular matrix."""
    solved: Tensor = torch.linalg.solve_triangular(
        strict, rows, upper=upper, left=False, unitriangular=True
    )
    return solved


def _columns(matrix: Tensor, order: Tensor) -> Tensor:
    """Give `matrix[:, order]`, in about half the time that indexing takes."""
    return matrix.gather(1, order.expand(len(matrix), -1))


def _transposed(matrix: Tensor) -> Tensor:
    """Transpose float32 as integers: torch's way for floats is four times slower at 2^n columns."""
    return matrix.view(torch.int32).T.contiguous().view(torch.float32)


def round_gptq(weight: Tensor, hessian: Hessian, form: Format) -> tuple[Tensor, QuantParams]:
    """Round a [rows, columns] weight onto its grid, and give the grid too."""
    parts = weight.split(max(_PART_WEIGHTS // weight.shape[1], _FEWEST_PART_ROWS))
    results = map_windows(lambda _, rows: _round_rows(rows, hessian, form), parts)
    rounded, scales, losses = (torch.cat(own) for own in zip(*results, strict=True))
    sample = _columns(weight[:: max(len(weight) // 64, 1)], hessian.order)
    signal = (sample + sample @ hessian.feedback).square() @ hessian.variance
    return rounded, QuantParams(form, scales, float(losses.mean()) / (float(signal.mean()) or 1))


def _round_rows(weight: Tensor, hessian: Hessian, form: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Give the rounded rows, their scales and their losses."""
    columns = _transposed(weight).index_select(0, hessian.order)
    back = hessian.order.argsort()
    if form.block_size:
        rounded, scales, loss = _by_block(columns, hessian, form.block_size)
        scales = scales[(hessian.order[:: form.block_size] // form.block_size).argsort()]
    else:
        start = search_scales(weight, form, hessian.variance[back])[:, 0]
        rounded, scales, loss = _by_channel(columns, hessian, form.bits, start)
    return _transposed(rounded.index_select(0, back)), scales.T, loss


class _Feedback:
    """What the errors of the columns rounded so far add to the next ones.

    Finished panels reach a new panel through one large product, which runs far faster than a thin
    one for each run of columns.
    """

    def __init__(self, hessian: Hessian, rows: int) -> None:
        self._hessian, self._width = hessian, hessian.panels[0].stop
        self._errors = hessian.feedback.new_empty(self._width, rows)  # of the open panel
        self._earlier = torch.zeros_like(self._errors)
        self._finished = hessian.into_panels[0].new_empty(rows, 0)

    def onto(self, columns: Tensor, part: slice) -> Tensor:
        """Add the feedback to a run. Runs come in order, each after `record` of the last."""
        panel, within = divmod(part.start, self._width)
        if panel and not within:
            errors = bf16_operand(self._errors).T.contiguous()
            self._finished = torch.cat([self._finished, errors], 1)
            self._earlier = bf16_linear(self._hessian.into_panels[panel], self._finished)
        wanted = columns + self._earlier[within : within + len(columns)]
        own = self._hessian.feedback[part.start - within : part.start, part]
        return wanted.addmm_(own.T, self._errors[:within])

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
    feedback = _Feedback(hessian, scales.numel())
    loss = torch.zeros_like(scales)
    for first in range(0, size, _STRIDE):
        part = slice(first, min(first + _STRIDE, size))
        original = columns[part].repeat(1, len(trials))
        wanted = feedback.onto(original, part)
        rounded[part], cost = _round_run(original, wanted, scales.flatten(), hessian, part, bits)
        feedback.record(original, rounded[part], part)
        loss += cost.view_as(loss)
    if len(trials) == 1:
        return rounded, scales, loss[0]
    least, best = loss.min(0)
    chosen = best * rows + torch.arange(rows, device=columns.device)
    return _columns(rounded, chosen), scales.flatten()[chosen][None], least


def _by_block(columns: Tensor, hessian: Hessian, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    trials = columns.new_tensor(_BLOCK_TRIALS)
    size, rows = columns.shape
    covering = covering_scale(columns.view(-1, block_size, rows), 4, 1)
    widest, widest_block = covering.max(0)
    channel = widest / LPBQ_LEVELS
    rounded, scales = torch.empty_like(columns), torch.empty_like(covering)
    feedback = _Feedback(hessian, rows)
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
        rounded[part], scales[block] = _columns(result, chosen), tried[chosen]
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
