"""Orthogonal changes of basis that leave the model's function alone and flatten its outliers.

After QuaRot (Ashkboos et al., 2024): fold each norm's gain into the linears that read it, so that
the norm commutes with a rotation of the residual stream; rotate between V and O; and, for an 8-bit
KV cache, rotate Q and K. The outlier transforms that the scan chose are applied here too.
"""

import math
import random
from functools import cache, singledispatch

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.config.recipe import Recipe
from qexport.kernels.matmul import Kernel, bf16_linear, linear
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.modules import Weights, by_input, by_output
from qexport.quantize.weights.balance import balance_keys, balance_values
from qexport.quantize.weights.channels import channel_scales, shrink_channels
from qexport.quantize.weights.neurons import balance_neurons
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.sink import levelling_mirror, shrink_neurons

_LEAST_GAIN = 1 / 8


def hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def _hartley(size: int) -> Tensor:
    """Make a matrix that is orthogonal for any size, with no entry above sqrt(2 / size)."""
    index = torch.arange(size, dtype=torch.float64)
    angles = torch.outer(index, index).remainder(size) * (math.tau / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


@cache
def _factors(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw random signs, and two small matrices whose Kronecker product mixes every channel."""
    twos = size & -size
    inner = min(twos, 64)
    outer = torch.kron(hadamard(twos // inner), _hartley(size // twos))
    generator = random.Random(size)
    signs = torch.tensor([1.0 if generator.random() < 0.5 else -1.0 for _ in range(size)])
    return signs, outer, hadamard(inner)


def rotate(x: Tensor) -> Tensor:
    """Compute x @ R along the last axis, in about 2 * sqrt(size) multiplications an element."""
    signs, outer, inner = (factor.to(x.device) for factor in _factors(x.shape[-1]))
    mixed = (x * signs).reshape(-1, len(outer), len(inner)) @ inner
    return (outer @ mixed).reshape(x.shape)


def rotate_outputs(x: Tensor, size: int) -> Tensor:
    """Rotate each run of `size` rows of a weight or a bias."""
    signs, outer, inner = (factor.to(x.device) for factor in _factors(size))
    runs = len(x) // size
    mixed = inner @ (x.reshape(runs, size, -1) * signs[:, None]).reshape(
        runs * len(outer), len(inner), -1
    )
    return (outer @ mixed.reshape(runs, len(outer), -1)).reshape(x.shape)


def mixes_keys(recipe: Recipe) -> bool:
    return recipe.rotate and recipe.kv_cache.width == 8


def rotate_values(attention: Attention, weights: Weights) -> None:
    if not attention.can_rotate_values:
        return
    for name in by_output(weights, "v_proj"):
        weights[name] = rotate_outputs(weights[name], attention.head_dim)
    for name in by_input(weights, "o_proj"):
        weights[name] = rotate(weights[name].unflatten(1, (-1, attention.head_dim))).flatten(1)


def even_cache(attention: Attention, layer: int, weights: Weights, outliers: Outliers) -> None:
    """Prepare keys and values for an 8-bit cache. Call it after `rotate_values`."""
    if layer in outliers.key_gains:
        balance_keys(attention, weights, outliers.key_gains[layer])
    if layer in outliers.value_mixing:
        balance_values(weights, outliers.value_mixing[layer])
    # This matrix is itself quantized to 8 bits, and only a Hadamard's entries survive that.
    twos = attention.head_dim & -attention.head_dim
    mix = torch.block_diag(*[hadamard(twos)] * (attention.head_dim // twos))
    weights["mix.weight"] = mix = mix.to(weights["q_proj.weight"].device)
    if attention.centres_keys:
        mean = outliers.mean_keys.get(layer, mix.new_zeros(attention.kv_heads, attention.head_dim))
        weights["key_offset.bias"] = -(mean / outliers.key_gains.get(layer, 1) @ mix.T)[:, None]


def scales_channels(spec: ModelSpec, recipe: Recipe) -> bool:
    """Tell whether the stream's large channels are stored smaller. That takes a norm after each
    sublayer to shrink them, and one before it to restore them."""
    return recipe.rotate and spec.family.post_norms and "mlp_norm" in spec.family.norms


def rotates_residual(spec: ModelSpec, recipe: Recipe) -> bool:
    """A norm after the projection has a gain that folds into nothing, and so rules it out."""
    return recipe.rotate and not spec.family.post_norms


def is_coarse_gptq(recipe: Recipe) -> bool:
    """Tell whether bands pay. At 8 bits, activations lose more by them than weights gain."""
    return recipe.weights.bits == 4 and recipe.rounding == "gptq"


def balances_neurons(recipe: Recipe) -> bool:
    """Nearest rounding to 4 bits loses by it: half as much KL again, with a scale for each row."""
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
        self._mirror = None
        if self.residual and outliers.sink is not None:
            self._mirror = levelling_mirror(self._rotated(outliers.sink))

    def table(self, rows: Tensor) -> Tensor:
        """Rotate rows of the embedding, which are many, and need far less than float32."""
        return self.hidden(rows, bf16_linear)

    def hidden(self, x: Tensor, kernel: Kernel = linear) -> Tensor:
        """Rotate a hidden state, or the rows of a linear that reads one."""
        if not self.residual:
            return x if self.scales is None else x / self.scales
        x = self._rotated(x, kernel)
        if self._mirror is not None:
            x.addcmul_((x @ self._mirror)[..., None], self._mirror, value=-2)
        return x

    def entering(self, layer: int, x: Tensor) -> Tensor:
        """Bring a hidden state of the checkpoint into the form in which it enters a layer."""
        compander = self.outliers.compander
        return compander.entering(layer, self.hidden(x)) if compander else self.hidden(x)

    def _rotated(self, x: Tensor, kernel: Kernel = linear) -> Tensor:
        return rotate(x) if self.bands is None else kernel(x, self.bands)

    def _outputs(self, x: Tensor) -> Tensor:
        """Do as `hidden` along the first axis, for a weight or a bias that writes the stream."""
        x = self._rotated_outputs(x)
        if self._mirror is not None:
            columns = x.view(len(x), -1)
            columns.addr_(self._mirror, self._mirror @ columns, alpha=-2)
        return x

    def _rotated_outputs(self, x: Tensor) -> Tensor:
        if self.bands is None:
            return rotate_outputs(x, len(x))
        return linear(self.bands, x.reshape(len(x), -1).T).view(x.shape)

    def head(self, weights: Weights) -> Weights:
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
                    _even_columns(weights, sublayer.norm, sublayer.input_projections)
                for name in by_output(weights, sublayer.output_projection):
                    weights[name] = self._outputs(weights[name])
            transform_sublayer(sublayer, self, layer, weights)
        if compander := self.outliers.compander:
            weights |= compander.weights(layer, weights[f"{kind.sublayers[0].norm}.weight"])
        return weights

    def _fold(self, weights: Weights, norm: str, input_projections: tuple[str, ...]) -> None:
        gain = weights[f"{norm}.weight"]
        for name in (
            name for projection in input_projections for name in by_input(weights, projection)
        ):
            weights[name] = self.hidden(weights[name].mul_(gain))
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
        even_cache(attention, layer, weights, rotation.outliers)


def _even_columns(weights: Weights, norm: str, input_projections: tuple[str, ...]) -> None:
    """Give the size of each column of the input projections back to the norm's gain."""
    power = torch.zeros_like(weights[f"{norm}.weight"])
    for projection in input_projections:
        squares = weights[f"{projection}.weight"].square()
        power += squares.sum(1).clamp_(min=1e-30).reciprocal_() @ squares / len(squares)
    gain = (power / power.mean().clamp(min=1e-30)).sqrt_().clamp_(min=_LEAST_GAIN)
    for name in (
        name for projection in input_projections for name in by_input(weights, projection)
    ):
        weights[name] /= gain
    weights[f"{norm}.weight"] = gain
