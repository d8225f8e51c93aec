"""Orthogonal changes of basis that spread out outliers without changing the model's function.

This follows QuaRot (Ashkboos et al., 2024). Each norm's gain is folded into the linears after it,
so that the norm commutes with a rotation R of the residual stream. Then:

    hidden state        x -> x R
    input projection    W -> W diag(gain) R
    output projection   W -> R^T W

The values are also rotated between v_proj and o_proj, and for an 8-bit KV cache so are the queries
and keys. The outlier transforms that the scan chose are applied here too.
"""

import math
import random
from collections import deque
from functools import cache, singledispatch

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe
from qexport.kernels.matmul import Kernel, bf16_linear, linear
from qexport.kernels.parallel import map_parts
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import Neurons, Sublayer
from qexport.model.sublayers.experts import DOWN, GATE, UP, Experts
from qexport.model.sublayers.modules import Weights, by_input, by_output
from qexport.quantize.weights.balance import balance_keys, balance_values
from qexport.quantize.weights.channels import channel_scales, shrink_channels
from qexport.quantize.weights.neurons import balance_neurons
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.sink import householder_to_uniform, set_neurons_aside, shrink_neurons

_MIN_GAIN = 1 / 8
_PART_WEIGHTS = 1 << 20  # that are rotated at a time, and so stay in the processor's cache


