"""Rounds a layer with GPTQ so that it imitates the float model, not just its own float weights.

Two streams run side by side: the float model's, and that of the layers quantized so far. Each
linear reads the second and is first refitted, by least squares, to give what the first has there.
So it also undoes what it can of all earlier errors, those in the residual stream included.

One window in `paired_every` is paired: it runs in both streams. The rest run in the float stream
alone, and add only to the Hessians, which need tokens most and hardly differ between the streams.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar, cast

from torch import Tensor, nn

from qexport.config.rules import Format
from qexport.kernels.matmul import (
    FastLinears,
    Kernel,
    bf16_kernel,
    bf16_linear,
    bf16_operand,
    byte_kernel,
)
from qexport.kernels.parallel import map_windows
from qexport.model.decoder import Block, float_block
from qexport.model.network import Network
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.modules import Linear, Weights
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.heads import head_sensitivities, round_heads
from qexport.quantize.weights.moments import Moments
from qexport.quantize.weights.rounding import QuantParams
from qexport.runtime.activation_store import ActivationStore

SideInputs = Callable[[int, Tensor], tuple[Tensor, ...]]  # of a window, by its number
T = TypeVar("T")

_PROBED_WINDOWS, _PROBED_TOKENS = 4, 512  # on which the heads' sensitivities are taken
# How much of the least-squares correction a linear applies. Much of it fits only the calibration
# text, and what one output projection leaves uncorrected, the next one can still correct.
_INPUT_CORRECTION, _OUTPUT_CORRECTION = 0.35, 0.25


def paired(windows: Iterable[T], every: int) -> Iterator[T]:
    """Keep the windows that the quantized stream has too."""
    return islice(windows, 0, None, every)


class Fit:
    """Corrects and rounds the linears that share one input."""

    def __init__(self, moments: Moments, errors_are_inputs: bool) -> None:
        self._moments, self._errors_are_inputs = moments, errors_are_inputs
        self._solved: dict[int | None, tuple[Hessian, Tensor]] = {}

    def round(
        self, weight: Tensor, form: Format, sensitivity: Tensor | None = None
    ) -> tuple[Tensor, QuantParams]:
        hessian, correction = self.solved(form.block_size)
        if self._errors_are_inputs:
            correction = bf16_linear(weight, correction)
        if sensitivity is not None:
            return round_heads(weight + correction, hessian, form, sensitivity)
        return round_gptq(weight + correction, hessian, form)

    def solved(self, block_size: int | None) -> tuple[Hessian, Tensor]:
        """Give the Hessian, and the matrix that predicts the errors from the inputs."""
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
    """Fit the linears that read `norm`.

    The float stream has all windows, the other only the paired.
    """
    first = next(iter(float_stream))
    moments, quantized = Moments(first.shape[-1], first.device), iter(quantized_stream)
    for number, hidden in enumerate(float_stream):
        token_weights = hidden.new_ones(hidden.shape[2], 1)
        token_weights[0] = first_token
        if number % paired_every:
            moments.add(norm(hidden), token_weights)
        else:
            x = norm(next(quantized))
            moments.add(x, token_weights, errors=norm(hidden) - x)
    return Fit(moments, errors_are_inputs=True)


class _Branch:
    """Holds a sublayer, with what the float stream's pass through it leaves for the fit."""

    def __init__(self, block: Block, sublayer: Sublayer, scratch: Path) -> None:
        self.block, self.sublayer = block, sublayer
        self.norm = block.get_submodule(sublayer.norm)
        self.output_projection = cast(Linear, block.get_submodule(sublayer.output_projection))
        self.weight = self.output_projection.get_parameter("weight")
        self.moments = Moments(self.weight.shape[1], self.weight.device)
        self.float_outputs = ActivationStore.temporary((), scratch, self.weight.device)
        # The output projection's products, for the paired windows alone.
        self.float_products = ActivationStore.temporary((), scratch, self.weight.device)

    def products(self, inner: ActivationStore) -> Iterator[Tensor]:
        """Yield the output projection's products, with its weight as it is now."""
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
        return self.block.added(self.sublayer, residual, self.with_bias(product))


