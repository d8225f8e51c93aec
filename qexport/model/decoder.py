"""Defines the static decoder: an embedding, a block of sublayers and a head.

Activations are [1, 1, T, C], for T new tokens. Every constant multiplier of a model is folded into
its weights when they are read, so none appears here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from qexport.model.network import LayerKind, Network
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.modules import (
    COMPANDER,
    Compander,
    Gain,
    Linear,
    ScaledNorm,
    SoftCap,
    Weights,
)

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Block(nn.Module):
    """One layer of any network, built from the declarations of its sublayers."""

    def __init__(
        self, spec: Network, kind: LayerKind, mix_keys: bool = False, scaled: bool = False
    ) -> None:
        """Set `scaled` if the residual stream's outlier channels are stored scaled down."""
        super().__init__()
        self.kind, ranks = kind, dict(kind.lora_ranks)
        for sublayer in kind.sublayers:
            parts: dict[str, nn.Module] = {
                sublayer.norm: Gain(spec.hidden_size) if scaled else nn.Identity(),
                sublayer.out_norm: nn.Identity(),
                sublayer.stream_gain: Gain(1) if sublayer.scales_stream else nn.Identity(),
            }
            if sublayer.is_post_norm:
                parts[sublayer.residual_gain] = Gain(spec.hidden_size)
            for name, size in sublayer.norms.items():
                norm = ScaledNorm if scaled and name == sublayer.norm else nn.RMSNorm
                centred = partial(nn.LayerNorm, bias=False)  # a bias is folded into the linears
                parts[name] = (centred if sublayer.layer_norms else norm)(size, spec.norm_eps)
            for name, shape in sublayer.linears.items():
                bias, side = name in sublayer.biases, name in kind.side_linears
                parts[name] = Linear(shape[0], shape[1], bias, ranks.get(name, 0), side)
            parts |= sublayer.modules(mix_keys)
            if sublayer.output_projection in kind.side_linears:
                parts |= sublayer.side_modules()
            for name, module in parts.items():
                self.add_module(name, module)
        if kind.has_compander:
            self.add_module(COMPANDER, Compander(spec.hidden_size))

    def forward(self, hidden: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the new hidden state, [1, 1, T, C], and then each carried tensor's output.

        `tensors` are the inputs that `kind.tensors` declares, in that order.
        """
        outputs = []
        for sublayer in self.kind.sublayers:
            normed = self.get_submodule(sublayer.norm)(hidden)
            written, *carried = sublayer.branch(self, normed, self._named(tensors))
            if sublayer.is_post_norm:
                hidden = self.get_submodule(sublayer.residual_gain)(normed)
            hidden = self.added(sublayer, hidden, written)
            outputs += carried
        return hidden + tensors[-1] if self.kind.added_features else hidden, *outputs

    def added(self, sublayer: Sublayer, hidden: Tensor, written: Tensor) -> Tensor:
        """Add the output projection's result to the residual stream. All are [1, 1, T, C]."""
        out_norm, gain = map(self.get_submodule, (sublayer.out_norm, sublayer.stream_gain))
        stream: Tensor = gain(hidden + out_norm(written))
        if self.kind.has_compander and sublayer is self.kind.sublayers[-1]:
            stream = self.get_submodule(COMPANDER)(stream)
        return stream

    def inner(
        self, sublayer: Sublayer, hidden: Tensor, tensors: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Run a sublayer on `hidden`, [1, 1, T, C], up to the input of its output projection."""
        return sublayer.inner(self, self.get_submodule(sublayer.norm)(hidden), self._named(tensors))

    def _named(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return {declared.name: x for declared, x in zip(self.kind.tensors, tensors, strict=True)}


class Embedding(nn.Module):
    """Maps token ids, [1, T], to the first hidden state, [1, 1, T, C]."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size)

    def forward(self, input_ids: Tensor) -> tuple[Tensor]:
        return (self.embed_tokens(input_ids).reshape(1, 1, -1, self.embed_tokens.embedding_dim),)


class Head(nn.Module):
    """Computes the last norm and the logits, for one slice of the vocabulary at a time.

    It maps [1, 1, T, C] to [1, 1, T, slice size].
    """

    def __init__(self, spec: ModelSpec, scaled: bool = False) -> None:
        super().__init__()
        self.norm = (ScaledNorm if scaled else nn.RMSNorm)(spec.hidden_size, spec.rms_norm_eps)
        self.lm_head = Linear(spec.vocab_size, spec.hidden_size)
        self.soft_cap = SoftCap(centred=True) if spec.logit_cap else nn.Identity()

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        return (self.soft_cap(self.lm_head(self.norm(hidden))),)


def with_weights(module: ModuleT, weights: Mapping[str, Tensor]) -> ModuleT:
    """Point a module's parameters at these tensors, without a copy and whatever their shapes."""
    for name, tensor in weights.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, nn.Parameter(tensor, requires_grad=False))
    return module


def float_block(spec: Network, layer: int, weights: Weights) -> Block:
    """Build one layer in float from its weights, with no switchable adapter applied."""
    sides = tuple(name.partition(".")[0] for name in weights if name.endswith(".side.weight"))
    compands = any(name.startswith(COMPANDER) for name in weights)
    kind = replace(
        spec.layer_kinds[layer], lora_ranks=(), side_linears=sides, has_compander=compands
    )
    with torch.device("meta"):
        scaled = any(name.endswith("_norm.scales") for name in weights)
        block = Block(spec, kind, "mix.weight" in weights, scaled)
    return with_weights(block, weights)


def float_head(spec: ModelSpec, weights: Weights) -> Head:
    with torch.device("meta"):
        head = Head(spec, "norm.scales" in weights)
    return with_weights(head, weights)
