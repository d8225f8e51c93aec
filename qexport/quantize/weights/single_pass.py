"""Quantizes a layer's weights without a separate calibration pass, for `rounding: nearest`.

4-bit weights are rounded to nearest. At 8 bits, statistics that are available before the layer runs
are enough to halve the error at little cost:

- In a rotated residual stream, all input projections see nearly the same inputs, so GPTQ can use
  one Hessian of the layer's input for all of them.
- Every other linear uses `round_unbiased_`, with its inputs on a few tokens.
"""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor
from torch.nn import functional

from qexport.config.rules import Format
from qexport.kernels.matmul import FastLinears, bf16_linear
from qexport.kernels.parallel import map_parts
from qexport.model.decoder import float_block
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.modules import Weights
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.moments import Moments
from qexport.quantize.weights.rounding import QuantParams, round_nearest_
from qexport.quantize.weights.unbiased import constant_inputs, round_unbiased_

_SAMPLE_TOKENS = 128
_FIRST_TOKEN_WEIGHT = 12.0  # in the Hessian, since all later tokens attend to it


def round_layer_(
    spec: ModelSpec,
    layer: int,
    weights: Weights,
    formats: Mapping[str, Format],
    inputs: Iterable[Tensor],
    side_inputs: Callable[[Tensor], tuple[Tensor, ...]],
    is_rotated: bool,
) -> dict[str, QuantParams]:
    """Quantize and dequantize a layer's linears in place, and return their parameters.

    `inputs` are the windows that enter the layer, each [1, 1, T, C], and can be read twice.
    `side_inputs` gives the layer's other inputs for the start of the first window.
    """
    matrices = {name: weights[f"{name}.weight"] for name in formats}
    eight_bit = {name for name, form in formats.items() if form.bits == 8}
    input_projections = {
        name
        for sublayer in spec.layer_kinds[layer].sublayers
        for name in sublayer.input_projections
    }
    input_projections = input_projections & eight_bit if is_rotated else set()
    used = spec.layer_kinds[layer].used_shares  # a stack of experts has no one input
    record = FastLinears(bf16_linear, {n: matrix for n, matrix in matrices.items() if used[n] == 1})
    if eight_bit:
        start = next(iter(inputs))[:, :, :_SAMPLE_TOKENS]
        with record:
            float_block(spec, layer, weights)(start, *side_inputs(start))
    hessian = _stream_hessian(spec, inputs) if input_projections else None

    def round_(name: str) -> QuantParams:
        matrix, form = matrices[name], formats[name]
        if hessian and name in input_projections:
            rounded, params = round_gptq(matrix, hessian, form)
            matrix.copy_(rounded)
            return params
        if name in eight_bit and name in record.inputs:
            return round_unbiased_(matrix, form, constant_inputs(record.inputs[name][0, 0]))
        return round_nearest_(matrix, form)

    largest_first = sorted(formats, key=lambda name: -matrices[name].numel())
    device = matrices[largest_first[0]].device
    params = dict(zip(largest_first, map_parts(round_, largest_first, device), strict=True))
    return {name: params[name] for name in formats}


def _stream_hessian(spec: ModelSpec, windows: Iterable[Tensor]) -> Hessian:
    """Factor the Hessian of the normalized windows, [1, 1, T, C]. Rotation made all gains 1."""
    moments = Moments(spec.hidden_size, next(iter(windows)).device)
    for hidden in windows:
        token_weights = hidden.new_ones(hidden.shape[2], 1)
        token_weights[0] = _FIRST_TOKEN_WEIGHT
        normed = functional.rms_norm(hidden, [spec.hidden_size], eps=spec.rms_norm_eps)
        moments.add(normed, token_weights)
    return Hessian.factor(moments.inputs(), moments.tokens, None)
