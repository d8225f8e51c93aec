"""Quantizes a layer with GPTQ so that its output matches the float model's.

Two streams of activations are kept: the float model's, and that of the layers quantized so far.
Each linear reads the quantized stream X. Before it is quantized, a least-squares correction moves
its output toward the float stream's:

    W' = W + strength * E^T X H^-1

E is the float output minus the current output, and H is the damped X^T X. So each linear also
compensates for part of all earlier errors, including those in the residual stream.

One window in `paired_every` is "paired": it runs in both streams. The others run only in the float
stream and contribute only to the Hessians, which need the most tokens and hardly differ between the
streams. A window's hidden state is [1, 1, T, C].
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from qexport.config.rules import Format
from qexport.kernels.matmul import (
    FastLinears,
    Kernel,
    bf16_kernel,
    bf16_linear,
    bf16_operand,
)
from qexport.kernels.parallel import map_parts, map_windows
from qexport.model.decoder import Block, float_block
from qexport.model.network import Network
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.experts import Experts
from qexport.model.sublayers.modules import Linear, Weights
from qexport.quantize.weights.experts import round_experts_
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.heads import head_sensitivities, round_heads
from qexport.quantize.weights.moments import Moments
from qexport.quantize.weights.rounding import QuantParams
from qexport.runtime.activation_store import ActivationStore

# Maps a window's index and hidden state to the block's other inputs.
SideInputs = Callable[[int, Tensor], tuple[Tensor, ...]]
T = TypeVar("T")

_PROBED_WINDOWS, _PROBED_TOKENS = 4, 512  # the sample for `head_sensitivities`
# The fraction of the least-squares correction that is applied. The full correction overfits the
# calibration text, and the next output projection can still correct what this one leaves.
_INPUT_CORRECTION, _OUTPUT_CORRECTION = 0.35, 0.25


def paired(windows: Iterable[T], every: int) -> Iterator[T]:
    """Select the windows that also run in the quantized stream."""
    return islice(windows, 0, None, every)


class Fit:
    """Corrects and quantizes the linears that share one input.

    If `errors_are_inputs`, the moments hold errors of that input, which each linear's weight maps
    to errors of its output. Otherwise they hold the output errors of a single linear.
    """

    def __init__(self, moments: Moments, errors_are_inputs: bool) -> None:
        self._moments, self._errors_are_inputs = moments, errors_are_inputs
        self._solved: dict[int | None, tuple[Hessian, Tensor]] = {}

    def round(
        self, weight: Tensor, form: Format, sensitivity: Tensor | None = None
    ) -> tuple[Tensor, QuantParams]:
        """Correct and quantize `weight`, [rows, columns]. `sensitivity` is [heads, D, D]."""
        hessian, correction = self.solved(form.block_size)
        if self._errors_are_inputs:
            correction = bf16_linear(weight, correction)
        if sensitivity is not None:
            return round_heads(weight + correction, hessian, form, sensitivity)
        return round_gptq(weight + correction, hessian, form)

    def solved(self, block_size: int | None) -> tuple[Hessian, Tensor]:
        """Return the factored Hessian, and the matrix that predicts the errors from the inputs."""
        if block_size not in self._solved:
            self._solved[block_size] = self._solve(block_size)
        return self._solved[block_size]

    def _solve(self, block_size: int | None) -> tuple[Hessian, Tensor]:
        moments = self._moments
        hessian = Hessian.factor(moments.inputs(), moments.tokens, block_size)
        strength = _INPUT_CORRECTION if self._errors_are_inputs else _OUTPUT_CORRECTION
        strength *= moments.tokens / moments.tokens_with_errors
        solved = hessian.solve(moments.cross()).mul_(strength)
        return hessian, bf16_operand(solved).T.contiguous() if self._errors_are_inputs else solved


def fit_after_norm(
    norm: nn.Module,
    float_stream: ActivationStore,
    quantized_stream: Iterable[Tensor],
    paired_every: int,
    first_token: float = 1,
) -> Fit:
    """Collect the statistics for the linears that read the output of `norm`.

    `float_stream` has all windows and `quantized_stream` only the paired ones, each [1, 1, T, C].
    `first_token` is the weight of each window's first token.
    """
    first = next(iter(float_stream))
    moments, quantized = Moments(first.shape[-1], first.device), iter(quantized_stream)
    for number, normed in enumerate(map_parts(norm, float_stream, first.device)):
        token_weights = normed.new_ones(normed.shape[2], 1)
        token_weights[0] = first_token
        if number % paired_every:
            moments.add(normed, token_weights)
        else:
            x = norm(next(quantized))
            moments.add(x, token_weights, errors=normed - x)
    return Fit(moments, errors_are_inputs=True)


class _Branch:
    """A sublayer, with the activations and statistics recorded in its float pass."""

    def __init__(self, block: Block, sublayer: Sublayer, scratch: Path) -> None:
        self.block, self.sublayer = block, sublayer
        self.norm = block.get_submodule(sublayer.norm)
        self.output_projection = cast(Linear, block.get_submodule(sublayer.output_projection))
        self.weight = self.output_projection.get_parameter("weight")
        self.moments = Moments(self.weight.shape[1], self.weight.device)
        self.float_outputs = ActivationStore.temporary((), scratch, self.weight.device)
        # The output projection's results before the bias, for the paired windows only.
        self.float_products = ActivationStore.temporary((), scratch, self.weight.device)

    def products(self, inner: ActivationStore) -> Iterator[Tensor]:
        """Apply the output projection's current weight, without bias, to each window of `inner`."""
        kernel = bf16_kernel()
        return map_windows(
            lambda _, x: self.output_projection.with_side(x, kernel(x, self.weight)), inner
        )

    def with_bias(self, product: Tensor) -> Tensor:
        return (
            product
            if self.output_projection.bias is None
            else product + self.output_projection.bias
        )

    def output(self, residual: Tensor, product: Tensor) -> Tensor:
        """Return the residual stream after the sublayer. All tensors are [1, 1, T, C]."""
        return self.block.added(self.sublayer, residual, self.with_bias(product))


