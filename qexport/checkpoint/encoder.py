"""Checks and reads a BERT-like encoder's weights, into the form that its blocks expect."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.checkpoint.names import unwrapped
from qexport.checkpoint.tensors import StoredTensor, read_headers
from qexport.errors import InputError
from qexport.model.embedder import ENCODER_LINEARS, EncoderSpec

if TYPE_CHECKING:
    from torch import Tensor

    from qexport.model.sublayers.modules import Weights

_TABLE = "embeddings.{}_embeddings.weight"
# What pretraining leaves in a checkpoint, and the sentence embedding does not use.
_UNUSED = re.compile(r"(pooler|cls|lm_head)\..*|embeddings\.(position|token_type)_ids")
_CONTAINER = re.compile(r"^(bert|roberta)\.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def _norm(number: int) -> str:
    """Name the encoder's norms in order: the embedding's, and then two for each layer."""
    layer, is_second = divmod(number - 1, 2)
    owner = f"encoder.layer.{layer}.{'attention.' * (not is_second)}output"
    return f"{owner if number else 'embeddings'}.LayerNorm"


def _shapes(spec: EncoderSpec) -> Iterator[tuple[str, tuple[int, ...]]]:
    rows = spec.vocab_size, spec.stored_positions, spec.token_types
    for name, count in zip(("word", "position", "token_type"), rows, strict=True):
        yield _TABLE.format(name), (count, spec.hidden_size)
    for number in range(2 * spec.depth + 1):
        yield from ((f"{_norm(number)}.{part}", (spec.hidden_size,)) for part in ("weight", "bias"))
    for layer, kind in enumerate(spec.layer_kinds):
        for linear, shape in kind.linears.items():
            yield f"{spec.module_name(layer, linear)}.weight", shape
            yield f"{spec.module_name(layer, linear)}.bias", shape[:1]


def encoder_tensors(spec: EncoderSpec, files: Sequence[Path]) -> dict[str, StoredTensor]:
    """List the tensors under BertModel's names, and refuse any that is missing, odd or unknown."""
    tensors = {}
    for name, stored in read_headers(files).items():
        module, _, part = _CONTAINER.sub("", unwrapped(name)).rpartition(".")
        if not _UNUSED.fullmatch(name := f"{module}.{_OLD_NAMES.get(part, part)}"):
            tensors[name] = stored
    expected, fix = dict(_shapes(spec)), "Use the config.json that was saved with these weights"
    for name in sorted(tensors.keys() ^ expected.keys()):
        has = f"holds {name}, which an embedding model does not use" if name in tensors else None
        raise InputError(f"The checkpoint in {files[0].parent} {has or f'lacks {name}'}. {fix}.")
    for name, stored in tensors.items():
        if stored.shape != expected[name] or stored.dtype not in ("F32", "F16", "BF16", "F64"):
            raise InputError(
                f"{stored.name} in {stored.file} is {stored.dtype} {list(stored.shape)}, but "
                f"config.json implies floats of shape {list(expected[name])}. {fix}."
            )
    return tensors


class EncoderCheckpoint:
    """Every read returns new float32 tensors.

    A norm's gain and bias are folded into what reads it: the input projections, the residual's
    gain, and the output projection's bias. The norm itself then has a gain of 1.
    """

    def __init__(self, spec: EncoderSpec, files: Sequence[Path]) -> None:
        self.spec, self._tensors = spec, encoder_tensors(spec, files)

    def tensor(self, name: str) -> "Tensor":
        from qexport.checkpoint.reader import read_float

        return read_float(self._tensors[name])

    def stem(self, length: int) -> "Weights":
        """Read the tables. Every token is of type 0, whose row is added to each position's."""
        positions = self.tensor(_TABLE.format("position"))[self.spec.first_position :][:length]
        return {
            "words.weight": self.tensor(_TABLE.format("word")),
            "positions.weight": positions + self.tensor(_TABLE.format("token_type"))[0],
        }

    def norm(self, number: int) -> tuple["Tensor", "Tensor"]:
        return self.tensor(f"{_norm(number)}.weight"), self.tensor(f"{_norm(number)}.bias")

    def layer(self, layer: int) -> "Weights":
        weights = {
            f"{linear}.{part}": self.tensor(f"{self.spec.module_name(layer, linear)}.{part}")
            for linear in ENCODER_LINEARS
            for part in ("weight", "bias")
        }
        for number, sublayer in enumerate(self.spec.layer_kinds[layer].sublayers, 2 * layer):
            gain, bias = self.norm(number)
            for linear in sublayer.input_projections:
                weights[f"{linear}.bias"] += weights[f"{linear}.weight"] @ bias
                weights[f"{linear}.weight"] *= gain
            weights[f"{sublayer.output_projection}.bias"] += bias
            weights[f"{sublayer.residual_gain}.weight"] = gain
            weights[f"{sublayer.norm}.weight"] = gain.new_ones(gain.shape)
        # Softmax ignores the keys' bias, and its weights sum to 1, so the values' passes through.
        weights["o_proj.bias"] += weights["o_proj.weight"] @ weights.pop("v_proj.bias")
        del weights["k_proj.bias"]
        for part in ("weight", "bias"):
            weights[f"q_proj.{part}"] *= (self.spec.hidden_size // self.spec.heads) ** -0.5
        return weights