def hadamard(size: int) -> Tensor:
    """Return the orthonormal Hadamard matrix, [size, size], for a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def _hartley(size: int) -> Tensor:
    """Return the Hartley matrix, which is orthogonal at any size, with entries <= sqrt(2/size)."""
    index = torch.arange(size, dtype=torch.float64)
    angles = torch.outer(index, index).remainder(size) * (math.tau / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


@cache
def _factors(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw random signs, and two small matrices whose Kronecker product mixes every channel."""
    power_of_two = size & -size
    inner = min(power_of_two, 64)
    outer = torch.kron(hadamard(power_of_two // inner), _hartley(size // power_of_two))
    generator = random.Random(size)
    signs = torch.tensor([1.0 if generator.random() < 0.5 else -1.0 for _ in range(size)])
    return signs, outer, hadamard(inner)


def rotate(x: Tensor) -> Tensor:
    """Compute x @ R for `x`, [..., size], in about 2 sqrt(size) multiplications per element."""
    signs, outer, inner = (factor.to(x.device) for factor in _factors(x.shape[-1]))
    mixed = (x * signs).reshape(-1, len(outer), len(inner)) @ inner
    return (outer @ mixed).reshape(x.shape)


def rotate_outputs(x: Tensor, size: int) -> Tensor:
    """Rotate each group of `size` rows of a weight, [rows, columns], or of a bias, [rows]."""
    signs, outer, inner = (factor.to(x.device) for factor in _factors(size))
    runs = len(x) // size
    mixed = inner @ (x.reshape(runs, size, -1) * signs[:, None]).reshape(
        runs * len(outer), len(inner), -1
    )
    return (outer @ mixed.reshape(runs, len(outer), -1)).reshape(x.shape)


def mixes_keys(recipe: Recipe) -> bool:
    return recipe.rotate and recipe.kv_cache.width == 8


def rotate_values(attention: Attention, weights: Weights) -> None:
    """Rotate each head's values in v_proj, and undo that rotation in o_proj, in place."""
    if not attention.can_rotate_values:
        return
    for name in by_output(weights, "v_proj"):
        weights[name] = rotate_outputs(weights[name], attention.head_dim)
    for name in by_input(weights, "o_proj"):
        weights[name] = rotate(weights[name].unflatten(1, (-1, attention.head_dim))).flatten(1)


def equalize_kv_cache(
    attention: Attention, layer: int, weights: Weights, outliers: Outliers
) -> None:
    """Prepare keys and values for an 8-bit cache. Call it after `rotate_values`."""
    if layer in outliers.key_gains:
        balance_keys(attention, weights, outliers.key_gains[layer])
    if layer in outliers.value_mixing:
        balance_values(weights, outliers.value_mixing[layer])
    # This matrix is itself quantized to 8 bits, and only a Hadamard's entries survive that.
    power_of_two = attention.head_dim & -attention.head_dim
    mix = torch.block_diag(*[hadamard(power_of_two)] * (attention.head_dim // power_of_two))
    weights["mix.weight"] = mix = mix.to(weights["q_proj.weight"].device)
    if attention.centres_keys:
        mean = outliers.mean_keys.get(layer, mix.new_zeros(attention.kv_heads, attention.head_dim))
        weights["key_offset.bias"] = -(mean / outliers.key_gains.get(layer, 1) @ mix.T)[:, None]


def scales_channels(spec: ModelSpec, recipe: Recipe) -> bool:
    """Tell whether the residual stream's outlier channels are stored scaled down.

    That requires a norm after each sublayer to scale them down, and one before it to restore them.
    """
    return recipe.rotate and spec.family.post_norms and "mlp_norm" in spec.family.norms


def rotates_residual(spec: ModelSpec, recipe: Recipe) -> bool:
    """Tell whether the residual stream is rotated.

    A norm after the output projection prevents it, since no linear follows to absorb its gain.
    """
    return recipe.rotate and not spec.family.post_norms


def is_coarse_gptq(recipe: Recipe) -> bool:
    """Tell whether the recipe is 4-bit GPTQ, the only case in which bands.py helps.

    At 8 bits, the banded basis costs the activations more accuracy than the weights gain.
    """
    return recipe.weights.bits == 4 and recipe.rounding == "gptq"


def balances_neurons(recipe: Recipe) -> bool:
    """Tell whether down_proj's columns are equalized.

    With 4-bit round-to-nearest and one scale per row they are not, since that raises the KL by
    half.
    """
    return recipe.rotate and (recipe.weights.bits > 4 or recipe.rounding == "gptq")


class Rotation:
    """The changes of basis that a recipe asks for and a model allows."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, outliers: Outliers) -> None:
        self.spec = spec = checkpoint.spec
        self.outliers = outliers
        self.values = recipe.rotate
        self.neurons = balances_neurons(recipe)
        self.residual = rotates_residual(spec, recipe)
        self.scales = channel_scales(checkpoint) if scales_channels(spec, recipe) else None
        self.keys = mixes_keys(recipe)
        self.bands = outliers.bands
        self._reflection_normal = None
        if self.residual and outliers.sink is not None:
            self._reflection_normal = householder_to_uniform(self._rotated(outliers.sink))

    def table(self, rows: Tensor) -> Tensor:
        """Rotate embedding rows, [..., C], in bfloat16, which is fast and precise enough here."""
        return self.hidden(rows, bf16_linear)

    def hidden(self, x: Tensor, kernel: Kernel = linear) -> Tensor:
        """Rotate a hidden state or the weight of an input projection, [..., C]."""
        if not self.residual:
            return x if self.scales is None else x / self.scales
        x = self._rotated(x, kernel)
        if self._reflection_normal is not None:
            x.addcmul_((x @ self._reflection_normal)[..., None], self._reflection_normal, value=-2)
        return x

    def entering(self, layer: int, x: Tensor) -> Tensor:
        """Transform the original model's hidden state, [..., C], into the input of `layer`."""
        compander = self.outliers.compander
        return compander.entering(layer, self.hidden(x)) if compander else self.hidden(x)

    def _rotated(self, x: Tensor, kernel: Kernel = linear) -> Tensor:
        return rotate(x) if self.bands is None else kernel(x, self.bands)

    def _outputs(self, x: Tensor) -> Tensor:
        """Rotate an output projection's weight, [C, columns], or bias, [C], along axis 0."""
        x = self._rotated_outputs(x)
        if self._reflection_normal is not None:
            columns = x.view(len(x), -1)
            columns.addr_(self._reflection_normal, self._reflection_normal @ columns, alpha=-2)
        return x

    def _rotated_outputs(self, x: Tensor) -> Tensor:
        if self.bands is None:
            return rotate_outputs(x, len(x))
        return linear(self.bands, x.reshape(len(x), -1).T).view(x.shape)

    def head(self, weights: Weights) -> Weights:
        """Transform the weights of the final norm and the LM head, in place."""
        if self.residual:
            self._fold(weights, "norm", ("lm_head",))
        if self.scales is not None:
            weights["norm.scales"] = self.scales.clone()
        return weights

    def layer(self, layer: int, weights: Weights) -> Weights:
        """Bring a layer's weights into the new bases, in place."""
        kind = self.spec.layer_kinds[layer]
        for sublayer in kind.sublayers:
            if sublayer.neurons and self.neurons:
                balance_neurons(weights, sublayer.neurons)
            if sublayer.neurons and layer in self.outliers.neuron_gains:
                shrink_neurons(weights, sublayer.neurons, self.outliers.neuron_gains[layer])
            if self.scales is not None:
                shrink_channels(sublayer, weights, self.scales)
            if self.residual:
                self._fold(weights, sublayer.norm, sublayer.input_projections)
                if self.bands is not None:
                    _equalize_columns(weights, sublayer.norm, sublayer.input_projections)
                for projection in sublayer.output_projections:
                    for name in by_output(weights, projection):
                        parts = list(map(self._outputs, weights[name].split(self.spec.hidden_size)))
                        weights[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
            transform_sublayer(sublayer, self, layer, weights)
        if compander := self.outliers.compander:
            weights |= compander.weights(layer, weights[f"{kind.sublayers[0].norm}.weight"])
        return weights

    def _fold(self, weights: Weights, norm: str, input_projections: tuple[str, ...]) -> None:
        """Fold a norm's gain and the rotation into the input projections, in place."""
        gain = weights[f"{norm}.weight"]
        names = [name for linear in input_projections for name in by_input(weights, linear)]
        parts = [rows for name in names for rows in weights[name].split(_PART_WEIGHTS // len(gain))]
        deque(map_parts(lambda rows: rows.copy_(self.hidden(rows * gain)), parts, gain.device), 0)
        weights[f"{norm}.weight"] = torch.ones_like(gain)


@singledispatch
def transform_sublayer(
    sublayer: Sublayer, rotation: Rotation, layer: int, weights: Weights
) -> None:
    """Change the bases inside a sublayer, in place, without changing what it computes."""


@transform_sublayer.register
def _transform_attention(
    attention: Attention, rotation: Rotation, layer: int, weights: Weights
) -> None:
    if rotation.values:
        rotate_values(attention, weights)
    if rotation.keys:
        equalize_kv_cache(attention, layer, weights, rotation.outliers)


@transform_sublayer.register
def _transform_experts(experts: Experts, rotation: Rotation, layer: int, weights: Weights) -> None:
    if layer in rotation.outliers.neuron_gains:
        set_neurons_aside(weights, experts, rotation.outliers.neuron_gains[layer])
    names = [f"{name}.weight" for name in (UP, DOWN)]
    for own in zip(*(weights[name].chunk(experts.count) for name in names), strict=True):
        if rotation.neurons:
            balance_neurons(dict(zip(names, own, strict=True)), Neurons(GATE, UP, DOWN))


def _equalize_columns(weights: Weights, norm: str, input_projections: tuple[str, ...]) -> None:
    """Equalize the input projections' column norms, and move the factors into the norm's gain."""
    power = torch.zeros_like(weights[f"{norm}.weight"])
    for projection in input_projections:
        squares = weights[f"{projection}.weight"].square()
        power += squares.sum(1).clamp_(min=1e-30).reciprocal_() @ squares / len(squares)
    gain = (power / power.mean().clamp(min=1e-30)).sqrt_().clamp_(min=_MIN_GAIN)
    for name in (
        name for projection in input_projections for name in by_input(weights, projection)
    ):
        weights[name] /= gain
    weights[f"{norm}.weight"] = gain