class LayerFit:
    """Quantizes one layer's `weights` in place, one group of linears at a time."""

    def __init__(
        self,
        spec: Network,
        layer: int,
        weights: Weights,
        formats: Mapping[str, Format],
        side_inputs: SideInputs,
        paired_every: int,
        scratch: Path,
    ) -> None:
        self.spec, self.weights, self.formats = spec, weights, formats
        self.side_inputs, self.paired_every, self.scratch = side_inputs, paired_every, scratch
        self.grids: dict[str, QuantParams] = {}
        self._block = float_block(spec, layer, weights)
        self._sensitivities: dict[str, Tensor] = {}
        self._experts = self._block.kind.find(Experts)  # which end their layer
        self._branches = [
            _Branch(self._block, sublayer, scratch)
            for sublayer in self._block.kind.sublayers
            if sublayer is not self._experts
        ]

    def run(
        self,
        block: Callable[..., Sequence[Tensor]],
        float_inputs: ActivationStore,
        inputs: ActivationStore,
    ) -> tuple[ActivationStore, ActivationStore]:
        """Quantize the layer, and return its outputs in the float and the quantized stream.

        `block` runs the float stream. It must share its tensors with `weights`, and may have
        observers.
        """
        last = self._run_float(block, float_inputs)  # first, since the weights change from here on
        self._sensitivities = self._probe_heads(inputs)
        while self._branches:
            branch = self._branches.pop(0)
            self._round_input_projections(branch, float_inputs, inputs)
            inner = self._store(
                map_windows(partial(self._inner, branch.sublayer, bf16_kernel()), inputs)
            )
            self._round_output_projection(branch, inner, float_inputs, inputs)
            float_inputs, inputs = (
                branch.float_outputs,
                self._store(map(branch.output, inputs, branch.products(inner))),
            )
        if self._experts:
            return last, self._round_experts(self._experts, float_inputs, inputs)
        return float_inputs, inputs

    def _round_experts(
        self, experts: Experts, float_inputs: ActivationStore, inputs: ActivationStore
    ) -> ActivationStore:
        """Round them on the float stream, and take the quantized stream through them."""
        block, norm = self._block, self._block.get_submodule(experts.norm)
        x = torch.cat([norm(window)[0, 0] for window in float_inputs])
        self.grids |= round_experts_(experts, block, self.weights, self.formats, x)

        def run(_: int, hidden: Tensor) -> Tensor:
            return block.added(experts, hidden, experts.branch(block, norm(hidden), {})[0])

        return self._store(map_windows(run, inputs))

    def _run_float(
        self, block: Callable[..., Sequence[Tensor]], inputs: ActivationStore
    ) -> ActivationStore:
        """Run all float windows, and record each sublayer's outputs and statistics.

        Return the outputs of a layer that ends with experts.
        """
        outputs = self._store(())
        output_projections = {
            branch.sublayer.output_projection: branch.weight for branch in self._branches
        }
        kernel = bf16_kernel()

        def run(number: int, hidden: Tensor) -> tuple[Tensor, Tensor, FastLinears]:
            with (record := FastLinears(kernel, output_projections)):
                return hidden, block(hidden, *self.side_inputs(number, hidden))[0], record

        for number, (hidden, output, record) in enumerate(map_windows(run, inputs)):
            if self._experts:
                outputs.append(output)
            for branch in self._branches:
                inner = record.inputs[branch.sublayer.output_projection]
                product = branch.output_projection.with_side(
                    inner, record.products[branch.sublayer.output_projection]
                )
                hidden = branch.output(hidden, product)
                branch.float_outputs.append(hidden)
                if number % self.paired_every:
                    token_weights = self._token_weights(branch, product, hidden)
                    branch.moments.add(inner, token_weights)
                else:
                    branch.float_products.append(product)
        return outputs

    def _probe_heads(self, inputs: ActivationStore) -> dict[str, Tensor]:
        """Measure the sensitivities, [heads, D, D], of the 4-bit query and key projections.

        At 8 bits the error is too small for `round_heads` to be worth its cost.
        """
        sensitivities: dict[str, Tensor] = {}
        for sublayer in self._block.kind.sublayers:
            if four_bit := [n for n in sublayer.per_head_linears if self.formats[n].bits == 4]:
                probed = enumerate(
                    x[:, :, :_PROBED_TOKENS] for x in islice(inputs, _PROBED_WINDOWS)
                )
                windows = ((x, *self.side_inputs(n * self.paired_every, x)) for n, x in probed)
                found = head_sensitivities(self._block, sublayer, windows)
                sensitivities |= {name: found[name] for name in four_bit}
        return sensitivities

    def _inner(self, sublayer: Sublayer, kernel: Kernel, number: int, hidden: Tensor) -> Tensor:
        """Compute the input of the output projection for the paired window at index `number`."""
        tensors = self.side_inputs(number * self.paired_every, hidden)
        with FastLinears(kernel):
            return self._block.inner(sublayer, hidden, tensors)[0]

    def _round_input_projections(
        self, branch: _Branch, float_inputs: ActivationStore, inputs: ActivationStore
    ) -> None:
        first_token = branch.sublayer.first_token_weights[0]
        fit = fit_after_norm(branch.norm, float_inputs, inputs, self.paired_every, first_token)
        names = branch.sublayer.input_projections
        for name in names:  # once, before the linears go side by side
            fit.solved(self.formats[name].block_size)
        grids = map_parts(partial(self._round, fit), names, branch.weight.device)
        self.grids.update(zip(names, grids, strict=True))

    def _round_output_projection(
        self,
        branch: _Branch,
        inner: ActivationStore,
        float_inputs: ActivationStore,
        inputs: ActivationStore,
    ) -> None:
        only_paired = partial(paired, every=self.paired_every)
        float_side = (
            only_paired(float_inputs),
            branch.float_products,
            only_paired(branch.float_outputs),
        )
        for x, product, residual, float_residual, float_product, float_output in zip(
            inner, branch.products(inner), inputs, *float_side, strict=True
        ):
            errors = float_product - product
            # With no norm after the projection, it can also correct the residual stream's error.
            if not branch.sublayer.has_out_norm:
                errors += float_residual - residual
            branch.moments.add(x, self._token_weights(branch, float_product, float_output), errors)
        name = branch.sublayer.output_projection
        self.grids[name] = self._round(Fit(branch.moments, errors_are_inputs=False), name)

    def _token_weights(self, branch: _Branch, product: Tensor, output: Tensor) -> Tensor:
        """Compute each token's weight, [1, 1, T, 1], from `product` and `output`, [1, 1, T, C].

        The next norm divides each token by its RMS, so errors count relative to that RMS. This also
        keeps the first token's large activations from dominating the Hessian.
        """
        normed = branch.with_bias(product) if branch.sublayer.has_out_norm else output
        weights = (normed.square().mean(-1, keepdim=True) + self.spec.norm_eps).rsqrt()
        weights[0, 0, 0] *= branch.sublayer.first_token_weights[1]
        return weights

    def _round(self, fit: Fit, name: str) -> QuantParams:
        weight = self.weights[f"{name}.weight"]
        quantized, grid = fit.round(weight, self.formats[name], self._sensitivities.get(name))
        weight.copy_(quantized)
        return grid

    def _store(self, tensors: Iterable[Tensor]) -> ActivationStore:
        return ActivationStore.temporary(
            tensors, self.scratch, next(iter(self.weights.values())).device
        )