class LayerFit:
    """Rounds one layer's `weights` in place, a group of linears at a time."""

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
        self._branches = [
            _Branch(self._block, sublayer, scratch) for sublayer in self._block.kind.sublayers
        ]

    def run(
        self,
        block: Callable[..., Sequence[Tensor]],
        float_inputs: ActivationStore,
        inputs: ActivationStore,
    ) -> tuple[ActivationStore, ActivationStore]:
        """Take the layer's inputs in the float and the quantized stream to its outputs in both.

        `block` runs the float stream. It must hold these very weights, and may observe.
        """
        self._run_float(block, float_inputs)  # first, since the weights change from here on
        self._sensitivities = self._probe_heads(inputs)
        while self._branches:
            branch = self._branches.pop(0)
            self._round_input_projections(branch, float_inputs, inputs)
            inner = self._keep(
                map_windows(partial(self._inner, branch.sublayer, bf16_kernel()), inputs)
            )
            self._round_output_projection(branch, inner, float_inputs, inputs)
            float_inputs, inputs = (
                branch.float_outputs,
                self._keep(map(branch.output, inputs, branch.products(inner))),
            )
        return float_inputs, inputs

    def _run_float(self, block: Callable[..., Sequence[Tensor]], inputs: ActivationStore) -> None:
        output_projections = {
            branch.sublayer.output_projection: branch.weight for branch in self._branches
        }
        for_paired = bf16_kernel()
        for_others = byte_kernel(for_paired)

        def run(number: int, hidden: Tensor) -> tuple[Tensor, FastLinears]:
            kernel = for_others if number % self.paired_every else for_paired
            with (record := FastLinears(kernel, output_projections)):
                block(hidden, *self.side_inputs(number, hidden))
            return hidden, record

        for number, (hidden, record) in enumerate(map_windows(run, inputs)):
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

    def _probe_heads(self, inputs: ActivationStore) -> dict[str, Tensor]:
        """Find the sensitivities of the projections that `round_heads` is good for.

        At 8 bits there is too little error to be worth it.
        """
        sensitivities: dict[str, Tensor] = {}
        for sublayer in self._block.kind.sublayers:
            if coarse := [n for n in sublayer.per_head_linears if self.formats[n].bits == 4]:
                probed = enumerate(
                    x[:, :, :_PROBED_TOKENS] for x in islice(inputs, _PROBED_WINDOWS)
                )
                windows = ((x, *self.side_inputs(n * self.paired_every, x)) for n, x in probed)
                found = head_sensitivities(self._block, sublayer, windows)
                sensitivities |= {name: found[name] for name in coarse}
        return sensitivities

    def _inner(self, sublayer: Sublayer, kernel: Kernel, number: int, hidden: Tensor) -> Tensor:
        tensors = self.side_inputs(number * self.paired_every, hidden)
        with FastLinears(kernel):
            return self._block.inner(sublayer, hidden, tensors)[0]

    def _round_input_projections(
        self, branch: _Branch, float_inputs: ActivationStore, inputs: ActivationStore
    ) -> None:
        first_token = branch.sublayer.first_token_weights[0]
        fit = fit_after_norm(branch.norm, float_inputs, inputs, self.paired_every, first_token)
        for name in branch.sublayer.input_projections:
            self._round(fit, name)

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
            if not branch.sublayer.has_out_norm:  # with no norm in the way, mend the residual too
                errors += float_residual - residual
            branch.moments.add(x, self._token_weights(branch, float_product, float_output), errors)
        self._round(Fit(branch.moments, errors_are_inputs=False), branch.sublayer.output_projection)

    def _token_weights(self, branch: _Branch, product: Tensor, output: Tensor) -> Tensor:
        """Weigh each token's error.

        The next norm divides by each token's size, so an output's error counts relative to it. That
        keeps the first token's large activations from dominating the Hessian.
        """
        normed = branch.with_bias(product) if branch.sublayer.has_out_norm else output
        weights = (normed.square().mean(-1, keepdim=True) + self.spec.norm_eps).rsqrt()
        weights[0, 0, 0] *= branch.sublayer.first_token_weights[1]
        return weights

    def _round(self, fit: Fit, name: str) -> None:
        weight = self.weights[f"{name}.weight"]
        quantized, self.grids[name] = fit.round(
            weight, self.formats[name], self._sensitivities.get(name)
        )
        weight.copy_(quantized)

    def _keep(self, tensors: Iterable[Tensor]) -> ActivationStore:
        return ActivationStore.temporary(
            tensors, self.scratch, next(iter(self.weights.values())).device
        )
