"""Rounds a layer with GPTQ so that it imitates the float model, not just its own float weights.

Two streams run side by side: the float model's, and that of the layers rounded so far. Each linear
reads the second and is first refitted, by least squares, to give what the first has there. So it
also undoes what it can of all earlier errors, those in the residual stream included.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from qexport.config.rules import Format
from qexport.model.decoder import Weights, float_block, with_weights
from qexport.model.spec import ModelSpec
from qexport.quantize.parallel import map_windows
from qexport.quantize.spool import Windows
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.rotation import NORM_READERS
from qexport.quantize.weights.rounding import Grid

SideInputs = Callable[[int, Tensor], tuple[Tensor, ...]]  # of a window, by its number

# How much of the least-squares correction to apply: the rest is left as a guard against
# fitting the calibration text too closely.
_CORRECTION = 0.7
# Every later token attends to the first, so its keys and values count for more than one token's.
_FIRST_TOKEN_WEIGHT = 4.0
_STRIP = 256


class Moments:
    """Sums of x^T x and target^T x over tokens."""

    def __init__(self, samples: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Each sample is a window's inputs, its targets, and a weight for each of its tokens."""
        self.tokens = 0
        for inputs, targets, weights in samples:
            x, y = (inputs * weights)[0, 0], (targets * weights)[0, 0]
            if not self.tokens:
                self.inputs = x.new_zeros(x.shape[1], x.shape[1])
                self.cross = x.new_zeros(y.shape[1], x.shape[1])
            for start in range(0, x.shape[1], _STRIP):  # the upper triangle alone
                strip = slice(start, start + _STRIP)
                self.inputs[strip, start:].addmm_(x[:, strip].T, x[:, start:])
            self.cross.addmm_(y.T, x)
            self.tokens += len(x)
        self.inputs.triu_().add_(self.inputs.triu(1).T)


class Fit:
    """Rounds the linears that share one input."""

    def __init__(self, moments: Moments, targets_are_inputs: bool) -> None:
        self._moments, self._targets_are_inputs = moments, targets_are_inputs
        self._hessians: dict[int | None, Hessian] = {}

    def round(self, weight: Tensor, form: Format) -> tuple[Tensor, Grid]:
        moments = self._moments
        if form.block_size not in self._hessians:
            self._hessians[form.block_size] = Hessian.factor(
                moments.inputs, moments.tokens, form.block_size
            )
        hessian = self._hessians[form.block_size]
        cross = weight @ moments.cross if self._targets_are_inputs else moments.cross
        correction = hessian.solve(cross.addmm(weight, moments.inputs, alpha=-1))
        return round_gptq(weight.add(correction, alpha=_CORRECTION), hessian, form)


def fit_after_norm(
    norm: nn.Module, rounded: Iterable[Tensor], exact: Iterable[Tensor], first_token: float = 1
) -> Fit:
    def sample(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = ours.new_ones(ours.shape[2], 1)
        weights[0] = first_token
        return norm(ours), norm(theirs), weights

    return Fit(Moments(map(sample, rounded, exact)), targets_are_inputs=True)


@dataclass
class LayerFit:
    """Rounds one layer's `weights` in place, a group of linears at a time."""

    spec: ModelSpec
    layer: int
    weights: Weights
    formats: Mapping[str, Format]
    side_inputs: SideInputs
    scratch: Path

    def run(self, exact: Windows, rounded: Windows) -> tuple[dict[str, Grid], Iterable[Tensor]]:
        """Takes the layer's inputs in both streams. Returns its grids and the float outputs."""
        self._grids: dict[str, Grid] = {}
        block = self._block = float_block(self.spec, self.layer, self.weights)
        keep = self._keep
        # The float stream goes first, since the block's weights change from here on.
        exact_attention = keep(map_windows(lambda n, x: block.o_proj(self._attend(n, x)), exact))
        exact_middle = keep(map(self._sum(block.attention_out_norm), exact, exact_attention))
        exact_mlp = keep(map_windows(lambda _, x: block.down_proj(block.expand(x)), exact_middle))
        exact_out = keep(map(self._sum(block.mlp_out_norm), exact_middle, exact_mlp))

        self._round_readers("attention_norm", rounded, exact, _FIRST_TOKEN_WEIGHT)
        attended = keep(map_windows(self._attend, rounded))
        fit = self._fit_writer("o_proj", attended, rounded, exact_attention, exact_middle)
        self._round(fit, "o_proj")
        projected = map(block.o_proj, attended)
        middle = keep(map(self._sum(block.attention_out_norm), rounded, projected))

        self._round_readers("mlp_norm", middle, exact_middle)
        fit = self._fit_writer("down_proj", map(block.expand, middle), middle, exact_mlp, exact_out)
        self._round(fit, "down_proj")
        return self._grids, exact_out

    def _keep(self, tensors: Iterable[Tensor]) -> Windows:
        return Windows.spool(tensors, self.scratch, self.weights["q_proj.weight"].device)

    @staticmethod
    def _sum(norm: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda residual, branch: residual + norm(branch)

    def _attend(self, number: int, hidden: Tensor) -> Tensor:
        return self._block.attend(hidden, *self.side_inputs(number, hidden))[0]

    def _round_readers(
        self, norm: str, rounded: Windows, exact: Windows, first_token: float = 1
    ) -> None:
        fit = fit_after_norm(self._block.get_submodule(norm), rounded, exact, first_token)
        for linear in NORM_READERS[norm]:
            self._round(fit, linear)

    def _fit_writer(
        self,
        linear: str,
        inputs: Iterable[Tensor],
        residual: Windows,
        exact_branch: Windows,
        exact_sum: Windows,
    ) -> Fit:
        """For a linear that adds to the residual stream."""
        bias = self.weights.get(f"{linear}.bias", 0)
        sandwich = self.spec.family.post_norms

        def sample(
            x: Tensor, before: Tensor, branch: Tensor, after: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            # The next norm divides by each token's size, so an error counts relative to it. That
            # keeps the first token's huge activations from owning the Hessian.
            normed = branch if sandwich else after
            weights = (normed.square().mean(-1, keepdim=True) + self.spec.rms_norm_eps).rsqrt()
            weights[0, 0, 0] *= _FIRST_TOKEN_WEIGHT
            return x, (branch if sandwich else after - before) - bias, weights

        moments = Moments(map(sample, inputs, residual, exact_branch, exact_sum))
        return Fit(moments, targets_are_inputs=False)

    def _round(self, fit: Fit, linear: str) -> None:
        name = f"{linear}.weight"
        self.weights[name], self._grids[linear] = fit.round(
            self.weights[name], self.formats[linear]
        )
        with_weights(self._block, {name: self.weights[name]})
