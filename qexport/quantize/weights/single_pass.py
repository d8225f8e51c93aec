"""Rounds a layer's weights without a calibration pass of their own, for `rounding: nearest`.

4-bit weights go to the nearest point of their grid. At 8 bits, what is known before the layer has
run is enough to halve the error at little cost:

- In a rotated residual stream, every linear that reads the stream has nearly the same inputs, so
  one Hessian of the layer's own input serves GPTQ for all of them.
- Any other linear gets `round_unbiased_`, from its inputs on a few tokens.
"""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor
from torch.nn import functional

from qexport.config.rules import Format
from qexport.kernels.matmul import FastLinears, bf16_linear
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
    """Move a layer's linears onto their grids, in place.

    `inputs` are the windows that enter the layer, each [1, 1, T, C], and can be read twice.
    `side_inputs` gives the layer's other inputs for the start of the first window.
    """
    matrices = {name: weights[f"{name}.weight"] for name in formats}
    fine = {name for name, form in formats.items() if form.bits == 8}
    input_projections = {
        name for own in spec.layer_kinds[layer].sublayers for name in own.input_projections
    }
    input_projections = input_projections & fine if is_rotated else set()
    record = FastLinears(bf16_linear, matrices)
    if fine:
        start = next(iter(inputs))[:, :, :_SAMPLE_TOKENS]
        with record:
            float_block(spec, layer, weights)(start, *side_inputs(start))
    hessian = _stream_hessian(spec, inputs) if input_projections else None
    grids = {}
    for name, form in formats.items():
        if hessian and name in input_projections:
            rounded, grids[name] = round_gptq(matrices[name], hessian, form)
            matrices[name].copy_(rounded)
        elif name in fine:
            constants = constant_inputs(record.inputs[name][0, 0])
            grids[name] = round_unbiased_(matrices[name], form, constants)
        else:
            grids[name] = round_nearest_(matrices[name], form)
    return grids


def _stream_hessian(spec: ModelSpec, windows: Iterable[Tensor]) -> Hessian:
    """Factor the second moments of the normalized stream. Rotation has made all gains 1."""
    moments = Moments(spec.hidden_size, next(iter(windows)).device)
    for hidden in windows:
        token_weights = hidden.new_ones(hidden.shape[2], 1)
        token_weights[0] = _FIRST_TOKEN_WEIGHT
        normed = functional.rms_norm(hidden, [spec.hidden_size], eps=spec.rms_norm_eps)
        moments.add(normed, token_weights)
    return Hessian.factor(moments.inputs(), moments.tokens, None)
