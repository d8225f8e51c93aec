"""Defines an embedding model's first and last blocks, in the form that the NPU runs."""

import torch
from torch import Tensor, nn

from qexport.model.embedder import EmbedderSpec, EncoderSpec
from qexport.model.sublayers.modules import Gain, Linear, Offset, ScaledNorm, SoftCap

_TINY = 1e-12  # under the root of a vector's mean square


class EncoderStem(nn.Module):
    """Maps token ids and their positions, [1, T], to the first norm's input, [1, 1, T, C]."""

    def __init__(self, spec: EmbedderSpec) -> None:
        super().__init__()
        self.words = nn.Embedding(spec.vocab_size, spec.hidden_size)
        self.positions = nn.Embedding(spec.length, spec.hidden_size)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor]:
        summed = self.words(input_ids) + self.positions(position_ids)
        return (summed.reshape(1, 1, -1, self.words.embedding_dim),)


class Pooler(nn.Module):
    """Applies the body's last norm, pools, and applies any dense layers and the normalization.

    Pooling is a weighted mean. So the norm's gain and bias, and a decoder's rotation back to the
    model's own basis, come after it, where they cost one row.
    """

    def __init__(self, spec: EmbedderSpec, scaled: bool = False) -> None:
        """Set `scaled` if a decoder's outlier channels are stored scaled down."""
        super().__init__()
        size, self.steps = spec.hidden_size, nn.Sequential()
        self.norm: nn.Module
        if isinstance(spec.body, EncoderSpec):
            self.norm = nn.LayerNorm(size, spec.norm_eps, bias=False)
            self.steps.add_module("gain", Gain(size))
            self.steps.add_module("offset", Offset(size))
        else:
            self.norm = (ScaledNorm if scaled else nn.RMSNorm)(size, spec.norm_eps)
            self.steps.add_module("restore", Linear(size, size))
        for number, dense in enumerate(spec.pooling.dense):
            linear = Linear(dense.outputs, dense.inputs, dense.has_bias)
            self.steps.add_module(f"dense{number}", linear)
            if dense.has_tanh:
                self.steps.add_module(f"tanh{number}", SoftCap(centred=True))
        if spec.pooling.normalizes:
            self.steps.add_module("unit", nn.RMSNorm(spec.vector_size, _TINY))

    def forward(self, hidden: Tensor, shares: Tensor) -> tuple[Tensor]:
        """Map `hidden`, [1, 1, T, C], to [1, 1, texts, size]. `shares` is [1, 1, texts, T]."""
        return (self.steps(torch.matmul(shares, self.norm(hidden))),)
